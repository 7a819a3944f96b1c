"""Each mistake raises its own error, and leaves both sides usable."""

import asyncio
import dataclasses
import socket

import pytest
import reference

import pdxfer
from pdxfer import Decode, KVPool, KVSpec, LayerSpec, Prefill

SPEC = KVSpec("org/model", layers=2, kv_heads=2, head_dim=16)


@pytest.fixture
async def pair():
    """Checks afterwards that the two still work, and that no block was lost."""
    async with Prefill(KVPool(SPEC, 8)) as prefill, Decode(KVPool(SPEC, 8)) as decode:
        yield prefill, decode
        reference.paint(decode.pool)
        async with decode.expect("afterwards", range(8), tokens=128) as incoming:
            await reference.send(prefill, "afterwards", range(8), 128, decode.address)
            await incoming.done()
        reference.assert_holds(decode.pool, (range(8), 128))
        assert decode.pool.free_blocks == 8


BAD_IDS = [
    ([0, 8], "8 is outside"),
    ([-1, 0], "-1 is outside"),
    ([3, 3], "3 is given more than once"),
]


@pytest.mark.parametrize(("ids", "says"), [*BAD_IDS, ([0], "32 tokens need 2 blocks of 16, and 1")])
async def test_bad_block_ids(pair, ids, says):
    prefill, decode = pair
    with pytest.raises(pdxfer.InvalidBlocks, match=says):
        decode.expect("r", ids, tokens=32)
    with pytest.raises(pdxfer.InvalidBlocks, match=says):
        async with prefill.send("r", ids, tokens=32, to=[decode.address]) as out:
            out.layer(0)


async def test_a_cached_block_may_not_also_be_written(pair):
    with pytest.raises(pdxfer.InvalidBlocks, match="more than once"):
        pair[1].expect("r", [3, 3], tokens=32, cached_tokens=16)


@pytest.mark.parametrize(
    ("calls", "says"),
    [
        ([(0,), (0,)], "Layer 0 was given twice"),
        ([(0, 0, 9), (0, 8, 16)], "Layer 0 was given twice"),
        ([(0, 4, 9), (0, 0, 5)], "Layer 0 was given twice"),
        ([(2,)], "holds layers 0 to 1, not 2"),
        ([(0,)], r"layers \[1\] were never given"),
        ([(0,), (1, 0, 5), (1, 6, 16)], "layer 1 has 5 of 16 tokens"),
    ],
)
async def test_a_layer_given_twice_or_never(pair, calls, says):
    prefill, decode = pair
    async with decode.expect("r", [0], tokens=16) as incoming:
        with pytest.raises(pdxfer.InvalidLayer, match=says):
            async with prefill.send("r", [0], tokens=16, to=[decode.address]) as out:
                for call in calls:
                    out.layer(*call)
        with pytest.raises(pdxfer.Aborted, match=says):
            await incoming.done()


async def test_a_layer_given_after_the_end(pair):
    prefill, decode = pair
    async with decode.expect("r", [0], tokens=16):
        out = await reference.send(prefill, "r", [0], 16, decode.address)
    with pytest.raises(pdxfer.InvalidState, match="has been finished"):
        out.layer(1)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"dtype": "float16"}, "has dtype 'float16', this prefill has 'bfloat16'"),
        ({"model": "/models/m"}, r"'/models/m', this prefill has 'org/model'.*model="),
        ({"revision": "v2"}, "revision 'v2', this prefill has None"),
        ({"layers": 3}, "layers 3, this prefill has 2"),
        ({"kv_heads": 4}, "kv_heads 4, this prefill has 2"),
        ({"head_dim": 32}, "head_dim 32, this prefill has 16"),
        ({"scales": True}, "scales True, this prefill has False"),
        ({"layout": "opaque:x"}, "layout 'opaque:x', this prefill has 'HND'"),
        ({"layer_specs": {1: LayerSpec(window=8)}}, "window in layer 1 8, this prefill has None"),
        ({"tensor_scales": {0: {"k": 0.5}}}, r"per-tensor scales in layer 0 \{'k': 0.5\}"),
        ({"side_tensors": [pdxfer.TensorSpec("indexer", 4, "uint8")]}, "indexer"),
    ],
)
async def test_a_spec_mismatch_names_the_field_and_both_values(pair, change, says):
    async with Decode(KVPool(dataclasses.replace(SPEC, **change), 8)) as other:
        with pytest.raises(pdxfer.SpecMismatch, match=says):
            await pair[0].connect(other.address)
        with pytest.raises(pdxfer.SpecMismatch, match=says):
            await reference.send(pair[0], "r", [0], 16, other.address)


async def test_the_two_sides_must_agree_on_the_tokens(pair):
    prefill, decode = pair
    async with decode.expect("r", [0], tokens=15) as incoming:
        for waiting in (reference.send(prefill, "r", [0], 16, decode.address), incoming.done()):
            with pytest.raises(pdxfer.SpecMismatch, match="16 tokens, and decode expects 15"):
                await waiting


async def test_a_port_in_use(pair):
    with pytest.raises(
        pdxfer.AddressUnavailable, match=f"{pair[1].address}: Address already in use"
    ):
        Decode(KVPool(SPEC, 1), pair[1].address)


async def test_nobody_at_the_address(pair):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(pdxfer.PeerUnreachable, match=address):
            await pair[0].connect(address, timeout=0.2)
        with pytest.raises(pdxfer.PeerUnreachable, match=f"{address} has not answered"):
            await reference.send(pair[0], "r", [0], 16, address, timeout=0.2)
    assert not pair[0].is_connected(address)


async def test_a_prefill_at_the_address(pair):
    async with Prefill(KVPool(SPEC, 1), "127.0.0.1:0") as other:
        with pytest.raises(pdxfer.SpecMismatch, match="is a prefill too"):
            await pair[0].connect(other.address)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"request_id": 7}, "request id is 7"),
        ({"tokens": -1}, "tokens is -1"),
        ({"to": []}, "one address or more"),
        ({"to": None}, "needs `to`"),
        ({"to": ["localhost"]}, "address 'localhost' is not like"),
        ({"to": ["ipc://a:1"]}, "is not like"),
        ({"to": ["127.0.0.1:70000"]}, "is not like"),
        ({"metadata": {"a": object()}}, "metadata must be a dict of plain values"),
        ({"timeout": float("nan")}, "timeout is nan"),
    ],
)
async def test_bad_arguments_to_send(pair, arguments, says):
    good = {"request_id": "r", "block_ids": [0], "tokens": 16, "to": [pair[1].address]}
    with pytest.raises(pdxfer.InvalidArgument, match=says):
        pair[0].send(**good | arguments)


async def test_one_decode_uses_one_style(pair):
    async with pair[1].expect("r", [0], tokens=16):
        with pytest.raises(pdxfer.InvalidState, match="expected already"):
            pair[1].expect("r", [1], tokens=16)
        with pytest.raises(pdxfer.InvalidState, match=r"uses expect\(\)"):
            await pair[1].offer()


async def test_an_offer_outlasts_a_bad_grant_and_can_be_rejected():
    async with Prefill(KVPool(SPEC, 8)) as prefill, Decode(KVPool(SPEC, 8)) as decode:
        sending = asyncio.create_task(reference.send(prefill, "r", [0], 16, decode.address))
        offer = await decode.offer()
        with pytest.raises(pdxfer.InvalidBlocks):
            await offer.grant([99])
        with pytest.raises(pdxfer.InvalidArgument, match="cached_tokens is 17"):
            await offer.grant(cached_tokens=17)
        offer.reject("too busy")
        with pytest.raises(pdxfer.Rejected, match="too busy"):
            await sending


async def test_a_lane_that_cannot_be_had():
    wrapped = KVPool.wrap(SPEC, [KVPool(SPEC, 1).layer(layer) for layer in range(2)])
    async with Prefill(KVPool(SPEC, 1), lane="mapped") as prefill:
        async with Decode(wrapped) as decode:
            with pytest.raises(pdxfer.Unsupported, match="not shared memory"):
                await prefill.connect(decode.address)
        async with Decode(wrapped, lane="put") as decode:
            with pytest.raises(pdxfer.SpecMismatch, match="lane='put', this side has 'mapped'"):
                await prefill.connect(decode.address)
    with pytest.raises(pdxfer.InvalidState, match="closed"):
        prefill.send("r", [0], 16, to="127.0.0.1:1")


@pytest.mark.parametrize("path", ["~no-such-user/file", 5])
def test_a_path_that_cannot_be(path):
    with pytest.raises(pdxfer.InvalidArgument, match=str(path)):
        KVSpec.from_pretrained(path)
    with pytest.raises(pdxfer.InvalidArgument, match=str(path)):
        Prefill(KVPool(SPEC, 8), key_file=path)
