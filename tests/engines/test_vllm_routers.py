"""Both servers at once, in any order, and with the parameters that vllm-router sends."""

import json
import time
import urllib.request

import pytest
from rig import run
from routing import DONE, ERROR, FOR_DECODE, at_once, from_prefill, prefilled, prompt
from serving import free_port

import pdxfer

pytestmark = pytest.mark.parametrize("engine", ["async"], indirect=True)


def pushed(identity, header):
    """Decode's parameters from vllm-router 0.1.17, once a reply has put it in push mode."""
    kept = {name: identity[name] for name in ("remote_engine_id", "remote_host", "remote_port")}
    return {"do_remote_prefill": True, "remote_request_id": header, **kept}


def first_reply(prefill, decode):
    """Serves the router's first request, for which it calls prefill first."""
    reply = prefilled(prefill, "cmpl-first-0-0000000a", prompt(20, 1))
    decode.add("cmpl-first-0-0000000b", prompt(20, 1), reply)
    run(prefill, decode)
    return reply


@pytest.mark.parametrize("scheduling", ["fcfs", "priority"])
@pytest.mark.parametrize("chunk", [32, 256])
def test_opposite_orders_in_full_pools_do_not_freeze(engine, scheduling, chunk):
    options = {"blocks": 12, "scheduling": scheduling, "lease": 3600, "prefill_timeout": 3600}
    prefill, decode = engine("producer", chunk=chunk, **options), engine("consumer", **options)
    for number in range(4):  # Each pool has room for one of these prompts.
        params = {"transfer_id": f"r{number}", **FOR_DECODE}
        prefill.add(f"r{number}", prompt(150, number), params, priority=number)
    for number in reversed(range(4)):
        params = from_prefill(prefill.addresses, f"r{number}")
        decode.add(f"r{number}", prompt(150, number), params, priority=-number)
    run(prefill, decode)
    # Where prefill preempts a prompt and is slow to resume it, decode computes that one itself.
    may_preempt = scheduling == "priority" and chunk < 150
    assert set(decode.computed) == set(decode.requests)
    assert {1} <= set(decode.computed.values()) <= ({1, 150} if may_preempt else {1})


def test_decode_gives_up_blocks_that_a_preempted_prefill_cannot_fill(engine):
    options = {"blocks": 12, "scheduling": "priority", "lease": 3600, "prefill_timeout": 3600}
    prefill, decode = engine("producer", chunk=64, **options), engine("consumer", **options)
    prefill.add("low", prompt(170), {"transfer_id": "low", **FOR_DECODE}, priority=1)
    low = decode.add("low", prompt(170), from_prefill(prefill.addresses, "low"))
    prefill.step()
    run(decode, until=lambda: decode.held_blocks)
    high = at_once(prefill, decode, "high", prompt(170, 1))
    prefill.scheduler.reset_prefix_cache(reset_running_requests=True)  # It preempts "low".
    run(prefill, decode)
    assert (low.status, high.status, decode.computed["high"]) == (DONE, DONE, 1)
    assert decode.metrics["recomputed_tokens.Preempted"] == 170


@pytest.mark.parametrize("order", ["at once", "prefill first"])
def test_prompts_that_differ_fall_back_without_a_time_out(engine, order, caplog):
    options = {"lease": 3600, "prefill_timeout": 3600, "timeout": 3600}
    prefill, decode = engine("producer", tp=2, **options), engine("consumer", tp=2, **options)
    if order == "at once":
        prefill.add("r", prompt(50), {"transfer_id": "t", **FOR_DECODE})
        params = from_prefill(prefill.addresses)
    else:
        params = prefilled(prefill, "r", prompt(50))
    request = decode.add("r", prompt(51, 1), params)
    run(prefill, decode)
    assert (request.status, decode.computed["r"]) == (DONE, 51)
    assert prefill.metrics["requests.prefill.PromptMismatch.none"] == 1
    assert "Its prefill had another prompt" in caplog.text


@pytest.mark.parametrize("push", [False, True])
def test_every_prompt_of_a_list_is_transferred(engine, push):
    prefill, decode = engine("producer", push=push), engine("consumer")
    for at in range(3):
        prefill.add(f"cmpl-x-{at}-0000000a", prompt(40, at), FOR_DECODE)
    run(prefill, until=lambda: len(prefill.replies) == 3)
    reply = prefill.replies["cmpl-x-2-0000000a"]
    for at in range(3):
        decode.add(f"cmpl-x-{at}-0000000b", prompt(40, at), pushed(reply, "x") if push else reply)
    run(prefill, decode)
    assert list(decode.computed.values()) == [1, 1, 1]


def test_push_mode_names_a_transfer_by_the_routers_header(engine):
    prefill, decode = engine("producer", tp=2, push=True), engine("consumer")
    identity = first_reply(prefill, decode)
    assert identity["transfer_mode"] == "push"
    request = decode.add("chatcmpl-second-0000000b", prompt(50), pushed(identity, "second"))
    decode.step()
    prefill.add("chatcmpl-second-0000000c", prompt(50), FOR_DECODE)
    run(prefill, decode)
    assert (request.status, decode.computed[request.request_id]) == (DONE, 1)


def test_push_mode_waits_only_for_a_request_that_prefill_has(engine):
    prefill = engine("producer", tp=2, push=True)
    decode = engine("consumer", tp=2, timeout=2, prefill_timeout=3600)
    identity = first_reply(prefill, decode)
    seats, prefill.scheduler.max_num_active_reqs = prefill.scheduler.max_num_active_reqs, 0
    prefill.add("chatcmpl-queued-0000000b", prompt(50), FOR_DECODE)
    queued = decode.add("chatcmpl-queued-0000000c", prompt(50), pushed(identity, "queued"))
    refused = decode.add("chatcmpl-refused-0000000d", prompt(40, 2), pushed(identity, "refused"))
    run(prefill, decode, until=refused.is_finished)
    assert (refused.status, decode.metrics["recomputed_tokens.NotQueued"]) == (DONE, 40)
    prefill.scheduler.max_num_active_reqs = seats
    run(prefill, decode)
    assert (queued.status, decode.computed[queued.request_id]) == (DONE, 1)


@pytest.mark.parametrize("chosen", ["20260101_report", "7" * 5000 + "_x"], ids=["date", "long"])
def test_an_id_that_a_client_chose_is_no_samples_number(engine, chosen):
    prefill, decode = engine("producer"), engine("consumer", prefill_timeout=5)
    name = f"{chosen}_0-0000000a"  # /v1/responses takes `request_id` as it is.
    prefill.add(name, prompt(50), {"transfer_id": "t", **FOR_DECODE})
    request = decode.add(name, prompt(50), from_prefill(prefill.addresses))
    run(prefill, decode)
    assert (request.status, decode.computed[name]) == (DONE, 1)


def test_only_the_first_sample_on_prefill_sends(engine):
    prefill, decode = engine("producer", lease=3600), engine("consumer")
    for sample in range(2):
        params = prefilled(prefill, f"{sample}_chatcmpl-x-0000000a", prompt(50))
    decode.add("r", prompt(50), params)
    run(prefill, decode)
    assert (decode.computed["r"], prefill.held_blocks) == (1, 0)


def test_a_turn_after_a_built_in_tool_does_not_wait_for_prefill(engine):
    prefill, decode = engine("producer"), engine("consumer", prefill_timeout=5)
    first = at_once(prefill, decode, "resp_x_0-0000000a", prompt(50))
    run(prefill, decode)
    second = decode.add("resp_x_1-0000000b", prompt(70), first.kv_transfer_params)
    run(prefill, decode)
    assert (second.status, list(decode.computed.values())) == (DONE, [1, 70 - 48])


def test_mooncake_mode_finds_the_ranks_at_the_bootstrap_port(engine):
    port, listen = free_port(), f"127.0.0.1:{free_port()}"
    prefill, decode = engine("producer", listen=listen, bootstrap_port=port), engine("consumer")
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/query", timeout=20) as reply:
        engine_id = json.load(reply)["0"]["engine_id"]
    prefill.add("r", prompt(50), {"transfer_id": "xfer-1", **FOR_DECODE})
    params = {"do_remote_prefill": True, "transfer_id": "xfer-1", "remote_engine_id": engine_id}
    request = decode.add("r", prompt(50), params)
    run(prefill, decode)
    assert (request.status, decode.computed["r"]) == (DONE, 1)
    with pytest.raises(pdxfer.InvalidArgument, match="Give listen a port"):
        engine("producer", bootstrap_port=port)


def test_a_closed_port_fails_a_request_long_before_the_time_outs(engine):
    prefill, decode = engine("producer"), engine("consumer", timeout=3600, prefill_timeout=3600)
    engine.kill(prefill)
    request, began = decode.add("r", prompt(20), from_prefill(prefill.addresses)), time.monotonic()
    run(decode)
    assert request.status == ERROR
    assert time.monotonic() - began < 5  # It is 1 s on a quiet machine.
