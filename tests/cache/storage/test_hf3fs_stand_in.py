"""hf3fs:// against usrbio_stand_in.cpp. No test here has run on 3FS itself."""

import ctypes
import errno
import os
import subprocess
from pathlib import Path

import pytest
from cache_support import (
    LAYOUTS,
    SPECS,
    A,
    blank_pool,
    open_cache,
    page_files,
    restore,
    store,
)
from hybrid_cache import check_round_trip

import pdxfer
from pdxfer.cache.storage import open_storage


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("usrbio") / "stand_in.so"
    source = Path(__file__).with_name("usrbio_stand_in.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["g++", *flags, source, "-o", path], check=True)
    return str(path)


@pytest.fixture
def counter(library):
    return lambda name: ctypes.c_int64.in_dll(ctypes.CDLL(library), f"stand_in_{name}")


@pytest.fixture
def url(library, counter, tmp_path, monkeypatch):
    monkeypatch.setenv("PDXFER_HF3FS_LIBRARY", library)
    monkeypatch.setenv("STAND_IN_MOUNT", str(tmp_path))
    for name in ("largest_iov", "bytes_in_largest", "error"):
        counter(name).value = 0
    yield f"hf3fs://{tmp_path}/new/kv"
    assert counter("open").value == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["gqa", "scales", "mla"])
def test_pages_come_back_and_have_the_format_of_files(kind, layout, url):
    assert store(url, A, SPECS[kind], layout=layout)
    for reader in (url, url.replace("hf3fs:", "file:")):
        assert restore(reader, A, SPECS[kind], layout=layout) == 64


def test_page_first_pages_move_through_the_host_pools_own_memory(url, counter):
    store(url, A)
    restore(url, A)
    assert counter("bytes_in_largest").value == 2 * 64 * (3 * 2 * 4 * 32 * 2)


def test_errors_and_short_reads_are_misses(url, counter, tmp_path, caplog):
    counter("error").value = errno.EIO
    assert not store(url, A)
    assert not page_files(tmp_path)
    counter("error").value = 0
    assert store(url, A)
    counter("error").value = errno.EIO
    assert restore(url, A) == 0
    assert "3FS gave error 5" in caplog.text
    counter("error").value = 0
    for path in page_files(tmp_path):
        os.truncate(path, 8192)
    storage = open_storage(url)
    storage.count = lambda form, keys: len(keys)
    assert restore(storage, A) == 0
    assert "truncated" in caplog.text


def test_refusals(url, tmp_path, monkeypatch):
    with pytest.raises(pdxfer.Unsupported, match="shared host pool"):
        open_cache(blank_pool(), url, shared=str(tmp_path / "kv"))
    with pytest.raises(pdxfer.StorageError, match="not on a 3FS mount"):
        open_storage(f"hf3fs://{tmp_path.parent}/elsewhere")
    monkeypatch.setenv("PDXFER_HF3FS_LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(pdxfer.Unsupported, match="client library"):
        open_storage(url)


def test_windows_and_states_come_back(url):
    check_round_trip(url)
