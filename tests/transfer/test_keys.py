"""Making keys, and reading them as people save them."""

import os
import re

import pytest
from programs import invoke

import pdxfer
from pdxfer.transport.control.auth import SharedKey, generate_key

KEY = generate_key()


def test_keygen_prints_a_new_key_each_time():
    first, second = (invoke("keygen").stdout for _ in range(2))
    assert re.fullmatch(r"[0-9a-f]{64}\n", first)
    assert first != second


def test_keygen_writes_a_private_file_and_never_replaces_one(tmp_path):
    file, umask = tmp_path / "key", os.umask(0)
    try:
        printed = invoke("keygen", file).stdout
    finally:
        os.umask(umask)
    key = file.read_text().strip()
    assert file.stat().st_mode & 0o777 == 0o600
    assert key not in printed
    assert SharedKey.find(None, file).server_public == SharedKey(key).server_public
    with pytest.raises(pdxfer.InvalidArgument, match="exists"):
        invoke("keygen", file)
    assert file.read_text().strip() == key


@pytest.mark.parametrize(
    ("path", "why"),
    [("absent/key", "No such file"), ("~no-such-user/key", "No such file"), (".", "is a folder")],
)
def test_keygen_names_a_path_that_cannot_be(path, why):
    with pytest.raises(pdxfer.InvalidArgument, match=f"{path}.*{why}"):
        invoke("keygen", path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["{}", "{}\r\n", "\n {} \n\n"])
def test_a_key_file_gives_one_key_however_it_was_saved(tmp_path, text, encoding):
    (file := tmp_path / "key").write_bytes(text.format(KEY).encode(encoding))
    assert SharedKey.find(None, file).server_public == SharedKey(KEY).server_public


@pytest.mark.parametrize("text", ["", "short", f"# ours\n{KEY}", KEY * 100], ids=range(4))
def test_a_file_that_is_no_key_is_named_and_not_shown(tmp_path, text):
    (file := tmp_path / "key").write_text(text)
    with pytest.raises(pdxfer.InvalidArgument, match=str(file)) as raised:
        SharedKey.find(None, file)
    assert KEY not in str(raised.value)


def test_two_keys_in_the_environment_are_named(monkeypatch):
    monkeypatch.setenv("PDXFER_KEY", KEY)
    monkeypatch.setenv("PDXFER_KEY_FILE", "pdxfer.key")
    with pytest.raises(pdxfer.InvalidArgument, match="PDXFER_KEY and PDXFER_KEY_FILE"):
        SharedKey.find(None, None)
