import os
import sys
import time

import pytest
import torch.distributed as dist
from cache_support import (
    GatedStorage,
    assert_holds,
    blank_pool,
    child,
    compute,
    open_cache,
    prompt,
    say,
    store,
)

import pdxfer
from pdxfer import Shard

pytestmark = pytest.mark.slow

IDS = [0, 1, 2, 3]


def error_of(pending):
    try:
        return pending.result()
    except pdxfer.PdxferError as error:
        return type(error).__name__


def join(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)


def stage(rank, rendezvous):
    join(rank, rendezvous)
    tokens, shard = prompt(64), Shard(pp_rank=rank, pp_size=2)
    source, target = blank_pool(shard=shard), blank_pool(shard=shard)
    # The first stage has twice the layers, and so half the pages.
    cache = open_cache(source, host_bytes="1MiB", group=dist.group.WORLD)
    compute(source, tokens, IDS)
    cache.save(tokens[: 64 - 32 * rank], IDS).result()
    for layer in source.layers:
        for name, tensor in source.layer(layer).items():
            tensor.copy_(target.layer(layer)[name])
    hits = [cache.lookup(tokens), cache.load(tokens, IDS)]
    say([cache.stats()["host_pages"], *(hit.result() for hit in hits)])
    assert_holds(source, tokens, IDS, end=32)
    say(error_of(cache.lookup(prompt(64, seed=rank))))
    if rank == 0:
        say(error_of(cache.lookup(tokens, timeout=0.1)))
    sys.stdin.readline()


def test_ranks_agree_on_the_smallest_pool_and_the_shortest_hit(tmp_path):
    rendezvous = str(tmp_path / "rendezvous")
    with child(stage, 0, rendezvous) as first, child(stage, 1, rendezvous) as second:
        assert first.hear() == second.hear() == [64, 32, 32]
        assert first.hear() == second.hear() == "InvalidState"
        assert first.hear() == "PeerLost"


def read_slowly(rank, root):
    """The second rank takes 6 s for the prompt, though each read is well within the time-out."""
    join(rank, f"{root}/rendezvous")
    tokens, shard, storage = prompt(480), Shard(rank, 2), GatedStorage(root)
    store(root, tokens, shard=shard)
    get = storage.get
    storage.get = lambda *arguments: time.sleep(0.2 * rank) or get(*arguments)
    cache = open_cache(blank_pool(shard=shard), storage, batch_pages=1, group=dist.group.WORLD)
    dist.barrier()
    say(error_of(cache.load(tokens, range(30), timeout=1.5)))
    sys.stdin.readline()


def test_slow_storage_on_one_rank_shortens_the_hit_of_all(tmp_path):
    root = str(tmp_path)
    with child(read_slowly, 0, root) as fast, child(read_slowly, 1, root) as slow:
        assert fast.hear() == (hit := slow.hear())
        assert 0 < hit < 480
