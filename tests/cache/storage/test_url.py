"""Storage URLs as people type them."""

from pathlib import Path

import pytest

import pdxfer
from pdxfer.cache.storage import open_storage


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "url",
    [
        "{home}/kv?max_bytes=8MB",
        " kv?max_bytes=8e6 ",
        "~/kv?MAX_BYTES=8 mb&Direct=OFF",
        "./kv?depth=2.0&max-bytes=8000000",
        "FILE://{home}/kv?max_bytes=8MB",
        "file://LOCALHOST{home}/kv/?max_bytes=8MB",
        "file://~/kv?max_bytes=8MB",
        "file:///~/kv?max_bytes=8MB",
        "file:~/kv?max_bytes=8MB",
    ],
)
@pytest.mark.parametrize("kind", [str, lambda text: text if "//" in text else Path(text)])
def test_each_spelling_gives_the_same_folder_and_cap(url, kind, tmp_path):
    with open_storage(kind(url.format(home=tmp_path))) as storage:
        assert (storage._folder.root, storage._cap) == (tmp_path / "kv", 8_000_000)


@pytest.mark.parametrize(("url", "name"), [("why?", "why?"), ("file:a%3Fb=c", "a?b=c")])
def test_a_folder_may_have_a_question_mark(url, name, tmp_path):
    with open_storage(url) as storage:
        assert storage._folder.root == tmp_path / name


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("kv?maxbytes=1GiB", "no option 'maxbytes'"),
        ("kv&max_bytes=1GiB", "start the options with"),
        ("kv?max_bytes=lots", "max_bytes is 'lots'"),
        ("kv?depth=0", "depth is '0'"),
        ("$HOME/kv", "not expanded"),
        ("~nobody-here/kv", "no user's home"),
        ("file://mnt/kv", "three slashes"),
        ("Mooncake:127.0.0.1:1", "must start with mooncake://"),
        (Path("hf3fs:///mnt/kv"), "must start with hf3fs://"),
    ],
    ids=str,
)
def test_a_slip_is_named_and_makes_no_folder(url, message, tmp_path):
    with pytest.raises(pdxfer.InvalidArgument, match=message):
        open_storage(url)
    assert not list(tmp_path.iterdir())
