import json
import shutil

import pytest
from cache_support import SPECS, page_files, prompt, restore, store
from folder_support import bytes_on_disk, damage_page
from programs import invoke

import pdxfer
from pdxfer.cache.storage.file import FileStorage
from pdxfer.cli.measure.cache import Workload
from pdxfer.cli.measure.cache_folder import measure_folder

SMALL = ["--operations", "2", "--tokens", "128", "--layers", "2", "--runs", "1"]


def test_stats_verify_and_clear(tmp_path):
    url = f"file://{tmp_path}"
    store(url, prompt(64))
    store(url, prompt(32), SPECS["mla"])
    rows = json.loads(invoke("cache", "stats", url, "--json").stdout)
    assert {row["model"]: row["objects"] for row in rows} == {"org/model": 4, "org/mla": 2}
    assert sum(row["nbytes"] for row in rows) == bytes_on_disk(tmp_path)
    assert "6 objects" in invoke("cache", "stats", tmp_path).stdout
    assert invoke("cache", "verify", url).exit_code == 0

    damage_page(damaged := page_files(tmp_path)[0])
    found = invoke("cache", "verify", url)
    assert (found.exit_code, damaged.name in found.stdout, damaged.exists()) == (1, True, True)
    assert "1 damaged and removed" in invoke("cache", "verify", url, "--remove").stdout

    (notes := damaged.with_name("notes.txt")).touch()
    assert "Removed 5 objects" in invoke("cache", "clear", url).stdout
    assert (page_files(tmp_path), notes.exists()) == ([], True)


@pytest.mark.parametrize("command", ["stats", "verify", "clear"])
def test_a_folder_that_is_no_store_is_left_alone(command, tmp_path):
    with pytest.raises(pdxfer.StorageError, match="no pdxfer store"):
        invoke("cache", command, tmp_path / "typo")
    assert not list(tmp_path.iterdir())


def test_the_benchmark_times_every_step_and_leaves_no_pages(tmp_path):
    report = json.loads(invoke("bench", "cache", "--storage", tmp_path, "--json", *SMALL).stdout)
    beside = {(row["step"], row["layout"]): list(row["ratios"]) for row in report["speeds"]}
    assert len(beside) == 8
    assert beside["prefetch", "layer_first"] == ["dd"]
    assert beside["host to device", "page_first"] == ["memcpy", "torch indexing"]
    assert [
        (row["step"], row["page_bytes"], *row["ratios"]) for row in report["default_pages"]
    ] == [(step, kib << 10, "dd") for kib in (64, 640, 2048) for step in ("save", "load")]
    assert [row["tokens"] for row in report["lookups"]] == [128_000] * 4
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"pdxfer.json", "tally"}


def test_the_benchmarks_cap_evicts_none_of_the_stores_own_pages(tmp_path):
    store(tmp_path, prompt(64))
    workload = Workload(operations=1, tokens=64, layers=1, runs=1)
    assert len(list(measure_folder(workload, f"{tmp_path}?MAX-BYTES=1GB", print))) == 6
    assert restore(tmp_path, prompt(64)) == 64


def test_the_benchmark_notices_wrong_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(FileStorage, "get", lambda self, form, keys, _: [True] * len(keys))
    with pytest.raises(pdxfer.ChecksumMismatch):
        invoke("bench", "cache", "--storage", tmp_path, *SMALL)


def test_the_benchmark_checks_the_free_disk_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(pdxfer.StorageError, match="1,073,741,824 free"):
        invoke("bench", "cache", "--storage", tmp_path)
