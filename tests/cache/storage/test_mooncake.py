"""mooncake:// against a real master and real clients.

Mooncake listens on every interface, so the tests run in a network namespace that has only
loopback: from outside one, the first test starts the others there.
"""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cache_support import (
    LAYOUTS,
    SPEC,
    SPECS,
    A,
    B,
    blank_pool,
    computed_pool,
    eventually,
    open_cache,
    restore,
    store,
    token_views,
)

import pdxfer
from pdxfer import Shard
from pdxfer.cache.storage import open_storage
from pdxfer.cache.storage.mooncake import MooncakeStorage
from pdxfer.cache.tiered.hashing import page_keys
from pdxfer.cli.measure.cache import Bench, Workload

HASHES = [key.hex() for key in page_keys(A, 16)]
ISOLATED = "PDXFER_TEST_NAMESPACE" in os.environ
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("mooncake"), reason="the extra 'mooncake' is not installed"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def program(name, *flags):
    path = Path(importlib.util.find_spec("mooncake").origin).with_name(name)
    with subprocess.Popen([path, *flags], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def master_at(port, http):
    with program("mooncake_master", f"--rpc_port={port}", f"--metrics_port={http}") as process:
        eventually(lambda: answers(port) and answers(http))
        yield process


if not ISOLATED:

    @pytest.mark.timeout(600)
    def test_in_a_network_namespace():
        loopback = 'ip link set lo up && exec "$@"'
        isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", loopback, "sh"]
        if subprocess.run([*isolate, "true"]).returncode:
            pytest.skip("this machine does not allow a network namespace")
        load = [*isolate, sys.executable, "-c", "import mooncake.store"]
        complaint = subprocess.run(load, capture_output=True, text=True).stderr
        if "cannot open shared object file" in complaint:
            pytest.skip(f"Mooncake lacks a system library: {complaint.splitlines()[-1]}")
        command = [*isolate, sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", __file__]
        subprocess.run(command, env=os.environ | {"PDXFER_TEST_NAMESPACE": "1"}, check=True)


def test_a_client_that_does_not_load_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.store", None)
    with pytest.raises(pdxfer.Unsupported, match=r"mooncake\.store.*extra 'mooncake'.*libibverbs"):
        open_storage("mooncake://127.0.0.1:1")


@pytest.fixture(scope="module")
def cluster():
    """A master, and a mooncake_client process that lends the memory."""
    from mooncake.store import MooncakeDistributedStore

    port, http, lender = free_port(), free_port(), free_port()
    flags = [
        *(f"--master_server_address=127.0.0.1:{port}", "--metadata_server=P2PHANDSHAKE"),
        *("--host=127.0.0.1", f"--port={lender}", "--global_segment_size=256MB"),
    ]
    with master_at(port, http), program("mooncake_client", *flags):
        eventually(lambda: answers(lender))
        raw = MooncakeDistributedStore()
        assert not raw.setup(
            "127.0.0.1", "P2PHANDSHAKE", 0, 1 << 24, "tcp", "", f"127.0.0.1:{port}"
        )
        url = f"mooncake://127.0.0.1:{port}?segment=0&metrics_port={http}"
        yield SimpleNamespace(url=url, raw=raw, lender=lender)
        raw.close()


@pytest.fixture(scope="module")
def closers(cluster):
    with ThreadPoolExecutor(16) as threads:
        yield threads


@pytest.fixture
def url(cluster, closers, monkeypatch):
    close = MooncakeStorage.close

    def close_later(storage):
        """A client takes a second to close. Memory from its allocator must not wait for that."""
        return close(storage) if storage.allocator else closers.submit(close, storage)

    monkeypatch.setattr(MooncakeStorage, "close", close_later)
    cluster.raw.remove_all(True)
    return cluster.url


class Watched:
    """The real client, with its puts recorded."""

    def __init__(self, storage):
        self.client, self.puts = storage._connected(), []
        storage._client = self

    def __getattr__(self, name):
        return getattr(self.client, name)

    def batch_put_from_multi_buffers(self, names, addresses, sizes, config):
        self.puts.append((names, addresses, config.group_ids))
        return self.client.batch_put_from_multi_buffers(names, addresses, sizes, config)


class TestInside:
    __test__ = ISOLATED

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_pages_come_back(self, url, layout):
        for kind in ("scales", "mla"):
            assert store(url, A, SPECS[kind], layout=layout)
            assert restore(url, A + B, SPECS[kind], layout=layout) == 64

    def test_our_keys_part_geometries_and_tags(self, url):
        store(url, A, shard=Shard(0, 2))
        assert restore(url, A, shard=Shard(0, 2)) == 64
        assert restore(url, A, shard=Shard(1, 2)) == restore(url, A) == 0
        assert restore(f"{url}&tag=other", A, shard=Shard(0, 2)) == 0

    def test_other_tp_sizes_share_pages(self, url):
        options = {"layout": "page_head", "tp_lcm_size": 4}
        for rank in range(2):
            store(url, A, shard=Shard(rank, 2), **options)
        assert restore(url, A, shard=Shard(3, 4), **options) == restore(url, A, **options) == 64

    @pytest.mark.parametrize(
        ("spec", "shard", "options", "suffixes"),
        [
            (SPEC, Shard(1, 2), {}, ["_1_k", "_1_v"]),
            (SPEC, Shard(1, 2, 1, 2), {}, ["_1_1_k", "_1_1_v"]),
            (SPECS["mla"], Shard(1, 2), {}, ["__k", "__indexer", "__draft_k", "__draft_indexer"]),
            (
                SPEC,
                Shard(1, 2),
                {"layout": "page_head", "tp_lcm_size": 4},
                ["_2_k", "_3_k", "_2_v", "_3_v"],
            ),
        ],
    )
    def test_sglangs_keys(self, url, cluster, spec, shard, options, suffixes):
        store(f"{url}&keys=sglang&tag=blue", A[:16], spec, shard, **options)
        page = f"blue_{spec.model.replace('/', '-')}-dtype_bfloat16_{HASHES[0]}"
        assert cluster.raw.batch_is_exist([page + end for end in suffixes]) == [1] * len(suffixes)
        assert cluster.raw.remove_all(True) == len(suffixes)

    def test_an_object_has_sglangs_bytes_and_a_short_one_is_a_miss(self, url, cluster, caplog):
        url, name = f"{url}&keys=sglang", f"org-model-dtype_bfloat16_{HASHES[2]}_0_v"
        store(url, A)
        pool, ids = computed_pool(A)
        layers = [view[ids[2]] for _, tensor, view in token_views(pool) if tensor.name == "v"]
        stored = cluster.raw.get(name)
        assert stored == torch.stack(layers, dim=1).numpy().tobytes()
        cluster.raw.remove(name, True)
        cluster.raw.put(name, stored[:-64])
        assert restore(url, A) == 32
        assert name in caplog.text
        assert cluster.raw.is_exist(name), "under SGLang's keys it may be another deployment's"

    @pytest.mark.parametrize("nbytes", [64, 1 << 20])
    def test_an_object_of_the_wrong_length_is_written_anew(self, url, cluster, nbytes):
        storage = open_storage(url)
        watched = Watched(storage)
        store(storage, A)
        name = watched.puts[0][0][5]
        cluster.raw.remove(name, True)
        cluster.raw.put(name, bytes(nbytes))
        assert restore(url, A) == 32
        assert store(url, A)
        assert restore(url, A) == 64

    def test_existing_keys_are_skipped_and_group_ids_stay_aligned(self, url, cluster):
        url = f"{url}&keys=sglang&groups=true"
        pages = [f"org-model-dtype_bfloat16_{digest}" for digest in HASHES]
        store(url, A[:32])
        cluster.raw.remove(f"{pages[0]}_0_v", True)
        storage = open_storage(url)
        watched = Watched(storage)
        pool, ids = computed_pool(A)
        with open_cache(pool, storage) as cache:
            cache.save(A[:48], ids).result()
            k, v = (where.tolist() for where, _ in cache._host.buffers([0, 1, 2]).values())
        assert watched.puts == [
            (
                [f"{pages[0]}_0_v", f"{pages[2]}_0_k", f"{pages[2]}_0_v"],
                [v[0], k[2], v[2]],
                [f"sglang-hicache:{pages[at]}" for at in (0, 2, 2)],
            )
        ]
        assert restore(url, A) == 48

    def test_group_ids_are_dropped_on_a_client_without_them(self, url, monkeypatch, caplog):
        import mooncake.store

        with monkeypatch.context() as older:
            older.setattr(mooncake.store, "ReplicateConfig", object)
            storage = open_storage(f"{url}&groups=true")
        watched = Watched(storage)
        assert "no group ids" in caplog.text
        assert store(storage, A)
        assert [groups for *_, groups in watched.puts] == [None]

    def test_a_standalone_client_gets_memory_from_its_allocator(self, url, cluster):
        standalone = f"mooncake://127.0.0.1:{cluster.lender}?standalone=true"
        assert store(standalone, A)
        assert restore(standalone, A) == restore(url, A) == 64

    def test_usage_invalidate_and_clear_touch_only_their_own(self, url, cluster):
        tagged, other = f"{url}&tag=a.*(", replace(SPEC, model="other")
        cluster.raw.put("a.x(_pdxfer1-foreign", b"x")
        for spec in (SPEC, other):
            store(tagged, A, spec)
        with open_cache(blank_pool(), tagged) as cache:
            cache.invalidate().result()
        with open_storage(tagged) as storage:
            assert [row[1:] for row in storage.usage()] == [("other", 8, 64 * 1536)]
            assert storage.clear() == 8
        assert cluster.raw.remove_all(True) == 1

    def test_the_benchmark_runs_beside_the_bare_client_and_leaves_nothing(self, url, cluster):
        bench = Bench(Workload(operations=2, tokens=128, layers=2, runs=1))
        bench.storage("layer_first", url)
        assert [list(speed.ratios) for speed in bench.speeds()] == [["Mooncake's client"]] * 2
        assert cluster.raw.remove_all(True) == 0

    def test_a_killed_master_gives_misses_until_it_is_back(self):
        ports = free_port(), free_port()
        url = f"mooncake://127.0.0.1:{ports[0]}"
        with pytest.raises(pdxfer.StorageError, match="No Mooncake answers"):
            open_storage(url)
        pool, ids = computed_pool(A)

        def stored():
            return cache.save(A, ids).result() == 64 and cache.flush().result()

        with contextlib.ExitStack() as running:
            master = running.enter_context(master_at(*ports))
            with open_cache(pool, f"{url}?segment=64MiB") as cache:
                assert stored()
                master.kill()
                master.wait()
                assert (cache.lookup(B).result(), cache.load(A, ids).result()) == (0, 64)
                assert not stored()
                assert cache.stats()["storage_errors"]
                running.enter_context(master_at(*ports))
                eventually(stored, seconds=60)
                assert restore(f"{url}?segment=0", A) == 64
