"""The cap, version 1 pages, kills, and processes that share a folder."""

import ctypes
import fcntl
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from cache_support import child, eventually, page_files, say
from folder_support import (
    FORM,
    PAGE_BYTES,
    Pages,
    bytes_on_disk,
    damage_page,
    flip,
    keys_of,
    write_version_1,
)

# A segment of one page and its table, or a version 1 file. A small cap allows no larger segments.
ONE = PAGE_BYTES + 4096
# A cap under which a segment has four pages.
LARGE = 64 * 4 * PAGE_BYTES


def capped(root, nbytes, depth=4):
    return Pages(f"{root}?max_bytes={nbytes}&depth={depth}")


@pytest.mark.parametrize("cap", [20 * ONE, LARGE])
def test_a_prefix_that_is_in_use_outlasts_all_that_is_written_after_it(cap, tmp_path):
    hot = keys_of("hot", 6)
    with capped(tmp_path, cap) as pages:
        pages.put(hot)
        for turn in range(2 * cap // (8 * PAGE_BYTES)):
            assert all(pages.put(keys_of(turn, 8)))
            pages.touch(hot)
        assert all(pages.get(hot))
        assert not any(pages.get(keys_of(0, 8)))
    assert 0.9 * cap < bytes_on_disk(tmp_path) <= cap


def test_pages_that_were_written_without_the_cap_or_with_a_larger_one_count(tmp_path):
    for url in (tmp_path, f"{tmp_path}?max_bytes=1GiB"):
        with Pages(url) as pages:
            pages.put(keys_of(url, 8))
    with capped(tmp_path, 5 * ONE) as pages:
        assert all(pages.put(keys_of("new", 4)))
    assert bytes_on_disk(tmp_path) <= 5 * ONE


def test_a_page_above_the_cap_is_lost_and_evicts_nothing(tmp_path, caplog):
    with Pages(tmp_path) as pages:
        pages.put(keys_of("old", 1))
    with capped(tmp_path, PAGE_BYTES) as pages:
        assert pages.put(keys_of("new", 1)) == [False]
        assert pages.count(keys_of("old", 1)) == 1
    assert f"takes {ONE} bytes, and max_bytes is {PAGE_BYTES}" in caplog.text


@pytest.mark.parametrize(
    "mishap",
    [
        lambda root: (root / "tally").unlink(),
        lambda root: flip(root / "tally", 13),
        lambda root: shutil.rmtree(root / "data"),
        lambda root: shutil.rmtree(root / "pages"),
        lambda root: [shutil.rmtree(root / top) for top in ("data", "pages", "queue")],
        shutil.rmtree,
    ],
    ids=["no tally", "a damaged tally", "no data", "no names", "only a tally", "no folder"],
)
def test_the_cap_holds_and_is_used_after(mishap, tmp_path):
    with capped(tmp_path, 10 * ONE) as pages:
        pages.put(keys_of("old", 10))
        mishap(tmp_path)
        assert all(pages.put(keys_of("new", 10)))
        assert all(pages.get(keys_of("new", 10)))
        assert not pages.faults()
    assert bytes_on_disk(tmp_path) == 10 * ONE


def test_a_process_that_was_stopped_with_the_lock_costs_no_page(tmp_path):
    with capped(tmp_path, 4 * ONE) as pages, (tmp_path / "tally").open("a") as tally:
        pages.put(keys_of("old", 4))
        fcntl.flock(tally, fcntl.LOCK_EX)
        assert all(pages.put(keys_of("new", 1)))
    assert bytes_on_disk(tmp_path) == 4 * ONE


def test_evicting_a_segment_spares_a_page_that_was_written_anew(tmp_path):
    keys = keys_of("mended", 4)
    with capped(tmp_path, LARGE) as pages:
        pages.put(keys)
        damage_page(next(tmp_path.rglob(f"{keys[1].hex()}.page")))
        assert pages.get(keys) == [True, False, True, True]
        pages.put(keys)
        for turn in range(8):
            pages.touch(keys[1:2])
            pages.put(keys_of(turn, 40))
        assert pages.get(keys) == [False, True, False, False]


def test_evictions_leave_a_copy_made_of_hard_links_whole(tmp_path):
    with capped(tmp_path / "store", 4 * ONE) as pages:
        pages.put(keys_of("old", 4))
        shutil.copytree(tmp_path / "store", tmp_path / "copy", copy_function=os.link)
        assert all(pages.put(keys_of("new", 4)))
    with Pages(tmp_path / "copy") as pages:
        assert all(pages.get(keys_of("old", 4)))


def test_segments_of_all_sizes_take_each_others_room(tmp_path, caplog):
    with capped(tmp_path, LARGE) as pages:
        for turn in range(250):
            keys = keys_of(turn, 1 + turn * turn % 7 % 4)
            assert all(pages.put(keys) + pages.get(keys))
        assert pages.storage.usage()[0].nbytes == bytes_on_disk(tmp_path) <= LARGE
    assert not caplog.text


def test_a_copy_without_hard_links_is_a_store_too(tmp_path):
    with capped(tmp_path / "original", LARGE) as pages:
        pages.put(keys_of("old", 8))
    root = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    with capped(root, LARGE) as pages:
        assert all(pages.get(keys_of("old", 8)))
        for turn in range(3):
            pages.put(keys_of(turn, 100))
    assert not {key.hex() for key in keys_of("old", 8)} & {name.stem for name in page_files(root)}


def test_version_1_pages_are_read_in_place_and_evicted_in_their_turn(tmp_path):
    used, unused, new = keys_of("used", 4), keys_of("unused", 4), keys_of("new", 6)
    write_version_1(tmp_path, used + unused)
    with capped(tmp_path, 10 * ONE) as pages:
        assert all(pages.get(used + unused))
        assert all(pages.put(used + new[:2]))
        eventually(lambda: (tmp_path / "enqueued").stat().st_size)
        assert len(page_files(tmp_path)) == 10, "pages that are there are not written again"
        pages.touch(used)
        assert all(pages.put(new))
        assert all(pages.get(used + new))
        assert not any(pages.get(unused))
        assert pages.storage.usage()[0][2:] == (10, 10 * ONE)
        assert pages.storage.clear() == 10
    assert bytes_on_disk(tmp_path) == 0


def test_pages_that_version_1_adds_later_come_under_the_cap_too(tmp_path):
    for turn in range(3):
        write_version_1(tmp_path, keys_of(f"old {turn}", 4))
        with capped(tmp_path, 6 * ONE) as pages:
            pages.storage.register(None)
            eventually(lambda: not pages.storage._maintainer.unfinished())
            pages.put(keys_of(turn, 1))
        assert bytes_on_disk(tmp_path) <= 6 * ONE


@pytest.mark.parametrize(
    ("damage", "logged"),
    [
        (lambda path, other: flip(path, -1), "checksum is wrong"),
        (lambda path, other: flip(path, 0), "no header"),
        (lambda path, other: flip(path, 8), "format version 3"),
        (lambda path, other: flip(path, 4000), "not this page's"),
        (lambda path, other: os.truncate(path, 8192), "8192 bytes"),
        (lambda path, other: shutil.copy(other, path), "not this page's"),
        (lambda path, other: (path.unlink(), os.mkfifo(path)), "0 bytes"),
    ],
)
def test_a_damaged_version_1_page_is_a_miss_and_is_written_anew(damage, logged, tmp_path, caplog):
    write_version_1(tmp_path, keys := sorted(keys_of("old", 2)))
    damage(*page_files(tmp_path))
    with Pages(tmp_path) as pages:
        assert len(pages.faults()) == 1
        assert pages.get(keys) == [False, True]
        assert logged in caplog.text
        pages.put(keys)
        assert all(pages.get(keys))


def fault(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name)


def forked(work, *arguments):
    if pid := os.fork():
        return pid
    try:
        work(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def outcome(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def age_unfinished_segments(root):
    for entry in root.glob("writing/*"):
        entry.rename(entry.with_name("0" * 16 + entry.name[16:]))


def kill_at_every_change(root):
    """The victim upgrades a version 1 folder, writes, and evicts pages of both versions."""
    old, first, second = keys_of("old", 2), keys_of("first", 3), keys_of("second", 3)

    def victim(folder, changes):
        fault("changes_until_kill").value = changes
        with capped(folder, 3 * ONE, depth=1) as pages:
            pages.put(first[:1])
        with Pages(folder) as pages:
            pages.put(first)
        with capped(folder, 3 * ONE, depth=1) as pages:
            pages.storage.register(None)
            pages.touch(old[:1])
            pages.put(second[:2])
            pages.put(second)

    for changes in itertools.count(1):
        write_version_1(folder := Path(root, str(changes)), old)
        if (code := outcome(forked(victim, folder, changes))) == 0:
            return changes
        assert code == -signal.SIGKILL
        with Pages(folder) as pages:
            everything = old + first + second
            assert not pages.faults()
            assert pages.storage.exists(FORM, everything) == pages.get(everything)
            assert all(pages.get(old)) or (folder / "enqueued").stat().st_size
        age_unfinished_segments(folder)
        (folder / "tally").unlink(missing_ok=True)  # in place of the wait for a recount
        with capped(folder, 3 * ONE) as pages:
            pages.storage.register(None)
            eventually(lambda: not pages.storage._maintainer.unfinished())
            assert all(pages.put(keys_of("last", 3)) + pages.get(keys_of("last", 3)))
        assert bytes_on_disk(folder) == 3 * ONE, f"the kill at change {changes} left something"
        shutil.rmtree(folder)


def share_a_folder(root, locks):
    fault("no_locks").value = not locks

    def churn(seed):
        choose, hits = random.Random(seed).randrange, 0
        with capped(root, LARGE) as pages:
            for _ in range(40):
                keys = keys_of(choose(40), 12)
                assert all(pages.put(keys))
                pages.touch(keys)
                hits += sum(pages.get(keys_of(choose(40), 12)))
        assert hits

    assert [outcome(pid) for pid in [forked(churn, seed) for seed in range(4)]] == [0] * 4
    if not locks:
        Path(root, "tally").unlink()  # in place of the wait for a recount
    with capped(root, LARGE) as pages:
        assert all(pages.put(keys_of("last", 12)))
        assert not pages.faults()
        assert 0.5 * LARGE < bytes_on_disk(root) <= LARGE
        pages.storage.clear()
    assert bytes_on_disk(root) == 0


def evict_ends_first(root, lack):
    fault(lack).value = True
    with capped(root, 8 * ONE, depth=1) as pages:
        keys = keys_of("long", 8)
        assert all(pages.put(keys[:4]) + pages.put(keys[4:]))
        pages.touch(keys)
        with capped(root, 5 * ONE, depth=1) as smaller:
            assert all(smaller.put(keys_of("new", 1)))
        assert pages.get(keys) == [True] * 4 + [False] * 4
    fault(lack).value = False


def run_requests():
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        say(globals()[name](*arguments))


@pytest.fixture(scope="module")
def with_faults(tmp_path_factory):
    """Calls a function of this file in a process that has file_system_faults.cpp preloaded."""
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).with_name("file_system_faults.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    with child(run_requests, prefix=["env", f"LD_PRELOAD={library}"]) as process:

        def call(function, root, *arguments):
            process.stdin.write(
                f"{json.dumps([function.__name__, str(root), *arguments])}\n".encode()
            )
            return process.hear()

        yield call


def test_a_kill_at_any_point_leaves_whole_pages_and_loses_no_room(with_faults, tmp_path):
    assert with_faults(kill_at_every_change, tmp_path) > 40


@pytest.mark.parametrize("locks", [True, False], ids=["one host", "hosts without common locks"])
def test_processes_share_a_capped_folder(locks, with_faults, tmp_path):
    with_faults(share_a_folder, tmp_path, locks)


@pytest.mark.parametrize("lack", ["whole_seconds", "no_hard_links"])
def test_the_ends_of_prompts_go_first_on_a_file_system_with(lack, with_faults, tmp_path):
    with_faults(evict_ends_first, tmp_path, lack)
