"""Which path and which ring a link with a GPU gets, and what its frames cost in calls of CUDA."""

import asyncio
import dataclasses

import pytest
import torch

import pdxfer
from gpu import ranks
from gpu.ranks import BLOCKS, DST_IDS, SPEC, SRC_IDS, TOKENS
from pdxfer.transport import peers
from pdxfer.transport.data import contexts, ends, gpu, rdma, rings
from pdxfer.transport.data.paths import UcxPath
from pdxfer.transport.wire.features import FEATURES

MIB = 1 << 20
# One rank of eight with an FP8 cache: one head, and so runs of 4 KiB with blocks of 32 tokens.
SHORT_RUNS = pdxfer.KVSpec("test", layers=8, kv_heads=1, head_dim=128, block_size=32, dtype="uint8")


def gpu_pool():
    return pdxfer.KVPool(SPEC, BLOCKS, device="cuda")


async def send_and_check(prefill, decode, request_id="r"):
    ranks.fill(prefill.pool)
    async with decode.expect(request_id, DST_IDS, TOKENS) as incoming:
        async with prefill.send(request_id, SRC_IDS, TOKENS, to=[decode.address]) as out:
            for layer in prefill.pool.layers:
                out.layer(layer)
        await incoming.done()
    assert all(ranks.holds(decode.pool, layer) for layer in decode.pool.layers)
    return list(out.stats.lanes)


@pytest.fixture
def buffers(monkeypatch):
    """The place and the MiB of each ring that is allocated."""
    made = []

    def note(kind, place):
        def noting(self, *arguments, _real=kind.__init__, **options):
            _real(self, *arguments, **options)
            if self.region.size >= MIB:
                made.append((place, self.region.size // MIB))

        monkeypatch.setattr(kind, "__init__", noting)

    note(rings.HostBuffer, "host")
    note(rings.GpuBuffer, "gpu")
    return made


@pytest.fixture
def fake_gpudirect(fake, monkeypatch):
    """A FAKE of cards with GPUDirect: UCX's TCP passes for RDMA, and reaches new GPU memory."""
    register = contexts.Context.register
    monkeypatch.setattr(contexts, "RDMA_ONLY", UcxPath("tcp", (("lo", "127.0.0.1"),), False))
    monkeypatch.setattr(rdma, "choose_ports", lambda *_: ["fake:1"])
    monkeypatch.setattr(ends, "wants_cards", lambda _terms, _host, local, _here: not local)
    monkeypatch.setattr(contexts, "medium_of", lambda _path, _transports: "rdma")
    monkeypatch.setattr(
        contexts.Context,
        "register",
        lambda context, region: register(context, dataclasses.replace(region, on_gpu=False)),
    )
    pools = gpu_pool(), gpu_pool()
    with fake.setting("gpudirect"):
        yield pools


@pytest.mark.parametrize("options", [{"lane": "packed"}, {"transport": "tcp"}])
async def test_short_runs_take_one_launch_at_each_end_for_8_mib(fake, options):
    blocks = 512
    src, dst = (pdxfer.KVPool(SHORT_RUNS, blocks, device="cuda") for _ in range(2))
    src_ids, dst_ids = (torch.randperm(blocks).tolist() for _ in range(2))
    (event := torch.cuda.Event()).record()
    async with pdxfer.Decode(dst) as decode, pdxfer.Prefill(src, **options) as prefill:
        await prefill.connect(decode.address)
        launches = fake.get("launches")
        async with prefill.send("r", src_ids, blocks * 32, to=[decode.address]) as out:
            for layer in src.layers:
                out.layer(layer, event=event)
            incoming = decode.expect("r", dst_ids, blocks * 32)
        await incoming.done()
        assert out.stats.lanes == {"packed": 32 * MIB}
        assert fake.get("launches") - launches <= 2 * 4


async def test_the_ready_frames_of_several_requests_share_a_launch(fake):
    ranks.fill(pool := gpu_pool())
    async with (
        pdxfer.Decode(pdxfer.KVPool(SPEC, BLOCKS)) as decode,
        pdxfer.Prefill(pool, lane="packed") as prefill,
    ):
        await prefill.connect(decode.address)
        with fake.setting("paused"):
            (event := torch.cuda.Event()).record()
            launches = fake.get("launches")
            incomings = [decode.expect(name, [at], 16) for at, name in enumerate("ab")]
            outs = [prefill.send(name, [0], 16, to=[decode.address]) for name in "ab"]
            for out in outs:
                for layer in pool.layers:
                    out.layer(layer, event=event)
            while any(out.cached_tokens is None for out in outs):
                await asyncio.sleep(0.001)
            polls = fake.get("polls")
            while fake.get("polls") < polls + 10:
                await asyncio.sleep(0.001)
        await asyncio.gather(*(out.finish() for out in outs), *(one.done() for one in incomings))
        assert fake.get("launches") - launches == 1


@pytest.mark.parametrize("checksums", [False, True])
async def test_with_gpudirect_both_rings_are_on_the_gpu(fake, fake_gpudirect, buffers, checksums):
    src, dst = fake_gpudirect
    async with (
        pdxfer.Decode(dst) as decode,
        pdxfer.Prefill(src, transport="tcp", lane="packed", checksums=checksums) as prefill,
    ):
        flushes = fake.get("flushes")
        assert await send_and_check(prefill, decode) == ["packed"]
        assert fake.get("flushes") > flushes
    assert sorted(buffers) == [("gpu", 32), ("gpu", 32), ("host", 4)]


async def test_a_gpu_with_no_room_keeps_its_rings_on_the_host(fake, fake_gpudirect, buffers):
    src, dst = fake_gpudirect
    async with (
        pdxfer.Decode(dst) as decode,
        pdxfer.Prefill(src, transport="tcp", lane="packed") as prefill,
    ):
        with fake.setting("full"):
            await prefill.connect(decode.address)
        assert await send_and_check(prefill, decode) == ["packed"]
    assert buffers == [("host", 32), ("host", 32)]


async def test_a_link_that_fell_to_tcp_puts_nothing_into_gpu_memory(
    fake, fake_gpudirect, buffers, monkeypatch, caplog
):
    inspect = contexts.Context.inspect
    monkeypatch.setattr(
        contexts.Context,
        "inspect",
        lambda *arguments: dataclasses.replace(inspect(*arguments), medium="tcp"),
    )
    gpu.warn_of_staging.cache_clear()
    src, dst = fake_gpudirect
    async with pdxfer.Decode(dst) as decode, pdxfer.Prefill(src, transport="tcp") as prefill:
        flushes = fake.get("flushes")
        assert await send_and_check(prefill, decode) == ["packed"]
        assert fake.get("flushes") == flushes
    assert "UCX chose TCP" in caplog.text
    assert buffers[-1] == ("host", 4)


@pytest.mark.parametrize("without", ["a route", "a card"])
async def test_cards_that_cannot_reach_the_peer_leave_the_link_to_sockets(
    fake_gpudirect, monkeypatch, caplog, without
):
    def unreachable(*_):
        raise RuntimeError("UCX failed to reach the peer: Destination is unreachable")

    monkeypatch.setattr(ends._ucx.Connection, "connect", unreachable)
    src, dst = fake_gpudirect
    async with pdxfer.Decode(dst) as decode, pdxfer.Prefill(src, transport="tcp") as prefill:
        decode._peers.links.contexts.has_card = without != "a card"
        assert await send_and_check(prefill, decode) == ["packed"]
        for role in (prefill, decode):
            (path,) = role.stats()["paths"].values()
            assert path == {"medium": "tcp", "transports": ["socket/tcp"]}
    assert "not RDMA, because the peer has no card that UCX can reach from fake:1" in caplog.text


async def test_a_gpu_that_cannot_flush_takes_no_puts(fake, fake_gpudirect):
    src, dst = fake_gpudirect
    with fake.setting("cannot_flush"):
        decode = pdxfer.Decode(dst)
    async with decode, pdxfer.Prefill(src, transport="tcp", lane="put") as prefill:
        with pytest.raises(pdxfer.Unsupported, match="takes no puts"):
            await prefill.connect(decode.address)


async def test_large_rings_have_a_budget_that_a_leaving_peer_returns_to(buffers, monkeypatch):
    monkeypatch.setattr(rings, "LARGE_RINGS_BYTES", 40 * MIB)
    options = {"transport": "tcp", "checksums": True}
    async with (
        pdxfer.Decode(gpu_pool()) as first,
        pdxfer.Decode(gpu_pool()) as second,
        pdxfer.Prefill(gpu_pool(), **options) as prefill,
    ):
        await send_and_check(prefill, first)
        await send_and_check(prefill, second)  # in frames smaller than its slots
        assert buffers == [("host", 32), ("host", 32), ("host", 32), ("host", 2)]
        async with pdxfer.Prefill(gpu_pool(), **options) as other:
            await send_and_check(other, first, "s")
        assert buffers[4:] == [("host", 4), ("host", 4)]
        await prefill.close()
        while buffers[-1] != ("host", 32):  # Decode frees a ring on a thread of its own.
            async with pdxfer.Prefill(gpu_pool(), **options) as later:
                await later.connect(first.address)


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
async def test_a_gpu_and_a_cpu_agree_on_a_checksum_of_several_chunks(devices):
    spec = pdxfer.KVSpec("test", layers=1, kv_heads=3, head_dim=200, block_size=16)
    src, dst = (pdxfer.KVPool(spec, 50, device=device) for device in devices)
    ranks.fill(src)
    src_ids, dst_ids = (torch.randperm(50).tolist() for _ in range(2))
    async with (
        pdxfer.Decode(dst) as decode,
        pdxfer.Prefill(src, lane="packed", checksums=True) as prefill,
        decode.expect("r", dst_ids, 790) as incoming,
    ):
        async with prefill.send("r", src_ids, 790, to=[decode.address]) as out:
            out.layer(0)
        await incoming.done()
    assert incoming.stats.lanes == {"packed": 2 * 790 * 1200}


async def test_a_peer_of_the_first_release_gets_small_slots_and_no_probe(buffers, monkeypatch):
    monkeypatch.setattr(peers, "FEATURES", FEATURES[: FEATURES.index("large slots")])
    monkeypatch.delattr("pdxfer.transport.data.probes.Probes.offer")
    async with pdxfer.Decode(gpu_pool()) as decode, pdxfer.Prefill(gpu_pool()) as prefill:
        await send_and_check(prefill, decode)
    assert buffers == [("host", 4)]


async def transports_after_a_refused_mapping(src, dst, has_card):
    """CUDA refuses IPC within one process."""
    async with pdxfer.Decode(dst) as decode, pdxfer.Prefill(src) as prefill:
        for role in (decode, prefill):
            if rdma.active_ports():
                pytest.skip("needs a host with no RDMA card")
            role._peers.links.contexts.has_card = has_card
        assert await send_and_check(prefill, decode) == ["packed"]
        (path,) = prefill.stats()["paths"].values()
        return {name.partition("/")[0] for name in path["transports"]}


async def test_a_refused_mapping_sends_the_link_to_cards_with_gpudirect(fake_gpudirect):
    assert await transports_after_a_refused_mapping(*fake_gpudirect, has_card=True) == {"tcp"}


@pytest.mark.parametrize("has_card", [False, True])
async def test_a_refused_mapping_keeps_the_shared_ring_unless_a_card_works(has_card):
    """The cards are only claimed, as in a container that was not given their devices."""
    assert "socket" in await transports_after_a_refused_mapping(gpu_pool(), gpu_pool(), has_card)
