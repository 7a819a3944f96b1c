"""The tiered cache under vLLM's real scheduler. The rig checks every value that a request reads."""

import time
from collections import Counter

import pytest
from rig import BLOCK, run
from routing import BLOCK_BYTES, DONE, at_once, from_prefill, moved, prompt
from vllm.config import VllmConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.lora.request import LoRARequest
from vllm.v1.metrics.cache_hit_source import CacheHitSource

import pdxfer
from pdxfer.integrations.vllm import tensors

HYBRIDS = [
    ("state", "window", "full"),
    ("window", "window", "window"),
    ("compressed", "window", "chunked"),
    ("full", "state", "state"),
]


def computed(server, tokens, max_tokens=1, **fields):
    """How many tokens of a new request's prompt the server computes."""
    name = str(len(server.requests))
    request = server.add(name, tokens, max_tokens=max_tokens, **fields)
    run(server)
    assert request.status == DONE
    return server.computed[name] - max_tokens + 1


@pytest.mark.parametrize("tp", [1, 2])
def test_a_prefix_survives_eviction_and_a_restart(engine, cached, tp):
    single = cached("both", tp=tp, blocks=22)
    for name, tokens in (("first", prompt(300)), ("other", prompt(330, 1)), ("again", prompt(300))):
        single.add(name, tokens)
        run(single)
    assert single.computed["again"] == 300 - 288
    engine.kill(single)
    restarted = cached("both", tp=tp)
    restarted.add("salted", prompt(300), cache_salt="another tenant")
    restarted.add("r", prompt(300))
    run(restarted)
    assert restarted.computed == {"salted": 300, "r": 300 - 288}
    assert restarted.metrics["cache_hit_tokens.storage"] == 288 * tp


def test_both_roles_load_what_they_have(engine, cached):
    prefill, decode = cached("producer"), cached("consumer")
    turn = at_once(prefill, decode, "turn 1", prompt(280), max_tokens=30)
    run(prefill, decode)
    for side in (prefill, decode):
        engine.kill(side)
    prefill, decode = cached("producer"), cached("consumer")
    at_once(prefill, decode, "turn 2", [*turn.all_token_ids, *prompt(20, 1)])
    run(prefill, decode)
    assert (prefill.computed["turn 2"], decode.computed["turn 2"]) == (330 - 304, 1)
    assert moved(decode) == 2 * BLOCK_BYTES


def test_blocks_that_were_only_promised_are_not_saved(engine, cached):
    prefill, decode = engine("producer"), cached("consumer")
    decode.add("busy", prompt(5, 1), max_tokens=9)
    run(decode, until=lambda: decode.computed["busy"])
    decode.add("gone", prompt(100), from_prefill(prefill.addresses))
    step = decode.scheduler.schedule
    decode.scheduler.schedule = lambda: (step(), decode.abort("gone"))[0]
    run(decode)
    decode.add("r", prompt(100))
    run(decode)
    assert decode.computed["r"] == 100


@pytest.mark.parametrize("reset_connector", [False, True])
def test_a_reset_holds_for_one_server_and_spares_the_others(engine, cached, reset_connector):
    single = cached("both", tp=2)
    for seed in (0, 1):
        computed(single, prompt(300, seed))
    assert single.scheduler.reset_prefix_cache(reset_connector=reset_connector)
    assert computed(single, prompt(300)) == 300
    engine.kill(single)
    assert computed(cached("both", tp=2), prompt(300, 1)) == 300 - 288


def test_a_reset_that_vllm_refuses_changes_nothing(cached):
    single = cached("both", blocks=22)
    for tokens in (prompt(300), prompt(330, 1)):
        computed(single, tokens)
    busy = single.add("busy", prompt(5, 2), max_tokens=9)
    run(single, until=lambda: busy.num_output_tokens)
    assert not single.scheduler.reset_prefix_cache(reset_connector=True)
    assert computed(single, prompt(300)) == 300 - 288


def test_a_hit_that_is_gone_when_the_blocks_come_is_a_miss(engine):
    single = engine("both", blocks=12, cache={"host_bytes": 12 * BLOCK_BYTES})
    single.add("first", prompt(100))
    run(single)
    hog = single.add("hog", prompt(170, 1), max_tokens=5)
    run(single, until=lambda: hog.num_output_tokens)
    request = single.add("r", prompt(100))
    for _ in range(3):  # it is looked up, and then waits for blocks until the hog is saved
        single.step()
        time.sleep(0.2)
    run(single)
    assert single.metrics["cache_lookups.hit"] == 1
    assert (request.status, single.computed["r"]) == (DONE, 100)


def test_the_cache_works_behind_another_connector(cached):
    other = {"kv_connector": "Bystander", "kv_connector_module_path": "bystander"}
    single = cached("both", blocks=22, tp=2, beside=[other], transfers=False)
    for name, tokens in (("first", prompt(300)), ("other", prompt(330, 1)), ("again", prompt(300))):
        single.add(name, tokens, {"do_remote_decode": True})
        run(single)
    assert single.computed["again"] == 300 - 288
    assert single.replies["again"]["do_remote_prefill"] == "from the bystander"
    assert single.metrics["cache_saved_tokens"] > 0


@pytest.mark.parametrize("kinds", HYBRIDS, ids=" ".join)
def test_a_restarted_hybrid_hits_where_a_turn_ended_and_before_a_prompts_end(engine, cached, kinds):
    first = cached("both", kinds=kinds, tp=2)
    computed(first, prompt(300), max_tokens=30)
    turn = list(first.requests["0"].all_token_ids)
    engine.kill(first)
    restarted = cached("both", kinds=kinds, tp=2)
    assert computed(restarted, [*turn, *prompt(60, 1)]) == 61
    # vLLM has cached the blocks that went on from the middle of one, and they must be right too.
    for tokens in (340, 356):
        computed(restarted, [*turn, *prompt(60, 1)][:tokens] + prompt(5, tokens))
    assert computed(cached("both", kinds=kinds, tp=2), prompt(300)) == 300 - 288


def test_a_model_with_a_ring_hits_only_where_the_ring_is_empty(engine, cached):
    kinds = ("compressed", "ring", "window")
    computed(first := cached("both", kinds=kinds), prompt(302))
    engine.kill(first)
    assert computed(cached("both", kinds=kinds), prompt(350)) == 350 - 288


def test_a_hybrid_prefill_sends_what_it_loaded(engine, cached):
    options = {"kinds": HYBRIDS[0]}
    for name, tokens in (("first", 300), ("longer", 350)):
        prefill, decode = cached("producer", **options), engine("consumer", tp=2, **options)
        request = at_once(prefill, decode, name, prompt(tokens), max_tokens=3)
        run(prefill, decode)
        engine.kill(prefill)
    assert (request.status, prefill.computed["longer"], decode.computed["longer"]) == (DONE, 50, 3)


@pytest.mark.parametrize("engine", ["sync"], indirect=True)
class TestWhatOperatorsSee:
    def test_misses_count_and_hits_have_their_tier(self, engine, cached):
        first = cached("both", blocks=22)
        for tokens in (prompt(300), prompt(330, 1)):
            computed(first, tokens)
        assert first.metrics["cache_missed_tokens"] == 288 + 320
        assert (first.metrics["cache_lookups.miss"], first.hit_sources) == (2, {})
        computed(first, prompt(300))
        assert first.hit_sources == {CacheHitSource.HOST: 288}
        engine.kill(first)
        computed(restarted := cached("both"), prompt(300))
        assert restarted.hit_sources == {CacheHitSource.DISK: 288}
        assert restarted.metrics["cache_missed_tokens"] == 0

    def test_events_give_the_caches_contents_by_vllms_hashes(self, engine, tmp_path):
        cache = {"host_bytes": 10 * BLOCK_BYTES, "storage": str(tmp_path), "events": True}
        single = engine("both", blocks=9, tp=2, publishes=True, cache=cache)
        prompts = [prompt(6 * BLOCK + 1, seed) for seed in range(4)]

        def replayed():
            """By medium, the tokens of the prefixes that a router would take to be there."""
            prefixes, held = {None: ()}, {"GPU": set(), "CPU": set(), "STORAGE": set()}
            for event in single.events:
                if isinstance(event, BlockStored):
                    assert event.medium == "GPU" or set(event.block_hashes) <= set(prefixes)
                    prefix = prefixes[event.parent_block_hash]
                    for at, block in enumerate(event.block_hashes, 1):
                        tokens = (*prefix, *event.token_ids[: at * BLOCK])
                        assert prefixes.setdefault(block, tokens) == tokens
                    held[event.medium].update(event.block_hashes)
                elif isinstance(event, BlockRemoved):
                    held[event.medium].difference_update(event.block_hashes)
            return {medium: {prefixes[one] for one in held[medium]} for medium in held}

        for tokens in prompts:
            computed(single, tokens)
        held = replayed()
        pages = {tuple(one[: at * BLOCK]) for one in prompts for at in range(1, 7)}
        assert held["STORAGE"] == pages > held["CPU"]
        in_host = Counter(prefix[0] for prefix in held["CPU"])
        partly = next(one for one in prompts if 0 < in_host[one[0]] < 6)
        computed(single, partly)
        assert single.hit_sources[CacheHitSource.HOST] == in_host[partly[0]] * BLOCK
        assert single.scheduler.reset_prefix_cache()
        computed(single, prompts[0][: BLOCK + 1])
        assert replayed()["CPU"] == replayed()["STORAGE"] == {tuple(prompts[0][:BLOCK])}

    def test_events_need_vllms_publisher(self, engine):
        with pytest.raises(pdxfer.InvalidArgument, match="kv-events-config"):
            engine("both", cache={"host_bytes": "1MiB", "events": True})

    def test_pages_without_settings_are_adopted(self, engine, tmp_path, monkeypatch, caplog):
        cache = {"host_bytes": "4MiB", "storage": str(tmp_path)}
        lora = {"lora_request": LoRARequest("sql", 1, "/nowhere")}
        with monkeypatch.context() as patch:  # The first release knew no settings.
            patch.setattr(tensors, "model_settings", lambda *_: None)
            released = engine("both", cache=cache | {"adopt": True})
        for fields in ({}, lora):
            computed(released, prompt(300), **fields)
        engine.kill(released)
        adopting = engine("both", cache=cache | {"adopt": True})
        assert [computed(adopting, prompt(300), **fields) for fields in ({}, lora)] == [12, 12]
        assert "adopt" not in caplog.text

    def test_a_page_is_keyed_by_the_token_that_a_draft_reads_after_it(self, cached, monkeypatch):
        monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", 1)
        single = cached("both", blocks=22)
        for tokens in (prompt(300), prompt(330, 1)):
            computed(single, tokens)
        assert computed(single, prompt(288) + prompt(12, 2)) == 300 - 272
