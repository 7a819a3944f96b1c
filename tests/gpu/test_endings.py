"""Aborts and graph captures amid real work. Nothing here stops the GPU, so a real one runs them."""

import asyncio
import os

import pytest
import torch

import pdxfer
from gpu import ranks
from gpu.cases import write_slowly
from gpu.ranks import BLOCKS, DST_IDS, SPEC, SRC_IDS, TOKENS


def zero(pool):
    for layer in pool.layers:
        for tensor in pool.layer(layer).values():
            tensor.zero_()
    torch.cuda.current_stream().synchronize()


@pytest.mark.parametrize("ending", ["decode releases", "prefill aborts", "prefill closes"])
@pytest.mark.parametrize(("dst", "lane"), [("cpu", "mapped"), ("cuda", "packed")])
async def test_nothing_is_written_once_the_blocks_are_back(dst, lane, ending):
    """One layer has landed, one is under way, and the last waits behind a slow kernel."""
    ranks.fill(pool := pdxfer.KVPool(SPEC, BLOCKS, device="cuda"))
    last = pool.layer(2)["k"]
    computed = last.clone()
    async with (
        pdxfer.Decode(pdxfer.KVPool(SPEC, BLOCKS, device=dst)) as decode,
        pdxfer.Prefill(pool, lane=lane) as prefill,
    ):
        incoming = decode.expect("r", DST_IDS, TOKENS)
        out = prefill.send("r", SRC_IDS, TOKENS, to=[decode.address])
        out.layer(0)
        await incoming.layer(0)
        out.layer(1)
        with torch.cuda.stream(slow := torch.cuda.Stream()):
            write_slowly(last, computed)
            out.layer(2)
        if ending != "decode releases":
            await (out.abort() if ending == "prefill aborts" else prefill.close())
        await incoming.release()
        zero(decode.pool)
        slow.synchronize()
        await asyncio.sleep(0.02)
    assert ranks.is_blank(decode.pool)


@pytest.mark.skipif("PDXFER_FAKE_CUDA" in os.environ, reason="the fake GPU captures no graphs")
async def test_a_transfer_does_not_ruin_a_graph_capture():
    src, dst = (pdxfer.KVPool(SPEC, BLOCKS, device="cuda") for _ in range(2))
    ranks.fill(src)
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    counter += 1  # This loads the kernel.
    computed = torch.cuda.current_stream().record_event()
    async with pdxfer.Decode(dst) as decode, pdxfer.Prefill(src, lane="packed") as prefill:
        await prefill.connect(decode.address)
        async with decode.expect("r", DST_IDS, TOKENS) as incoming:
            with torch.cuda.graph(graph):
                counter += 1
                async with prefill.send("r", SRC_IDS, TOKENS, to=[decode.address]) as out:
                    for layer in src.layers:
                        out.layer(layer, event=computed)
                await incoming.done()
            graph.replay()
            assert counter.item() == 2
            assert ranks.holds(dst, 2)
