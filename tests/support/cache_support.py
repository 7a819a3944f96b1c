"""What the cache's tests share: pools of known bytes, and child processes."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import torch

from pdxfer import KVPool, KVSpec, LayerSpec, TensorSpec, TieredCache
from pdxfer.cache.storage import StorageUrl
from pdxfer.cache.storage.file import FileStorage

LAYOUTS = ["layer_first", "page_first", "page_first_direct", "page_head"]
SPEC = KVSpec("org/model", layers=3, kv_heads=4, head_dim=32, block_size=16)
SPECS = {
    "gqa": SPEC,
    "scales": KVSpec("m", 2, 2, 24, 16, "uint8", "NHD", scales=True, v_head_dim=8),
    "mla": KVSpec.mla(
        "org/mla", 3, 72, side_tensors=[TensorSpec("indexer", 33, "uint8")], draft_layers=1
    ),
    "uneven": KVSpec(
        *("m", 3, 4, 16),
        layer_specs={1: LayerSpec([TensorSpec("k", 10, "float32", heads=2)], table="other")},
    ),
    "opaque": KVSpec("m", 2, 2, 16, layout="opaque:test"),
}
CANARY = 0xEE
# These tensors are tiny, and torch's threads would only wait for each other.
torch.set_num_threads(1)


def prompt(tokens, seed=0):
    return [seed * 100_003 + at for at in range(tokens)]


A, B, C = (prompt(64, seed) for seed in range(3))


def blank_pool(spec=SPEC, blocks=32, shard=None):
    pool = KVPool(spec, blocks, shard)
    for layer in pool.layers:
        for tensor in pool.layer(layer).values():
            tensor.view(torch.uint8).fill_(CANARY)
    return pool


def token_views(pool):
    """Each tensor's bytes as [blocks, tokens, heads, row], with its layer and spec."""
    for layer in pool.layers:
        for spec in pool.spec.layer(layer).tensors:
            view = pool.layer(layer)[spec.name]
            view = (view if spec.width else view.unsqueeze(-1)).view(torch.uint8)
            if not spec.heads:
                view = view.unsqueeze(2)
            elif pool.spec.layout != "NHD":
                view = view.transpose(1, 2)
            yield layer, spec, view


def compute(pool, tokens, block_ids, start=0, end=None):
    """Stands in for a model: writes bytes that depend on the prefix, layer, head and place."""
    at = torch.arange(len(tokens))
    prefix = ((torch.tensor(tokens, dtype=torch.int64) + 1) * (at + 1) % 65_521).cumsum(0)
    at = at[start:end]
    blocks = torch.tensor(block_ids)[at // pool.spec.block_size]
    for layer, spec, view in token_views(pool):
        heads = torch.tensor(pool.shard.heads_of(spec))[:, None]
        mixed = prefix[at, None, None] * 8191 + heads * 524_287 + torch.arange(spec.row_bytes)
        mixed = (mixed + zlib.crc32(f"{layer}{spec.name}".encode())) % 2_147_483_647
        view[blocks, at % pool.spec.block_size] = (mixed * mixed >> 13).to(torch.uint8)


def computed_pool(tokens, spec=SPEC, shard=None, blocks=32):
    """A pool with the prompt in scattered blocks, and their ids."""
    pool = blank_pool(spec, blocks, shard)
    ids = scattered(pool, len(tokens), seed=1)
    compute(pool, tokens, ids)
    return pool, ids


def scattered(pool, tokens, seed=2):
    order = torch.randperm(pool.blocks, generator=torch.Generator().manual_seed(seed))
    return order[: pool.spec.blocks_for(tokens)].tolist()


def assert_holds(pool, tokens, block_ids, start=0, end=None):
    """The pool has these tokens, and every other byte is still the canary."""
    expected = blank_pool(pool.spec, pool.blocks, pool.shard)
    compute(expected, tokens, block_ids, start, end)
    for (layer, spec, got), (*_, wanted) in zip(
        token_views(pool), token_views(expected), strict=True
    ):
        assert torch.equal(got, wanted), f"layer {layer}'s {spec.name} differs"


def open_cache(pool, storage=None, **options):
    return TieredCache(pool, storage=storage, **{"prefetch_threshold": 0} | options)


def save(cache, tokens, **scope):
    ids = scattered(cache._pool, len(tokens), seed=1)
    compute(cache._pool, tokens, ids)
    return cache.save(tokens, ids, **scope).result()


def load(cache, tokens, **options):
    """Into a wiped pool, with every byte checked."""
    for *_, view in token_views(cache._pool):
        view.fill_(CANARY)
    ids = scattered(cache._pool, len(tokens))
    hit = cache.load(tokens, ids, **options).result()
    assert_holds(cache._pool, tokens, ids, options.get("cached_tokens", 0), hit)
    return hit


def small_cache(pages, storage=None, **options):
    return open_cache(blank_pool(), storage, ratio=pages / 32, **options)


def store(storage, tokens, spec=SPEC, shard=None, scope=None, **options):
    """Saves a prompt from a cache of its own, and says whether storage took all of it."""
    pool, ids = computed_pool(tokens, spec, shard)
    with open_cache(pool, storage, **options) as cache:
        cache.save(tokens, ids, **scope or {}).result()
        return cache.flush().result()


def restore(storage, tokens, spec=SPEC, shard=None, scope=None, **options):
    """Loads a prompt into a new cache and pool, checks every byte, and returns the hit."""
    pool = blank_pool(spec, shard=shard)
    ids = scattered(pool, len(tokens))
    with open_cache(pool, storage, **options) as cache:
        hit = cache.load(tokens, ids, **scope or {}).result()
    assert_holds(pool, tokens, ids, end=hit)
    return hit


def flags_at(address):
    """The kernel's flags for the mapping that holds an address. "dc" keeps it from a fork."""
    smaps = Path("/proc/self/smaps").read_text()
    maps = re.findall(r"^(\w+)-(\w+) .*?VmFlags:([^\n]*)", smaps, re.M | re.S)
    return next((f.split() for a, b, f in maps if int(a, 16) <= address < int(b, 16)), [])


def page_files(root):
    return sorted(Path(root).rglob("*.page"))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class GatedStorage(FileStorage):
    """Real files, whose calls a test can hold up and count."""

    def __init__(self, root):
        super().__init__(StorageUrl(root))
        self.gates = {name: threading.Event() for name in ("count", "put", "get")}
        self.calls = {name: [] for name in self.gates}
        self.resume()

    def pause(self, *names):
        for name in names:
            self.gates[name].clear()

    def resume(self):
        for gate in self.gates.values():
            gate.set()

    def _pass(self, name, keys):
        self.calls[name].append(len(keys))
        assert self.gates[name].wait(60)

    def count(self, form, keys):
        self._pass("count", keys)
        return super().count(form, keys)

    def put(self, form, keys, buffers):
        self._pass("put", keys)
        return super().put(form, keys, buffers)

    def get(self, form, keys, buffers):
        self._pass("get", keys)
        return super().get(form, keys, buffers)


def gated_storage(tmp_path):
    """The body of a fixture."""
    storage = GatedStorage(tmp_path)
    yield storage
    storage.resume()


def say(value):
    """From a child to its test."""
    print(json.dumps(value), flush=True)


@contextlib.contextmanager
def child(function, *arguments, prefix=()):
    """Runs a test module's function in a new interpreter. `process.hear()` is what it says."""
    call = f"from {function.__module__} import *; {function.__name__}(*{arguments!r})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(
        [*prefix, sys.executable, "-c", call], env=environment, **pipes
    ) as process:

        def hear():
            assert select.select([process.stdout], [], [], 120)[0], "the child is silent"
            return json.loads(process.stdout.readline())

        process.hear = hear
        try:
            yield process
        finally:
            process.kill()
