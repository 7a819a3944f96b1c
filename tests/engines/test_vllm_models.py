"""Windows, states, shared layers and drafts under vLLM's real scheduler and hybrid allocator."""

import pytest
from fake_layers import WINDOW, attention
from rig import BLOCK, LAYERS, run
from routing import (
    BLOCK_BYTES,
    DONE,
    ERROR,
    at_once,
    check_random_traffic,
    moved,
    prefilled,
    prompt,
)
from vllm.config import VllmConfig

from pdxfer.integrations.vllm import identity

MIXED = ("state", "window", "full")
ROWS = {"module": attention()}


@pytest.mark.parametrize(
    ("kinds", "prefill_shape", "decode_shape"),
    [
        (MIXED, {}, {}),
        (MIXED, {"tp": 4}, {"tp": 2, "conv_order": "DS"}),
        (MIXED, {"pp": 3}, {"tp": 4, "transport": "tcp"}),
        (("full", "state", "state"), {"tp": 2, **ROWS}, {"pp": 2, "block": 32, **ROWS}),
        (("window", "window", "full"), {"block": 32, **ROWS}, ROWS),
        (("window", "full", "window"), {"kernel_block": 4}, {"kernel_block": 4}),
        (("window", "window", "window"), {}, {"tp": 2}),
        (("chunked", "full", "chunked"), {"tp": 2}, {}),
        (("compressed", "ring", "window"), {}, {"tp": 2}),
    ],
    ids=lambda value: " ".join(value),
)
@pytest.mark.parametrize("engine", ["async"], indirect=True)
def test_hybrids_arrive_and_decode_computes_one_token(engine, kinds, prefill_shape, decode_shape):
    prefill = engine("producer", kinds=kinds, chunk=40, **prefill_shape)
    decode = engine("consumer", kinds=kinds, **decode_shape)
    decode.add("first", prompt(70), prefilled(prefill, "first", prompt(70)), max_tokens=3)
    for tokens in (1, 2, 16, 17, 33, 150):
        at_once(prefill, decode, f"of-{tokens}", prompt(tokens, tokens), max_tokens=3)
    run(prefill, decode)
    at_once(prefill, decode, "both have its start", prompt(120), max_tokens=3)
    run(prefill, decode)
    assert {request.status for request in decode.requests.values()} == {DONE}
    assert list(decode.computed.values()) == [3] * 8


def test_random_aborts_and_preemptions_of_a_hybrid(engine):
    options = {"kinds": MIXED, "blocks": 24, "lease": 0.5}
    prefill = engine("producer", tp=2, chunk=33, **options)
    decode = engine("consumer", policy="recompute", prefill_timeout=2, **options)
    check_random_traffic(prefill, decode, seed=0, requests=16)


@pytest.mark.parametrize("engine", ["sync"], indirect=True)
class TestWhatMoves:
    def test_only_the_end_of_a_window_layer(self, engine):
        kinds = ("window", "window", "full")
        prefill, decode = engine("producer", kinds=kinds), engine("consumer", kinds=kinds)
        at_once(prefill, decode, "r", prompt(20 * BLOCK + 1))
        run(prefill, decode)
        assert moved(decode) == (20 + 2 * -(-WINDOW // BLOCK)) * BLOCK_BYTES // LAYERS

    def test_a_cache_that_layers_share_moves_once(self, engine):
        kinds = ("full", "shared", "full")
        prefill, decode = engine("producer", kinds=kinds), engine("consumer", kinds=kinds)
        request = at_once(prefill, decode, "r", prompt(4 * BLOCK))
        run(prefill, decode)
        assert (request.status, moved(decode)) == (DONE, 4 * BLOCK_BYTES * 2 // LAYERS)

    def test_tokens_whose_draft_rows_are_not_final_are_left_to_decode(self, engine, monkeypatch):
        monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", 3)
        prefill, decode = engine("producer"), engine("consumer")
        request = at_once(prefill, decode, "r", prompt(50))
        run(prefill, decode)
        assert (request.status, prefill.computed["r"], decode.computed["r"]) == (DONE, 48, 2)

    @pytest.mark.parametrize(
        ("shape", "cause"),
        [
            ({"block": 32}, "has block_size 16, this decode has 32"),
            ({"kinds": ("full", "window", "full")}, "window in layer 1 None, this decode has 23"),
        ],
        ids=["opaque blocks", "window"],
    )
    def test_a_mismatch_names_both_values(self, engine, shape, cause, caplog):
        prefill, decode = engine("producer", lease=0.2), engine("consumer", **shape)
        request = at_once(prefill, decode, "r", prompt(50))
        run(prefill, decode)
        assert request.status == ERROR
        assert cause in caplog.text

    def test_a_draft_on_decode_alone_is_refused(self, engine, model, monkeypatch, caplog):
        prefill = engine("producer", lease=0.2)
        monkeypatch.setattr(identity, "draft_of", lambda config: (model, "eagle"))
        decode = engine("consumer")
        request = at_once(prefill, decode, "r", prompt(50))
        run(prefill, decode)
        assert request.status == ERROR
        assert "has setting draft None" in caplog.text
