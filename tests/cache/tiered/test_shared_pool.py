import contextlib
import ctypes
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from cache_support import (
    SPEC,
    A,
    B,
    C,
    assert_holds,
    blank_pool,
    child,
    computed_pool,
    eventually,
    open_cache,
    prompt,
    save,
    say,
)

import pdxfer
from pdxfer import Shard
from pdxfer._index import PrefixIndex
from pdxfer.cache.lock_file import LockFile
from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.tiered.hashing import page_keys
from pdxfer.cache.tiered.held_pages import HeldPages

pytestmark = pytest.mark.slow

IDS = [0, 1, 2, 3]


def hit_in(name, tokens, **options):
    pool = blank_pool()
    with open_cache(pool, shared=name, **options) as cache:
        hit = cache.load(tokens, IDS).result()
    assert_holds(pool, tokens, IDS, end=hit)
    return hit


def create_then_hang_in_mid_save(name):
    cache = open_cache(blank_pool(), shared=name, ratio=12 / 32)
    say(save(cache, A))
    sys.stdin.readline()
    say(hit_in(name, B))
    Copier.write_back = lambda *_: (say("copying"), time.sleep(120))
    save(cache, A[:32] + C[:32])


def test_each_hits_the_others_pages_and_survives_its_death(tmp_path):
    name = str(tmp_path / "kv")
    with child(create_then_hang_in_mid_save, name) as creator:
        assert creator.hear() == 64
        with open_cache(blank_pool(), shared=name, ratio=1) as cache:
            assert cache.stats()["host_pages"] == 12
            assert hit_in(name, A) == 64
            save(cache, B)
            creator.stdin.write(b"\n")
            assert (creator.hear(), creator.hear()) == (64, "copying")
            assert cache.stats()["held_pages"] == 4
            creator.kill()
            creator.wait()
            stats = cache.stats()
            assert [stats[f"{n}_pages"] for n in ("held", "cached", "free")] == [0, 8, 4]
            assert [hit_in(name, tokens) for tokens in (A, B, A[:32] + C[:32])] == [64, 64, 32]
    assert not list(tmp_path.iterdir())


def fork_then_hang_in_mid_save(name):
    cache = open_cache(blank_pool(), shared=name)
    if not os.fork():
        say("forked")
        sys.stdin.read()  # until the test ends
        os._exit(0)
    Copier.write_back = lambda *_: (say("copying"), time.sleep(120))
    save(cache, A)


def test_a_forked_child_does_not_keep_its_killed_parent_a_member(tmp_path):
    name = str(tmp_path / "kv")
    with child(fork_then_hang_in_mid_save, name) as parent:
        assert {parent.hear(), parent.hear()} == {"forked", "copying"}
        with open_cache(blank_pool(), shared=name) as cache:
            assert cache.stats()["held_pages"] == 4
            parent.kill()
            parent.wait()
            assert cache.stats()["held_pages"] == 0
        assert not list(tmp_path.iterdir())


def exit_without_closing(name):
    save(open_cache(blank_pool(), shared=name), A)


def test_a_plain_exit_leaves_no_shared_memory():
    name = f"test-{os.getpid()}"
    with child(exit_without_closing, name) as process:
        assert process.wait(120) == 0
    assert not list(Path("/dev/shm").glob(f"*{name}*"))


def test_what_killed_processes_left_is_replaced(tmp_path):
    (tmp_path / "pdxfer-kv.tp0.pp0.dcp0").write_bytes(b"\xff" * 100_000)
    with open_cache(blank_pool(), shared=str(tmp_path / "kv")) as cache:
        assert save(cache, A) == hit_in(str(tmp_path / "kv"), A) == 64


@pytest.mark.parametrize("grows", [True, False])
def test_a_newcomer_waits_for_as_long_as_the_pool_grows(grows, tmp_path, monkeypatch):
    name, allocate = str(tmp_path / "kv"), os.posix_fallocate
    began, gave_up = threading.Event(), threading.Event()

    def slowly(fd, offset, nbytes):
        began.set()
        for step in range(1, 100) if grows else ():
            allocate(fd, offset, nbytes * step // 100)
            time.sleep(0.02)
        assert grows or gave_up.wait(60)
        allocate(fd, offset, nbytes)

    monkeypatch.setattr(os, "posix_fallocate", slowly)
    with ThreadPoolExecutor(1) as thread:
        creating = thread.submit(open_cache, blank_pool(), shared=name)
        assert began.wait(60)
        with contextlib.nullcontext() if grows else pytest.raises(pdxfer.Timeout, match="locked"):
            assert hit_in(name, A, timeout=0.7) == 0
        gave_up.set()
        creating.result().close().result()


def test_another_geometry_is_refused_and_another_rank_is_apart(tmp_path):
    name = str(tmp_path / "kv")
    pool, ids = computed_pool(A, shard=Shard(0, 2))
    with open_cache(pool, shared=name) as cache:
        cache.save(A, ids).result()
        other = blank_pool(replace(SPEC, dtype="float16"), shard=Shard(0, 2))
        with pytest.raises(pdxfer.SpecMismatch, match=r"dtype 'bfloat16', .* 'float16'"):
            open_cache(other, shared=name)
        with pytest.raises(pdxfer.SpecMismatch, match="tp_size"):
            open_cache(blank_pool(), shared=name)
        with open_cache(blank_pool(shard=Shard(1, 2)), shared=name) as neighbour:
            assert neighbour.lookup(A).result() == 0
        with open_cache(blank_pool(shard=Shard(0, 2)), shared=name) as twin:
            assert twin.lookup(A).result() == 64


PAGES = 4096
CHAINS = [page_keys(prompt(1500, seed), 1) for seed in range(5)]


def member_of(memory, member, path, timeout=30):
    """The file stays open for as long as the process lives."""
    return PrefixIndex(memory, PAGES, member, member == 0, timeout, LockFile(path).fd)


def hammer(memory, tags, path):
    """Spends most of its time inside the index's lock. A page's tag stands for its bytes."""
    index = member_of(memory, 1, path)
    joined = [b"".join(keys) for keys in CHAINS]
    for chain in itertools.cycle(range(len(CHAINS))):
        known = index.match(joined[chain])
        new = index.reserve(1500 - len(known), True)
        tags[new] = chain * 1500 + len(known) + np.arange(len(new))
        new = index.publish(new, joined[chain][32 * len(known) :][: 32 * len(new)], 1)
        index.release(np.concatenate((known, new)))


@pytest.fixture
def hammered(tmp_path):
    """An index, its tags, and a way to start a process that changes it without pause."""
    memory = np.frombuffer(multiprocessing.RawArray("B", PrefixIndex.bytes_for(PAGES)), np.uint8)
    tags, started = np.frombuffer(multiprocessing.RawArray("q", PAGES), np.int64), []

    def start():
        fork = multiprocessing.get_context("fork")
        started.append(fork.Process(target=hammer, args=(memory, tags, path)))
        evicted = index.counts()[3]
        started[-1].start()
        while index.counts()[3] == evicted:
            time.sleep(0.001)
        return started[-1]

    (path := tmp_path / "lock").touch()
    index = member_of(memory, 0, path)
    yield index, member_of(memory, 3, path, 0.05), tags, start
    for process in started:
        process.kill()
        process.join()


def test_the_index_is_whole_wherever_a_kill_strikes(hammered):
    index, _, tags, start = hammered
    for _ in range(40):
        process = start()
        time.sleep(random.uniform(0, 0.003))
        process.kill()
        process.join()
        for chain, keys in enumerate(CHAINS):
            with HeldPages(index, keys) as held:
                assert np.array_equal(tags[held.pages], chain * 1500 + np.arange(len(held)))
        index.dismiss(1)
        free, cached, held, _ = index.counts()
        assert (free + cached, held) == (PAGES, 0)
    assert sorted(index.reserve(PAGES, True)) == list(range(PAGES))


def test_a_process_stopped_in_the_lock_gives_a_time_out_and_no_leak(hammered):
    index, impatient, _, start = hammered
    process = start()

    def stop_inside():
        for _ in range(500):
            held = impatient.reserve(3, True)
            time.sleep(0.002)
            os.kill(process.pid, signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            try:
                impatient.counts()
            finally:
                impatient.release(held)
                os.kill(process.pid, signal.SIGCONT)

    with pytest.raises(pdxfer.Timeout, match="locked"):
        stop_inside()
    process.kill()
    process.join()
    index.dismiss(1)
    assert impatient.counts()[2] == 0


@contextlib.contextmanager
def in_a_pid_namespace(function):
    """Runs a function as process 1 of a new PID namespace, and gives the pid that it has here."""
    new_user_and_pid_namespaces = 0x10000000 | 0x20000000
    here, there = multiprocessing.Pipe()
    if not (parent := os.fork()):
        try:
            if ctypes.CDLL(None).unshare(new_user_and_pid_namespaces):
                there.send(None)
            elif pid := os.fork():
                there.send(pid)
                there.recv()
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            else:
                function()
        finally:
            os._exit(0)
    try:
        yield here.recv() or pytest.skip("This user may not make PID namespaces.")
    finally:
        here.send("end")
        os.waitpid(parent, 0)


def test_a_killed_waiter_does_not_free_the_lock_of_its_namesake_in_another_container(tmp_path):
    memory = np.frombuffer(multiprocessing.RawArray("B", PrefixIndex.bytes_for(PAGES)), np.uint8)
    (path := tmp_path / "lock").touch()
    impatient = member_of(memory, 0, path, 0.2)

    def hold_the_lock_mostly():
        index = member_of(memory, 1, path)
        while True:
            index.clear()

    def is_locked():
        try:
            impatient.counts()
        except pdxfer.Timeout:
            return True
        return False

    def stop_with_the_lock(pid):
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.01)
        os.kill(pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        return is_locked()

    with in_a_pid_namespace(hold_the_lock_mostly) as holder:
        eventually(lambda: stop_with_the_lock(holder))
        with in_a_pid_namespace(lambda: member_of(memory, 2, path)):
            time.sleep(0.2)
        assert is_locked()
    assert impatient.counts()[0] == PAGES
