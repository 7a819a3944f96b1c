"""`pdxfer proxy`, before fake vLLM servers. `make vllm-check` runs it before real ones."""

import asyncio
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

import pdxfer
from pdxfer.integrations.vllm_proxy import Proxy


class FakeServer:
    """Hands each request to the test, which writes the reply."""

    def __init__(self):
        self.calls = asyncio.Queue()

    async def start(self):
        app = web.Application()
        app.router.add_post("/v1/{path:.*}", self._handle)
        app.router.add_get("/health", self._health)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"127.0.0.1:{self.runner.addresses[0][1]}"
        return self.url

    async def _health(self, request):
        return web.Response()

    async def _handle(self, request):
        call = SimpleNamespace(request=request, body=await request.json())
        call.reply, call.hung_up = asyncio.Future(), asyncio.Event()
        call.params = call.body["kv_transfer_params"]
        self.calls.put_nowait(call)
        try:
            return await call.reply
        except asyncio.CancelledError:
            call.hung_up.set()
            raise


@pytest.fixture
async def rig():
    prefill, decode = FakeServer(), FakeServer()
    proxy = Proxy([await prefill.start()], [await decode.start()])
    async with proxy.serving("127.0.0.1:0") as url, aiohttp.ClientSession(url) as client:

        def ask(**body):
            headers = {"Authorization": "Bearer k"}
            return asyncio.create_task(client.post("/v1/completions", json=body, headers=headers))

        yield SimpleNamespace(prefill=prefill, decode=decode, ask=ask, client=client)
    for server in (prefill, decode):
        await server.runner.cleanup()


def prefilled(call, *ranks):
    reply = {"kv_transfer_params": {"remote_addresses": ranks}}
    call.reply.set_result(web.json_response(reply))


@pytest.fixture
async def warm(rig):
    asked = rig.ask(max_tokens=9, n=2, stream=True, kv_transfer_params={"remote_addresses": ["x"]})
    first = await rig.prefill.calls.get()
    assert (first.body["max_tokens"], first.body["stream"], "n" in first.body) == (1, False, False)
    prefilled(first, "a:1")
    second = await rig.decode.calls.get()
    assert (second.body["max_tokens"], second.params["remote_addresses"]) == (9, ["a:1"])
    assert second.request.headers["Authorization"] == "Bearer k"
    second.reply.set_result(web.Response(text="whole"))
    assert await (await asked).text() == "whole"
    return rig


async def both_calls(rig):
    return rig.ask(), await rig.prefill.calls.get(), await rig.decode.calls.get()


async def streaming(rig):
    asked, prefill, decode = await both_calls(rig)
    assert prefill.params["transfer_id"] == decode.params["transfer_id"]
    prefilled(prefill, "a:1")
    stream = web.StreamResponse()
    await stream.prepare(decode.request)
    await stream.write(b"one\n")
    reply = await asked
    assert await reply.content.readline() == b"one\n"
    return reply, decode


async def test_a_disconnect_in_mid_stream_reaches_decode(warm):
    reply, decode = await streaming(warm)
    reply.close()
    await decode.hung_up.wait()


async def test_a_reply_that_decode_cut_short_does_not_look_whole(warm):
    reply, decode = await streaming(warm)
    decode.request.transport.close()
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.read()


async def test_a_disconnect_during_prefill_reaches_both(warm):
    asked, prefill, decode = await both_calls(warm)
    asked.cancel()
    await asyncio.gather(prefill.hung_up.wait(), decode.hung_up.wait())


async def test_decode_is_asked_again_when_prefills_ranks_have_moved(warm):
    asked, prefill, stale = await both_calls(warm)
    prefilled(prefill, "a:2")
    await stale.hung_up.wait()
    fresh = await warm.decode.calls.get()
    assert fresh.params == stale.params | {"remote_addresses": ["a:2"]}
    fresh.reply.set_result(web.Response(text="again"))
    assert await (await asked).text() == "again"


def fail(call, status):
    """The server refuses the call, or for 502 hangs up."""
    if status == 400:
        call.reply.set_result(web.Response(status=400))
    else:
        call.request.transport.close()


@pytest.mark.parametrize("status", [400, 502])
async def test_prefills_failure_reaches_the_client_and_decode(warm, status):
    asked, prefill, decode = await both_calls(warm)
    fail(prefill, status)
    assert (await asked).status == status
    await decode.hung_up.wait()


@pytest.mark.parametrize("status", [400, 502])
async def test_decodes_refusal_stops_prefill(warm, status):
    asked, prefill, decode = await both_calls(warm)
    fail(decode, status)
    async with asyncio.timeout(30):
        assert (await asked).status == status
        await prefill.hung_up.wait()


async def test_health_checks_take_no_turn_from_requests(rig):
    other = FakeServer()
    other.calls = rig.decode.calls
    urls = [rig.decode.url, await other.start()]
    async with (
        Proxy([rig.prefill.url], urls).serving("127.0.0.1:0") as url,
        aiohttp.ClientSession(url) as client,
    ):
        for expected in urls:
            assert (await client.get("/health")).status == 200
            asked = asyncio.create_task(client.post("/v1/completions", json={}))
            prefilled(await rig.prefill.calls.get(), "a:1")
            call = await other.calls.get()
            call.reply.set_result(web.Response(text=call.request.host))
            assert await (await asked).text() == expected
    await other.runner.cleanup()


@pytest.mark.parametrize("body", [b"", b"[1]", b"\xff", b"[" * 100_000], ids=range(4))
async def test_a_body_that_is_no_object_is_refused(rig, body):
    assert (await rig.client.post("/v1/chat/completions", data=body)).status == 400


@pytest.mark.parametrize("url", ["", "ftp://a", "http://a:port", "8200"])
def test_a_bad_url_is_named(url):
    with pytest.raises(pdxfer.InvalidArgument, match="--decode"):
        Proxy(["a:1"], [url])
