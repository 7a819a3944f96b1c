import pytest
from cache_support import SPEC

import pdxfer
from pdxfer import HostBudget, HostPool, KVPool, Shard
from pdxfer.cache.host import budget
from pdxfer.cache.memory.limits import memory_limits

GIB, MIB = 1 << 30, 1 << 20


def machine(root, cgroup, mount, files):
    """A stand-in for /proc and /sys/fs/cgroup, with 64 GiB of which 40 are available."""
    files = files | {
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {40 << 20} kB\n",
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n" + mount.format(root / "cg"),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root / "proc"


def test_cgroup_v2_takes_the_tightest_ancestor(tmp_path):
    files = {
        "cg/pod/memory.max": 16 * GIB,
        "cg/pod/memory.current": 14 * GIB,
        "cg/pod/memory.stat": f"anon 5\ninactive_file {3 * GIB}\n",
        "cg/pod/app/memory.max": "max",
        "cg/pod/app/memory.high": 12 * GIB,
        "cg/pod/app/memory.current": GIB,
    }
    proc = machine(tmp_path, "0::/pod/app\n", "2 1 0:2 / {} rw - cgroup2 cgroup2 rw\n", files)
    assert memory_limits(proc) == (12 * GIB, 5 * GIB)


def test_cgroup_v1_in_a_container(tmp_path):
    files = {"cg/memory.limit_in_bytes": 8 * GIB, "cg/memory.usage_in_bytes": 2 * GIB}
    mount = "2 1 0:2 /docker/ab {} rw shared:1 - cgroup cgroup rw,memory\n"
    proc = machine(tmp_path, "5:cpu:/\n4:memory:/docker/ab\n", mount, files)
    assert memory_limits(proc) == (8 * GIB, 6 * GIB)


def test_no_cgroup_leaves_the_machines_figures(tmp_path):
    assert memory_limits(machine(tmp_path, "", "", {})) == (64 * GIB, 40 * GIB)


@pytest.fixture
def limits(monkeypatch, tmp_path):
    """Sets what the machine seems to have, apart from any other pool on it."""
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(budget, "_announcement_prefix", lambda: f"pdxfer-test-{hash(tmp_path)}-")
    return lambda *figures: monkeypatch.setattr(budget, "memory_limits", lambda: figures)


def test_the_reserve_shrinks_on_small_machines(limits):
    limits(512 * GIB, 100 * GIB)
    assert HostBudget().bytes_left == 90 * GIB
    assert HostBudget(reserve="20GiB", ranks=8).bytes_left == 10 * GIB
    limits(16 * GIB, 8 * GIB)
    assert HostBudget().bytes_left == 6 * GIB


def test_a_late_rank_gets_the_same_share(limits):
    limits(GIB, 9 * MIB)
    with HostPool(KVPool(SPEC, 4), "4MiB", budget=HostBudget(reserve=MIB, ranks=2)):
        limits(GIB, 5 * MIB)
        assert HostBudget(reserve=MIB, ranks=2).bytes_left == 4 * MIB
        limits(GIB, 2 * MIB)  # but never more than there is
        assert HostBudget(reserve=MIB, ranks=2).bytes_left == MIB
    limits(GIB, 5 * MIB)
    assert HostBudget(reserve=MIB, ranks=2).bytes_left == 2 * MIB


def test_pools_book_against_one_snapshot_and_fail_before_allocating(limits):
    limits(GIB, 4 * MIB)
    scope, pool = HostBudget(reserve=0), KVPool(SPEC, 4)
    limits(GIB, 0)
    first = HostPool(pool, "3MiB", budget=scope)
    with pytest.raises(pdxfer.OutOfMemory, match=r"needs 3,145,728 .* may take 1,048,576"):
        HostPool(pool, "3MiB", budget=scope, allocator=pytest.fail)
    first.close()
    assert scope.bytes_left == 4 * MIB


def test_the_usual_budget_is_split_among_the_shards_ranks(limits):
    limits(8 * MIB, 5 * MIB)
    assert HostPool(KVPool(SPEC, 4), "3MiB").pages
    with pytest.raises(pdxfer.OutOfMemory, match="host has 2 ranks"):
        HostPool(KVPool(SPEC, 4, Shard(0, 2)), "3MiB")


def test_more_than_this_machine_has_is_refused():
    with pytest.raises(pdxfer.OutOfMemory):
        HostPool(KVPool(SPEC, 4), "900TiB")
