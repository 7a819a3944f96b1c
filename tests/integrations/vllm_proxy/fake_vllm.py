"""FAKE vLLM servers, whose replies a test writes. `make vllm-check` runs the proxy on real ones."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from pdxfer.integrations.vllm_proxy import Proxy

KEY = {"Authorization": "Bearer k"}


class FakeServer:
    """Answers /health and probes by itself, and hands every other request to the test."""

    def __init__(self):
        self.replicas = [["a:1"]]
        """The addresses of each replica's ranks."""
        self.calls, self.probes, self.health = asyncio.Queue(), 0, 200
        # The port stays this server's while it is stopped, and then refuses connections.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self._port, self._runner = self._reserved.getsockname()[1], None
        self.url = f"127.0.0.1:{self._port}"

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()
        self._reserved.close()

    async def start(self):
        app = web.Application()
        app.add_routes([web.get("/health", self._health), web.route("*", "/{_:.*}", self._handle)])
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        site = web.TCPSite(self._runner, "127.0.0.1", self._port, reuse_port=True, backlog=4096)
        await site.start()

    async def stop(self):
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()

    async def next_call(self):
        return await asyncio.wait_for(self.calls.get(), 30)

    async def _health(self, _):
        if self.health is None:
            await asyncio.Event().wait()
        return web.Response(status=self.health)

    async def _handle(self, request):
        call = SimpleNamespace(request=request, data=await request.read(), body={})
        if request.content_type == "application/json":
            call.body = await request.json()
        call.params = call.body.get("kv_transfer_params")
        call.replica = request.headers.get("X-data-parallel-rank")
        if call.params and call.params.get("probe"):
            return self._answer_probe(call)
        call.reply, call.hung_up = asyncio.Future(), asyncio.Event()
        self.calls.put_nowait(call)
        try:
            return await call.reply
        except asyncio.CancelledError:
            call.hung_up.set()
            raise

    def _answer_probe(self, call):
        self.probes += 1
        if call.request.headers.get("Authorization") != KEY["Authorization"]:
            return web.Response(status=401)
        if int(call.replica) >= len(self.replicas):
            return web.Response(status=400)
        params = {"remote_addresses": self.replicas[int(call.replica)]}
        return web.json_response({"kv_transfer_params": params})


class Rig:
    """A client of a proxy in front of fake servers."""

    def __init__(self, prefills, decodes, client):
        self.prefills, self.decodes, self.client = prefills, decodes, client
        self.prefill, self.decode = prefills[0], decodes[0]

    def ask(self, path="/v1/completions", headers=KEY, **body):
        return asyncio.create_task(self.client.post(path, json=body, headers=headers))

    async def both_calls(self, *path, **body):
        """A request, and the calls that the first pair has for it before either has answered."""
        asked = self.ask(*path, **body)
        return asked, await self.prefill.next_call(), await self.decode.next_call()

    async def streaming(self):
        """A reply that has begun, decode's call, and the stream that decode writes."""
        asked, prefill, decode = await self.both_calls()
        prefilled(prefill)
        stream = await begin_stream(decode)
        await stream.write(b"one\n")
        reply = await asked
        assert await reply.content.readline() == b"one\n"
        return reply, decode, stream

    async def health(self):
        async with self.client.get("/health") as reply:
            return reply.status, await reply.json()


def prefilled(call, addresses=("a:1",), usage=None, **params):
    reply = {"usage": usage, "kv_transfer_params": {"remote_addresses": addresses, **params}}
    call.reply.set_result(web.json_response(reply))


def answer(call, text="", status=200):
    call.reply.set_result(web.Response(text=text, status=status))


async def begin_stream(call):
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await stream.prepare(call.request)
    return stream


@contextlib.asynccontextmanager
async def proxy_before(prefills=1, decodes=1):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        servers = [[await enter(FakeServer()) for _ in range(n)] for n in (prefills, decodes)]
        proxy = Proxy(*([one.url for one in role] for role in servers), shutdown_timeout=0)
        url = await enter(proxy.serving("127.0.0.1:0"))
        yield Rig(*servers, await enter(aiohttp.ClientSession(url)))
