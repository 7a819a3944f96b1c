"""hf3fs:// against usrbio_stand_in.cpp. No test here has run on 3FS itself."""

import ctypes
import errno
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
from folder_support import Pages, keys_of
from hybrid_cache import check_round_trip

import pdxfer
from pdxfer.cache.storage import BuffersInUse, open_storage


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
    for name in ("largest_iov", "bytes_in_largest", "error", "short", "silent"):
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
    # The host pool must be the largest Iov, which the stand-in watches.
    store(f"{url}?depth=1", A, ratio=8)
    restore(f"{url}?depth=1", A, ratio=8)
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
    counter("short").value = True
    assert restore(url, A) == 0
    assert "truncated" in caplog.text


@pytest.mark.parametrize("call", ["put", "get"])
def test_io_that_does_not_end_keeps_its_buffers_until_it_does(call, url, counter):
    keys, others = keys_of("stored", 2), keys_of("others", 2)
    with Pages(f"{url}?timeout=0.2&depth=1") as pages:
        pages.put(keys)
        counter("silent").value = True
        with pytest.raises(BuffersInUse, match=r"0\.2 s") as failure:
            getattr(pages, call)(others if call == "put" else keys)
        with pytest.raises(pdxfer.StorageError, match="earlier I/O has still not ended"):
            getattr(pages, call)(others if call == "put" else keys)
        assert not failure.value.released.done()
        counter("silent").value = False
        failure.value.released.result(30)
        assert all(pages.put(others) + pages.get(keys + others))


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
