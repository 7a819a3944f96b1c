"""One request through `pdxfer proxy`, in front of fake vLLM servers."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web
from fake_vllm import KEY, answer, begin_stream, prefilled, proxy_before

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
async def rig():
    async with proxy_before() as made:
        yield made


async def test_the_first_request_already_goes_to_both_servers_at_once(rig):
    asked, prefill, decode = await rig.both_calls(
        max_tokens=9, n=2, stream=True, kv_transfer_params={"remote_addresses": ["x"]}
    )
    transfer = {"transfer_id": prefill.params["transfer_id"]}
    assert prefill.body == {
        "max_tokens": 1,
        "stream": False,
        "kv_transfer_params": transfer | {"do_remote_decode": True},
    }
    assert decode.params == transfer | {"do_remote_prefill": True, "remote_addresses": ["a:1"]}
    assert (decode.body["max_tokens"], decode.body["n"], decode.body["stream"]) == (9, 2, True)
    for call in (prefill, decode):
        assert call.request.headers["Authorization"] == KEY["Authorization"]
    prefilled(prefill)
    answer(decode, "whole")
    assert await (await asked).text() == "whole"


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        ("/v1/chat/completions", "max_tokens"),
        ("/v1/messages", "max_tokens"),
        ("/v1/responses", "max_output_tokens"),
    ],
)
async def test_each_api_is_split_with_its_own_limit_on_tokens(rig, path, limit):
    asked, prefill, decode = await rig.both_calls(f"{path}?beta=true", **{limit: 9})
    assert (prefill.body[limit], decode.body[limit]) == (1, 9)
    assert prefill.request.path_qs == decode.request.path_qs == f"{path}?beta=true"
    asked.cancel()


async def test_a_disconnect_in_mid_stream_reaches_decode(rig):
    reply, decode, _ = await rig.streaming()
    reply.close()
    await asyncio.wait_for(decode.hung_up.wait(), 30)


async def test_a_reply_that_decode_cut_short_does_not_look_whole(rig):
    reply, decode, _ = await rig.streaming()
    decode.request.transport.close()
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.read()


async def test_a_disconnect_during_prefill_reaches_both(rig):
    asked, prefill, decode = await rig.both_calls()
    asked.cancel()
    await asyncio.wait_for(asyncio.gather(prefill.hung_up.wait(), decode.hung_up.wait()), 30)


async def test_decode_is_asked_again_when_prefills_ranks_have_moved(rig):
    asked, prefill, stale = await rig.both_calls()
    rig.prefill.replicas = [["a:2"]]
    prefilled(prefill, ["a:2"])
    await asyncio.wait_for(stale.hung_up.wait(), 30)
    fresh = await rig.decode.next_call()
    assert fresh.params == stale.params | {"remote_addresses": ["a:2"]}
    answer(fresh, "again")
    assert await (await asked).text() == "again"

    asked, _, decode = await rig.both_calls()
    assert decode.params["remote_addresses"] == ["a:2"]
    asked.cancel()


async def test_decode_computes_when_prefill_offers_no_kv(rig, caplog):
    rig.prefill.replicas = [None]
    asked = rig.ask(kv_transfer_params={"remote_addresses": ["x"]})
    prefilled(await rig.prefill.next_call(), None)
    decode = await rig.decode.next_call()
    assert decode.params is None
    answer(decode, "alone")
    assert await (await asked).text() == "alone"
    assert "offers no KV" in caplog.text


def fail(call, status):
    """The server refuses the call, or for 502 hangs up."""
    if status == 502:
        call.request.transport.close()
    else:
        answer(call, status=status)


@pytest.mark.parametrize("status", [400, 500, 502])
async def test_prefills_failure_reaches_the_client_and_decode(rig, status):
    asked, prefill, decode = await rig.both_calls()
    fail(prefill, status)
    assert (await asked).status == status
    await decode.hung_up.wait()


@pytest.mark.parametrize("status", [400, 502])
async def test_decodes_refusal_stops_prefill(rig, status):
    asked, prefill, decode = await rig.both_calls()
    fail(decode, status)
    assert (await asked).status == status
    await prefill.hung_up.wait()


@pytest.mark.parametrize("body", [b"", b"[1]", b"\xff", b"[" * 100_000], ids=range(4))
async def test_a_body_that_is_no_object_is_refused(rig, body):
    assert (await rig.client.post("/v1/chat/completions", data=body)).status == 400


@pytest.mark.parametrize(
    ("method", "path", "data"),
    [
        ("POST", "/tokenize", b'{"prompt": "hi"}'),
        ("GET", "/v1/models?after=a%2Fb", b""),
        ("GET", "/v1/completions", b""),
        ("POST", "/v1/audio/transcriptions", b"\xff\x00"),
        ("POST", "/v1/responses", b'{"previous_response_id": "resp_1"}'),
    ],
)
async def test_other_requests_go_to_decode_as_they_are(rig, method, path, data):
    headers = KEY | {"Content-Type": "some/thing"}
    asked = asyncio.create_task(rig.client.request(method, path, data=data, headers=headers))
    call = await rig.decode.next_call()
    assert (call.request.method, call.data) == (method, data)
    assert headers.items() <= dict(call.request.headers).items()
    call.reply.set_result(web.Response(status=418, body=b"\x01", content_type="other/thing"))
    reply = await asked
    assert (reply.status, reply.content_type, await reply.read()) == (418, "other/thing", b"\x01")
    assert reply.url.raw_path_qs == call.request.raw_path
    assert rig.prefill.calls.empty()


async def test_a_client_names_no_address_on_a_route_that_is_passed_on(rig):
    asked = rig.ask("/invocations", prompt="hi", kv_transfer_params={"remote_addresses": ["x"]})
    assert (await rig.decode.next_call()).body == {"prompt": "hi", "kv_transfer_params": None}
    asked.cancel()


def completion(cached, written):
    details = {"cached_tokens": cached, "created_cache_tokens": written}
    return {"usage": {"prompt_tokens": 1000, "prompt_tokens_details": details}}


def response(cached, written):
    details = {"cached_tokens": cached, "cache_write_tokens": written}
    details["cached_tokens_per_turn"] = [cached]
    return {"usage": {"input_tokens": 1000, "input_tokens_details": details}}


def message(cached, written):
    usage = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": written}
    return {"usage": usage | {"input_tokens": 1000 - cached - written}}


@pytest.mark.parametrize("cached", [0, 640])
@pytest.mark.parametrize("reply", [completion, response, message])
async def test_cached_tokens_are_those_that_prefill_found(rig, reply, cached):
    asked, prefill, decode = await rig.both_calls()
    prefilled(prefill, usage=reply(cached, 352)["usage"])
    decode.reply.set_result(web.json_response(reply(999, 0)))
    assert await (await asked).json() == reply(cached, 352)


@pytest.mark.parametrize(
    "event",
    [completion, lambda *n: {"response": response(*n)}, lambda *n: {"message": message(*n)}],
)
async def test_cached_tokens_are_corrected_in_a_stream_however_it_is_cut(rig, event):
    def events(cached):
        last = json.dumps(event(cached, 0), separators=(",", ":"))
        text = json.dumps({"text": '"cached_tokens": 999', "cached_tokens": 999, "usage": None})
        return f"data: {text}\n\nevent: end\ndata: {last}\n\ndata: [DONE]\n\n".encode()

    asked, prefill, decode = await rig.both_calls()
    prefilled(prefill, remote_prefill_cached_tokens=64)  # as a prefill without usage details says
    stream, sent = await begin_stream(decode), events(999)
    reply = await asked
    for start in range(0, len(sent), 23):
        await stream.write(sent[start : start + 23])
        await asyncio.sleep(0.001)
    decode.reply.set_result(stream)
    assert await reply.read() == events(64)
