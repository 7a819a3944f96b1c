"""The roles without an event loop, and the lease that decode renews."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pdxfer
from pdxfer import blocking

SPEC = pdxfer.KVSpec("m", layers=2, kv_heads=2, head_dim=8, dtype="float32")


@pytest.fixture
def roles():
    source = pdxfer.KVPool(SPEC, 4)
    source.layer(1)["k"].normal_()
    with (
        pdxfer.Prefill(source, listen="127.0.0.1:0") as prefill,
        pdxfer.Decode(pdxfer.KVPool(SPEC, 4)) as decode,
    ):
        yield prefill, decode


def computed(prefill, **options):
    out = prefill.send("r", [1], 16, **options)
    for layer in prefill.pool.layers:
        out.layer(layer)
    return out


def test_a_transfer_needs_no_event_loop(roles):
    prefill, decode = roles
    with decode.expect("r", [3], 16) as incoming:
        with computed(prefill, to=decode.address):
            blocking(incoming.layer(1))
        blocking(incoming.done())
        assert torch.equal(decode.pool.layer(1)["k"][3], prefill.pool.layer(1)["k"][1])
    assert incoming.released


def test_an_exception_in_a_with_block_reaches_decode(roles):
    prefill, decode = roles
    incoming = decode.expect("r", [3], 16)
    with pytest.raises(KeyError), computed(prefill, to=decode.address):
        blocking(incoming.layer(0))
        raise KeyError("oops")
    with pytest.raises(pdxfer.Aborted, match="oops"):
        blocking(incoming.done())


async def test_blocking_works_inside_a_loop_and_leaves_awaits_as_they_were(roles):
    _, decode = roles
    with pytest.raises(pdxfer.Timeout):
        blocking(decode.offer(timeout=0.01))
    waiting = asyncio.create_task(decode.offer(timeout=5))
    await asyncio.sleep(0)
    assert not waiting.done()
    waiting.cancel()


def test_blocking_takes_the_caches_calls(roles):
    with pdxfer.TieredCache(roles[0].pool, host_bytes="1MiB") as cache:
        assert blocking(cache.save(list(range(64)), [0, 1, 2, 3])) == 64


@pytest.mark.parametrize("call", [lambda: asyncio.sleep(0), lambda: 3])
def test_blocking_refuses_anything_else(call):
    with pytest.raises(pdxfer.InvalidArgument):
        blocking(call())


def test_a_renewed_request_outlives_its_timeout(roles):
    prefill, decode = roles
    blocking(decode.connect(prefill.address))
    with ThreadPoolExecutor() as threads:
        finishing = threads.submit(blocking, computed(prefill, timeout=1.5).finish())
        for _ in range(35):
            decode.renew("r", prefill.address)
            time.sleep(0.1)
        assert not finishing.done()
        blocking(decode.expect("r", [0], 16, source=prefill.address).done())
        finishing.result()


def test_a_lease_ends_when_the_renewals_do(roles):
    prefill, decode = roles
    blocking(decode.connect(prefill.address))
    out = computed(prefill, timeout=0.3)
    decode.renew("r", prefill.address)
    with pytest.raises(pdxfer.Timeout, match="nothing has come from any decode"):
        blocking(out.finish())
