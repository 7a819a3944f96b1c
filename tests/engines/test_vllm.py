"""The connector under vLLM's real scheduler. The rig checks every value that a request reads."""

import logging
import socket
import time

import pytest
import vllm
from fake_layers import HEADS, IS_032, WIDTH
from rig import run
from routing import (
    BLOCK_BYTES,
    DONE,
    ERROR,
    FOR_DECODE,
    LOADING,
    at_once,
    check_random_traffic,
    from_prefill,
    moved,
    prefilled,
    prompt,
)
from vllm.config import KVTransferConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

import pdxfer
from pdxfer.integrations.vllm import PdxferConnector
from pdxfer.integrations.vllm.params import outgoing_transfer


@pytest.mark.parametrize(
    ("prefill_shape", "decode_shape"),
    [
        ({}, {}),
        ({"tp": 4}, {"tp": 2}),
        ({"tp": 1}, {"tp": 8}),
        ({"tp": 2, "pp": 2}, {"pp": 3}),
        ({"kernel_block": 4}, {"kernel_block": 4, "transport": "tcp"}),
    ],
    ids=str,
)
def test_chunked_and_concurrent_prompts_arrive(engine, prefill_shape, decode_shape):
    prefill = engine("producer", chunk=40, **prefill_shape)
    decode = engine("consumer", **decode_shape)
    decode.add("first", prompt(70), prefilled(prefill, "first", prompt(70)), max_tokens=3)
    for tokens in (1, 16, 33, 100):
        at_once(prefill, decode, f"of-{tokens}", prompt(tokens, tokens), max_tokens=3)
    run(prefill, decode)
    assert {request.status for request in decode.requests.values()} == {DONE}
    assert list(decode.computed.values()) == [3] * 5


def test_a_layer_lands_while_later_ones_are_computed(engine):
    prefill, decode = engine("producer", chunk=32), engine("consumer")
    at_once(prefill, decode, "r", prompt(32))
    seen = []

    def wait_for_decode(layer):
        caches = list(decode.ranks[0].caches.values())
        run(decode, until=lambda: (caches[layer] != -1).sum() == 32 * HEADS * WIDTH)
        seen.append([bool((cache != -1).any()) for cache in caches])

    prefill.after_layer = wait_for_decode
    run(prefill, decode)
    assert seen == [[True, False, False], [True, True, False], [True, True, True]]


def test_prefix_hits_on_either_side(engine):
    prefill, decode = engine("producer"), engine("consumer")
    for side, tokens in ((prefill, 50), (decode, 70)):
        side.add("earlier", prompt(tokens))
    run(prefill, decode)
    at_once(prefill, decode, "r", prompt(100))
    run(prefill, decode)
    assert (prefill.computed["r"], decode.computed["r"]) == (100 - 48, 1)
    assert moved(decode) == (7 - 4) * BLOCK_BYTES


@pytest.mark.parametrize("tp", [1, 2])
def test_a_preempted_prefill_sends_again(engine, tp):
    prefill, decode = engine("producer", tp=tp, blocks=11, chunk=17), engine("consumer")
    prefill.add("older", prompt(15, 1), max_tokens=70)
    request = at_once(prefill, decode, "r", prompt(150))
    run(prefill, until=lambda: prefill.computed["r"])
    run(decode, until=lambda: request.status == LOADING)
    run(prefill, decode)
    assert prefill.requests["r"].num_preemptions
    assert (request.status, decode.computed["r"]) == (DONE, 1)


def test_a_prompt_is_safe_from_a_preemption_after_its_last_chunk(engine):
    prefill, decode = engine("producer", blocks=12), engine("consumer")
    prefill.add("older", prompt(15, 1), max_tokens=80)
    sent = prefill.add("r", prompt(70), {"transfer_id": "t", **FOR_DECODE}, max_tokens=80)
    run(prefill, until=lambda: sent.num_preemptions)
    request = decode.add("r", prompt(70), from_prefill(prefill.addresses))
    run(prefill, decode)
    assert (request.status, decode.computed["r"]) == (DONE, 1)


def test_a_preempted_decode_computes_for_itself(engine):
    prefill, decode = engine("producer"), engine("consumer", blocks=10)
    requests = [at_once(prefill, decode, f"r{n}", prompt(40, n), max_tokens=90) for n in (1, 2)]
    run(prefill, until=lambda: len(prefill.replies) == 2)
    run(prefill, decode)
    assert sum(request.num_preemptions for request in requests)
    assert [request.status for request in requests] == [DONE, DONE]


@pytest.mark.parametrize(("policy", "status"), [("fail", ERROR), ("recompute", DONE)])
@pytest.mark.parametrize("fate", ["aborted in the queue", "aborted midway", "killed"])
def test_a_failed_transfer_follows_vllms_policy(engine, fate, policy, status):
    prefill, decode = engine("producer", chunk=32), engine("consumer", tp=2, policy=policy)
    at_once(prefill, decode, "earlier", prompt(5, 1))
    run(prefill, decode)
    request = at_once(prefill, decode, "r", prompt(100))
    decode.step()
    if fate != "aborted in the queue":
        cache = next(iter(decode.ranks[0].caches.values()))
        before = cache.clone()
        prefill.step()
        run(decode, until=lambda: not cache.equal(before))
    if fate == "killed":
        engine.kill(prefill)
    else:
        prefill.abort("r")
        run(prefill)
    run(decode)
    assert (request.status, decode.computed["r"]) == (status, 100 if status == DONE else 0)


def test_no_transfer_id_makes_an_abort_pass_for_a_preemption(engine):
    prefill, decode = engine("producer"), engine("consumer", prefill_timeout=3600)
    request = at_once(prefill, decode, "vLLM preempted the request", prompt(50))
    prefill.abort(request.request_id)
    run(prefill, decode)
    assert request.status == ERROR


@pytest.mark.parametrize("steps", [0, 1])
def test_an_abort_on_decode_frees_prefill_before_its_lease_ends(engine, steps):
    prefill, decode = engine("producer", lease=3600), engine("consumer")
    decode.add("r", prompt(50), prefilled(prefill, "r", prompt(50)))
    assert prefill.held_blocks == 4
    for _ in range(steps):
        decode.step()
    decode.abort("r")
    run(prefill, decode)
    assert (prefill.held_blocks, decode.held_blocks) == (0, 0)


def test_blocks_are_freed_if_decode_never_comes(engine):
    prefill, decode = engine("producer", lease=0.2), engine("consumer", timeout=1)
    params = prefilled(prefill, "r", prompt(50))
    run(prefill)
    assert (prefill.held_blocks, prefill.metrics["requests.prefill.Unclaimed.none"]) == (0, 1)
    late = decode.add("r", prompt(50), params)
    run(decode)
    assert late.status == ERROR


def test_decode_renews_the_lease_while_the_request_queues(engine):
    prefill, decode = engine("producer", lease=1.5), engine("consumer", lease=0.4, blocks=8)
    decode.add("hog", prompt(100, 1), max_tokens=12)
    decode.step()
    request = decode.add("r", prompt(50), prefilled(prefill, "r", prompt(50)))
    for _ in range(9):
        decode.step()
        prefill.step()
        time.sleep(0.3)
    assert (request.status, prefill.held_blocks) == (RequestStatus.WAITING, 4)
    run(prefill, decode)
    assert (request.status, decode.computed["r"]) == (DONE, 1)


def test_decode_may_be_asked_again_before_it_hears_of_the_abort(engine):
    wrong, prefill, decode = engine("producer"), engine("producer"), engine("consumer")
    at_once(wrong, decode, "earlier", prompt(5, 1))
    run(wrong, decode)
    decode.add("stale", prompt(50), from_prefill(wrong.addresses, "r"))
    decode.step()
    request = at_once(prefill, decode, "r", prompt(50))
    soon = time.monotonic() + 0.5
    run(prefill, decode, until=lambda: time.monotonic() > soon)
    decode.abort("stale")
    run(prefill, decode)
    assert (request.status, decode.computed["r"]) == (DONE, 1)


def test_samples_of_one_prompt_share_a_transfer(engine):
    prefill, decode = engine("producer"), engine("consumer")
    params = prefilled(prefill, "r", prompt(50))
    for sample in "abc":
        decode.add(sample, prompt(50), params, max_tokens=2)
    run(prefill, decode)
    assert decode.computed == {"a": 2, "b": 3, "c": 3}


@pytest.mark.parametrize("other", [{"tokens": prompt(50, 1)}, {"cache_salt": "theirs"}])
def test_no_transfer_id_brings_another_prompts_kv(engine, other):
    prefill = engine("producer", lease=1)
    decode = engine("consumer", prefill_timeout=0.5, policy="recompute")
    params = prefilled(prefill, "r", prompt(50))
    forged = from_prefill(prefill.addresses, params["transfer_id"])
    for name, given in (("honest", params), ("forged", forged)):
        decode.add(name, **{"tokens": prompt(50)} | other, params=given)
        run(decode)
        assert decode.scheduler.reset_prefix_cache()
    assert (decode.computed, moved(decode)) == ({"honest": 50, "forged": 50}, 0)


def test_all_the_media_at_a_position_count():
    def named(video):
        media = [
            MultiModalFeatureSpec(None, kind, identifier, PlaceholderRange(4, 8))
            for kind, identifier in (("video", video), ("audio", "silence"))
        ]
        sampling = SamplingParams(extra_args={"kv_transfer_params": {"transfer_id": "t"}})
        request = Request("r", prompt(40), sampling, None, mm_features=media)
        return outgoing_transfer(request, 40, push=False).name

    assert named("a cat") == named("a cat") != named("a dog")


def test_malformed_parameters_end_nothing_but_their_request(engine):
    both = engine("both", policy="recompute", lease=0.2, timeout=0.5, prefill_timeout=0.5)
    odd = [
        None,
        7,
        -1.5,
        True,
        "",
        "x" * 5000,
        "\ud800",
        "a\nb",
        [],
        [[]],
        {},
        {"a": 1},
        ["a"] * 999,
    ]
    cases = [*odd, *({"do_remote_decode": True, "transfer_id": value} for value in odd)]
    for field in ("transfer_id", "remote_addresses", "remote_prompt"):
        cases += [from_prefill(both.addresses) | {field: value} for value in odd]
    cases += [from_prefill([value]) for value in odd] + [from_prefill(both.addresses * 2)]
    requests = [both.add(f"r{at}", prompt(20, at), params) for at, params in enumerate(cases)]
    run(both)
    assert {request.status for request in requests} == {DONE}


@pytest.mark.parametrize("allow", [[], ["127.0.0.2"], ["localhost"], ["127.0.0.1:1"]], ids=str)
def test_an_address_is_dialled_only_if_allowed(engine, allow, caplog):
    decode = engine("consumer", allow=allow)
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        request = decode.add(
            "r", prompt(20), from_prefill([f"127.0.0.1:{bystander.getsockname()[1]}"])
        )
        run(decode)
        bystander.settimeout(0.2)
        with pytest.raises(TimeoutError):
            bystander.accept()
    assert request.status == ERROR
    assert "`allow` has only" in caplog.text


@pytest.mark.parametrize("seed", range(2))
def test_random_arrivals_and_aborts_in_tight_pools(engine, seed):
    options = {"blocks": 14, "lease": 0.5, "cache": {"host_bytes": 8 * BLOCK_BYTES}}
    prefill = engine("producer", tp=2, chunk=17, **options)
    decode = engine("consumer", policy="recompute", prefill_timeout=2, **options)
    check_random_traffic(prefill, decode, seed, requests=20)


@pytest.mark.parametrize(
    "extra",
    [
        *({"lisen": "x"}, {"allow": ["a b"]}, {"lease": "long"}, {"prefill_timeout": 0}),
        *({"cache": {"size": 1}}, {"key": "would-show-in-the-list-of-processes"}),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(engine, extra):
    with pytest.raises(pdxfer.InvalidArgument, match=next(iter(extra))):
        engine("both", **extra)


@pytest.mark.skipif(IS_032, reason="vLLM 0.32 does not ask how a connector reaches the cache.")
def test_legacy_ipc_is_asked_for_only_where_a_peer_may_be_on_this_host():
    def needs_it(**extra):
        access = PdxferConnector.kv_cache_access(KVTransferConfig(kv_connector_extra_config=extra))
        return type(access).LEGACY_IPC in access

    assert (needs_it(), needs_it(transport="rdma"), needs_it(transfers=False)) == (
        True,
        False,
        False,
    )


def test_an_unknown_version_warns(engine, monkeypatch, caplog):
    caplog.set_level(logging.WARNING)
    engine("consumer")
    assert "tried on" not in caplog.text
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    engine("consumer")
    assert "This is vLLM 0.99.0" in caplog.text


def test_a_layer_is_not_sent_between_micro_batches(engine):
    prefill, decode = engine("producer", micro_batches=2, chunk=64), engine("consumer")
    request = at_once(prefill, decode, "r", prompt(128))
    prefill.after_layer = lambda layer: (decode.step(), time.sleep(0.05))
    run(prefill, decode)
    assert (request.status, decode.computed["r"]) == (DONE, 1)
