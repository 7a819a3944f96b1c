"""mooncake:// against a real master and real clients.

Mooncake listens on every interface, so the tests run in a network namespace that has only
loopback: from outside one, the first test starts the others there.
"""

import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xxhash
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
from hybrid_cache import check_round_trip
from ports import free_port

import pdxfer
from pdxfer import Shard
from pdxfer.cache.storage import Buffers, BuffersInUse, PageFormat, Part, open_storage
from pdxfer.cache.storage.mooncake import MooncakeStorage
from pdxfer.cache.tiered.hashing import page_keys
from pdxfer.cli.measure.cache import Bench, Workload

HASHES = [key.hex() for key in page_keys(A, 16)]
ISOLATED = "PDXFER_TEST_NAMESPACE" in os.environ
pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("mooncake"), reason="the extra 'mooncake' is not installed"
)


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
    flags = f"--rpc_port={port}", f"--metrics_port={http}", "--default_kv_lease_ttl=2000"
    with program("mooncake_master", *flags) as process:
        eventually(lambda: answers(port) and answers(http))
        yield process


if not ISOLATED:

    @pytest.mark.slow
    @pytest.mark.required_in_ci
    @pytest.mark.timeout(600)
    def test_in_a_network_namespace():
        loopback = 'ip link set lo up && exec "$@"'
        # With process ids of their own, the servers end with the tests even if those are killed.
        namespaces = "--map-root-user", "--net", "--pid", "--fork", "--kill-child"
        isolate = ["unshare", *namespaces, "sh", "-c", loopback, "sh"]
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
    with master_at(port, http) as master, program("mooncake_client", *flags) as process:
        eventually(lambda: answers(lender))
        raw = MooncakeDistributedStore()
        assert not raw.setup(
            "127.0.0.1", "P2PHANDSHAKE", 0, 1 << 24, "tcp", "", f"127.0.0.1:{port}"
        )
        url = f"mooncake://127.0.0.1:{port}?segment=0&metrics_port={http}"
        yield SimpleNamespace(
            url=url, raw=raw, lender=lender, master=master, lender_process=process
        )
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
        with storage._clients.borrowed() as client:
            self.client, self.puts, client.store = client.store, [], self

    def __getattr__(self, name):
        return getattr(self.client, name)

    def batch_put_from_multi_buffers(self, names, addresses, sizes, config):
        self.puts.append((names, addresses, config.group_ids))
        return self.client.batch_put_from_multi_buffers(names, addresses, sizes, config)


@contextlib.contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def batch_in(storage, pages, pieces, nbytes):
    """Registers random memory, and gives it with the arguments of a put or get of all of it."""
    memory = (storage.allocator or (lambda n: torch.empty(n).byte()))(pages * pieces * nbytes)
    storage.register(memory.random_(generator=torch.Generator().manual_seed(0)))
    addresses = memory.data_ptr() + np.arange(pieces * pages).reshape(pieces, pages).T * nbytes
    form = PageFormat("m", "uint8", "ab" * 8, range(1), (Part("k", pieces * nbytes),))
    return memory, (form, page_keys(list(range(pages)), 1), [Buffers(addresses, nbytes)])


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

    @pytest.mark.parametrize("nbytes", [64, 1 << 20, None])
    def test_an_object_of_the_wrong_length_or_bytes_is_written_anew(self, url, cluster, nbytes):
        storage = open_storage(url)
        watched = Watched(storage)
        store(storage, A)
        name = watched.puts[0][0][5]
        size = cluster.raw.get_size(name)
        cluster.raw.remove(name, True)
        cluster.raw.put(name, bytes(nbytes or size))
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

    def test_an_object_ends_with_the_checksum_of_its_name_and_bytes(self, url, cluster):
        watched = Watched(storage := open_storage(url))
        store(storage, A, SPECS["scales"], layout="layer_first")
        for name in watched.puts[0][0]:
            stored = cluster.raw.get(name)
            covered = stored[:-16] + name.encode()
            assert stored[-16:] == xxhash.xxh3_128_digest(covered + bytes(-len(covered) % 1024))

    def test_objects_without_checksums_are_read_and_removed_only_after_their_leases(
        self, url, cluster
    ):
        watched = Watched(storage := open_storage(url))
        store(storage, A)
        names = watched.puts[0][0]
        old = {name.replace("pdxfer2", "pdxfer1"): cluster.raw.get(name)[:-16] for name in names}
        cluster.raw.remove_all(True)
        for name, stored in old.items():
            cluster.raw.put(name, stored)
        assert restore(url, A) == 64
        with open_storage(url) as storage:
            assert storage.usage()[0].objects == 8
            began = time.monotonic()
            assert cluster.raw.batch_is_exist(list(old)) == [1] * 8  # which takes leases
            assert storage.clear() == 8
            assert time.monotonic() - began >= 2
        assert cluster.raw.remove_all(True) == 0

    def test_a_batch_of_many_pieces_moves_whole(self, url):
        with open_storage(url) as storage:
            memory, batch = batch_in(storage, pages=128, pieces=64, nbytes=1024)
            wanted = memory.clone()
            assert all(storage.put(*batch))
            memory.zero_()
            assert all(storage.get(*batch))
        assert memory.equal(wanted)

    def test_objects_that_crowd_the_staging_buffer_are_read_a_few_at_a_time(self, url):
        """A stand-in for objects on disk: the real client, but for its answer to large calls."""
        with open_storage(f"{url}&staging=1MiB") as storage:
            _, batch = batch_in(storage, pages=32, pieces=1, nbytes=1 << 16)
            storage.put(*batch)
            watched = Watched(storage)
            watched.batch_get_into_multi_buffers = lambda names, addresses, sizes: (
                [-200] * len(names)
                if sum(map(sum, sizes)) > 1 << 20
                else watched.client.batch_get_into_multi_buffers(names, addresses, sizes)
            )
            assert all(storage.get(*batch))

    def test_a_paused_master_is_an_error_and_no_miss(self, url, cluster, monkeypatch):
        monkeypatch.setenv("MC_RPC_TIMEOUT_MS", "300")
        with open_storage(url) as storage:
            _, (form, keys, _) = batch_in(storage, pages=1, pieces=1, nbytes=64)
            with paused(cluster.master), pytest.raises(pdxfer.StorageError, match="error -90"):
                storage.count(form, keys)

    def test_opening_has_a_deadline(self, url, cluster):
        with paused(cluster.master), pytest.raises(pdxfer.StorageError, match=r"for 0\.3 s"):
            batch_in(open_storage(f"{url}&timeout=0.3"), pages=1, pieces=1, nbytes=64)

    def test_a_failed_transfer_ends_its_client_and_keeps_the_lent_memory(self, monkeypatch):
        """The time-out takes a fixed minute, so its code is planted in the real client's answer."""
        with master_at(port := free_port(), free_port()):
            with open_storage(f"mooncake://127.0.0.1:{port}?segment=32MiB") as storage:
                memory, batch = batch_in(storage, pages=4, pieces=1, nbytes=4096)
                wanted = memory.clone()
                assert all(storage.put(*batch))
                watched = Watched(storage)
                watched.batch_get_into_multi_buffers = lambda names, *_: [-800] * len(names)
                assert storage.get(*batch) == [False] * 4
                assert watched.client.health_check() == 1  # closed

                monkeypatch.setattr("pdxfer.cache.storage.mooncake._CLOSING_SECONDS", 0)
                watched = Watched(storage)
                watched.batch_get_into_multi_buffers = lambda names, *_: [-800] * len(names)
                with storage._clients.borrowed():  # as another call that is still running
                    with pytest.raises(BuffersInUse) as failure:
                        storage.get(*batch)
                    memory.zero_()
                    assert all(storage.get(*batch))
                    assert not failure.value.released.done()
                failure.value.released.result(60)
                assert watched.client.health_check() == 1  # closed
        assert memory.equal(wanted)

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

    @pytest.mark.parametrize("keys", ["pdxfer", "sglang"])
    def test_windows_and_states_come_back(self, url, keys):
        check_round_trip(f"{url}&keys={keys}")
