"""Prefill to decode with a GPU at either end, through the real roles."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import pdxfer
from gpu import ranks
from gpu.cases import placed, write_slowly
from gpu.ranks import BLOCKS, DST_IDS, SPEC, SRC_IDS, TOKENS
from pdxfer.cache.memory.gpu import pinning, self_test
from pdxfer.transport.data import contexts, gpu, rdma

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(scope="module")
def other_process():
    with ProcessPoolExecutor(1, SPAWN) as process:
        yield process


@pytest.fixture(autouse=True)
def nothing_logged_yet():
    gpu.warn_of_staging.cache_clear()


def pool_on(device):
    return pdxfer.KVPool(SPEC, BLOCKS, device=device)


def staging_warnings(caplog):
    return [record.message for record in caplog.records if "staged through" in record.message]


async def send_from_a_slow_producer(prefill, address):
    """Each layer is given while its bytes are still behind a slow kernel on a side stream."""
    pool = prefill.pool
    where = "gpu" if pool.device.type == "cuda" else "cpu"
    computed = [
        {name: placed(tensor, where) for name, tensor in ranks.values(pool, layer).items()}
        for layer in pool.layers
    ]
    await prefill.connect(address)
    async with prefill.send("r", SRC_IDS, TOKENS, to=[address]) as out:
        with torch.cuda.stream(torch.cuda.Stream()):
            for layer in pool.layers:
                for name, tensor in pool.layer(layer).items():
                    write_slowly(tensor, computed[layer][name])
                out.layer(layer)
    return out.stats.lanes


async def transfer(other_process, src, dst, **options):
    address = other_process.submit(ranks.open_decode, dst).result()
    received = other_process.submit(ranks.receive)
    async with pdxfer.Prefill(pool_on(src), **options) as prefill:
        lanes = await send_from_a_slow_producer(prefill, address)
    assert received.result() == [True] * SPEC.layers
    return list(lanes)


@pytest.mark.parametrize(
    ("src", "dst", "options", "lane", "warns"),
    [
        ("cuda", "cuda", {}, "mapped", None),
        ("cuda", "cuda", {"checksums": True}, "mapped", None),
        ("cuda", "cuda", {"lane": "packed"}, "packed", None),
        ("cuda", "cuda", {"transport": "tcp"}, "packed", "only over RDMA"),
        ("cuda", "cpu", {}, "mapped", None),
        ("cuda", "cpu", {"transport": "tcp"}, "packed", "only over RDMA"),
        ("cpu", "cuda", {}, "packed", "prefill's is not"),
        ("cpu", "cuda", {"transport": "tcp", "checksums": True}, "packed", "only over RDMA"),
    ],
)
async def test_two_processes(other_process, caplog, src, dst, options, lane, warns):
    assert await transfer(other_process, src, dst, **options) == [lane]
    assert [warns in message for message in staging_warnings(caplog)] == [True] * bool(warns)


async def test_a_mapping_that_loses_writes_is_found_out_before_the_first_grant(
    other_process, fake, caplog
):
    with fake.setting("lose_peer_writes"):
        assert await transfer(other_process, "cuda", "cuda") == ["packed"]
    assert ["did not arrive" in message for message in staging_warnings(caplog)] == [True]


async def test_an_engines_tensors_are_mapped_or_else_staged_with_the_reason(other_process, caplog):
    """They have no IPC handle on the fake GPU, nor under torch's expandable_segments."""
    lanes = await transfer(other_process, "cuda", "wrapped")
    assert lanes == ["packed" if "expandable_segments" in caplog.text else "mapped"]


async def test_a_prefill_without_kernels_sends_with_torch(other_process, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pdxfer._cuda", None)
    monkeypatch.setattr(self_test, "_try_kernels", self_test._try_kernels.__wrapped__)
    assert await transfer(other_process, "cuda", "cuda") == ["packed"]
    assert "kernels are OFF" in caplog.text


async def test_closing_unmaps(other_process, fake):
    await transfer(other_process, "cuda", "cuda")
    assert fake.get("peer_mappings") == 0


async def test_closing_unpins(other_process):
    await transfer(other_process, "cuda", "cpu")
    assert not pinning._ranges


@pytest.mark.parametrize(
    ("src", "lane", "says"), [("cuda", "put", "only over RDMA"), ("cpu", "mapped", "on a GPU")]
)
async def test_a_lane_that_cannot_work_is_refused(src, lane, says):
    async with (
        pdxfer.Decode(pool_on("cuda")) as decode,
        pdxfer.Prefill(pool_on(src), lane=lane) as prefill,
    ):
        with pytest.raises(pdxfer.Unsupported, match=says):
            await prefill.connect(decode.address)


async def test_gpudirect_rdma(other_process):
    """Over this host's own cards."""
    if not rdma.active_ports():
        pytest.skip("needs an active RDMA port")
    try:
        lanes = await transfer(other_process, "cuda", "cuda", transport="rdma", lane="put")
    except pdxfer.Unsupported as error:
        pytest.skip(f"needs GPUDirect RDMA: {error}")
    assert lanes == ["put"]


@pytest.mark.parametrize("lane", ["auto", "packed"])
@pytest.mark.parametrize(("src", "dst"), [("cuda:0", "cuda:1"), ("cuda:1", "cuda:0")])
async def test_two_gpus(other_process, caplog, src, dst, lane):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(src):
        lanes = await transfer(other_process, src, dst, lane=lane)
    # Without peer access the pool is not mapped, and then the cause is given.
    is_explained = staging_warnings(caplog) or rdma.active_ports()
    assert lanes == ["mapped"] or lane == "packed" or is_explained


async def test_a_decode_that_sees_only_its_own_gpu(monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torch.cuda.init()
    monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", os.getenv("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
    )
    with ProcessPoolExecutor(1, SPAWN) as process:
        print(await transfer(process, "cuda:0", "cuda:0"))


async def test_an_event_is_taken_and_a_useless_one_refused():
    pool, event, side = pool_on("cuda"), torch.cuda.Event(), torch.cuda.Stream()
    computed = [
        (tensor, placed(ranks.values(pool, layer)[name], "gpu"))
        for layer in pool.layers
        for name, tensor in pool.layer(layer).items()
    ]
    async with pdxfer.Decode(pool_on("cpu")) as decode, pdxfer.Prefill(pool) as prefill:
        incoming = decode.expect("r", DST_IDS, TOKENS)
        await prefill.connect(decode.address)
        async with prefill.send("r", SRC_IDS, TOKENS, to=[decode.address]) as out:
            with pytest.raises(pdxfer.InvalidArgument, match="never recorded"):
                out.layer(0, event=event)
            with torch.cuda.stream(side):
                for pair in computed:
                    write_slowly(*pair)
                event.record()
            for layer in pool.layers:
                out.layer(layer, event=event)
        await incoming.done()
        assert all(ranks.holds(decode.pool, layer) for layer in pool.layers)

        async with pdxfer.Prefill(pool_on("cpu")) as on_cpu:
            with pytest.raises(pdxfer.InvalidArgument, match="on the CPU"):
                on_cpu.send("s", SRC_IDS, TOKENS, to=[decode.address]).layer(0, event=event)


async def test_a_killed_writer_is_gone_before_its_blocks_come_back():
    async with pdxfer.Decode(pool_on("cuda")) as decode:
        incoming = decode.expect("r", DST_IDS, TOKENS)
        with ProcessPoolExecutor(1, SPAWN) as writer:
            pid = writer.submit(os.getpid).result()
            writer.submit(ranks.send_one_layer_and_stay, decode.address).result()
            await incoming.layer(0)
            writer.submit(ranks.send_the_rest).result()
            os.kill(pid, signal.SIGKILL)
            await incoming.release()
            for layer in decode.pool.layers:
                for tensor in decode.pool.layer(layer).values():
                    tensor.zero_()
        assert ranks.is_blank(decode.pool)


# The rest stop the fake GPU, so that events and tickets complete as late as the test likes.


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def is_still_waiting(task):
    return not (await asyncio.wait([task], timeout=0.1))[0]


async def test_nothing_is_read_before_the_event_fires(fake):
    ranks.fill(pool := pool_on("cuda"))
    async with pdxfer.Decode(pool_on("cpu")) as decode, pdxfer.Prefill(pool) as prefill:
        incoming = decode.expect("r", DST_IDS, TOKENS)
        async with prefill.send("r", SRC_IDS, TOKENS, to=[decode.address]) as out:
            with fake.setting("paused"):
                work, polls = (fake.get("launches"), fake.get("copies")), fake.get("polls")
                for layer in pool.layers:
                    out.layer(layer)
                await until(lambda: fake.get("polls") > polls + 100)
                assert (fake.get("launches"), fake.get("copies")) == work
        await incoming.done()
        assert ranks.holds(decode.pool, 2)


async def test_a_layer_lands_and_blocks_come_back_only_after_the_scatter(fake):
    ranks.fill(pool := pool_on("cpu"))
    async with pdxfer.Decode(pool_on("cuda")) as decode, pdxfer.Prefill(pool) as prefill:
        incoming = decode.expect("r", DST_IDS, TOKENS)
        with fake.setting("paused"):
            launches = fake.get("launches")
            out = prefill.send("r", SRC_IDS, TOKENS, to=[decode.address])
            out.layer(0)
            await until(lambda: fake.get("launches") >= launches + 1)
            landing = asyncio.create_task(incoming.layer(0))
            assert await is_still_waiting(landing)
            with pytest.raises(pdxfer.Quarantined):
                await incoming.release(timeout=0.1)
        await incoming.release()
        with pytest.raises(pdxfer.Aborted):
            await landing


async def test_allocated_blocks_come_back_only_after_the_kernels_that_read_them(fake):
    async with pdxfer.Decode(pool_on("cuda")) as decode, pdxfer.Prefill(pool_on("cpu")) as prefill:
        async with prefill.send("r", SRC_IDS, TOKENS, to=[decode.address]) as out:
            incoming = await decode.accept()
            for layer in prefill.pool.layers:
                out.layer(layer)
        await incoming.done()
        with fake.setting("paused"):
            releasing = asyncio.create_task(incoming.release())
            assert await is_still_waiting(releasing)
            assert decode.pool.free_blocks == BLOCKS - len(SRC_IDS)
        await releasing
        assert decode.pool.free_blocks == BLOCKS


async def test_unpinning_one_peers_pool_holds_up_no_other_peer(monkeypatch):
    unpinning, may_finish, unpin = threading.Event(), threading.Event(), pinning.unpin

    def unpin_slowly(*where):
        if not unpinning.is_set():
            unpinning.set()
            waited.append(may_finish.wait(20))
        unpin(*where)

    monkeypatch.setattr(pinning, "unpin", unpin_slowly)
    waited, gone = [], pdxfer.Decode(pool_on("cpu"))
    async with pdxfer.Decode(pool_on("cpu")) as decode, pdxfer.Prefill(pool_on("cuda")) as prefill:
        await asyncio.gather(prefill.connect(gone.address), prefill.connect(decode.address))
        await gone.close()
        await until(unpinning.is_set)
        async with decode.expect("r", DST_IDS, TOKENS) as incoming:
            await send_from_a_slow_producer(prefill, decode.address)
            await incoming.done()
        may_finish.set()
    assert waited == [True]


@pytest.mark.parametrize("ending", ["abort", "close"])
async def test_a_writer_that_stops_waits_for_its_kernels(fake, ending):
    ranks.fill(pool := pool_on("cuda"))
    (fired := torch.cuda.Event()).record()
    fired.synchronize()
    async with pdxfer.Decode(pool_on("cpu")) as decode, pdxfer.Prefill(pool) as prefill:
        incoming = decode.expect("r", DST_IDS, TOKENS)
        with fake.setting("paused"):
            launches = fake.get("launches")
            out = prefill.send("r", SRC_IDS, TOKENS, to=[decode.address])
            out.layer(0, event=fired)
            await until(lambda: fake.get("launches") > launches)
            stopping = asyncio.create_task(out.abort() if ending == "abort" else prefill.close())
            with pytest.raises(pdxfer.Quarantined):
                await incoming.release(timeout=0.2)
            assert await is_still_waiting(stopping)
        await stopping
        await incoming.release()
        assert ranks.holds(decode.pool, 0)


async def test_puts_wait_for_the_event_and_are_flushed_before_they_land(fake, monkeypatch):
    """A FAKE of GPUDirect: host pools that claim to be on the GPU, and puts over tcp."""

    def register_all(context, regions, _copier):
        return [context.register(region) for region in regions]

    monkeypatch.setattr(contexts.Context, "_register_pool", register_all)
    src, dst = pool_on("cpu"), pool_on("cpu")
    src.device = dst.device = torch.device("cuda", 0)
    async with (
        pdxfer.Decode(dst) as decode,
        pdxfer.Prefill(src, transport="tcp", lane="put") as prefill,
    ):
        incoming = decode.expect("r", DST_IDS, TOKENS)
        out = prefill.send("r", SRC_IDS, TOKENS, to=[decode.address])
        with fake.setting("paused"):
            polls, flushes = fake.get("polls"), fake.get("flushes")
            out.layer(0)
            await until(lambda: fake.get("polls") > polls + 100)
            for name, computed in ranks.values(src, 0).items():
                src.layer(0)[name].copy_(computed)
        await incoming.layer(0)
        assert fake.get("flushes") > flushes
        assert ranks.holds(dst, 0)
