"""What the plugin does to a server that does not choose it, or that is of another version."""

import sys

import pytest
import sglang
from sglang.srt.arg_groups.choices import DISAGG_TRANSFER_BACKEND_CHOICES
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import BaseKVSender
from sglang.srt.disaggregation.fake import FakeKVSender
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry

import pdxfer
import pdxfer_sglang


@pytest.fixture
def fresh_hooks(monkeypatch):
    """The plugin's hooks, as a new process would have them, by the last part of their targets."""
    hooks = {}
    monkeypatch.setattr(
        HookRegistry,
        "register",
        lambda target, hook, _: hooks.update({target.split(".")[-1]: hook}),
    )
    return hooks


def test_the_entry_point_adds_the_choice_and_keeps_the_others():
    before = list(utils.TransferBackend)
    load_plugins()
    assert "pdxfer" in DISAGG_TRANSFER_BACKEND_CHOICES
    assert utils.TransferBackend("pdxfer") is utils.TransferBackend("pdxfer")
    assert list(utils.TransferBackend) == before
    assert utils.get_kv_class(utils.TransferBackend.FAKE, utils.KVClassType.SENDER) is FakeKVSender
    with pytest.raises(ValueError, match="'other' is not a valid"):
        utils.TransferBackend("other")


def test_nothing_of_the_package_is_imported_until_it_is_chosen(fresh_hooks, monkeypatch):
    for name in [name for name in sys.modules if name.split(".")[0] == "pdxfer"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "pdxfer_sglang")
    __import__("pdxfer_sglang").register()
    assert (
        fresh_hooks["get_kv_class"](lambda *_: "theirs", utils.TransferBackend.NIXL, 0) == "theirs"
    )
    with pytest.raises(ImportError, match="pdxfer"):
        fresh_hooks["_missing_"](None, "pdxfer")


def test_other_internals_stop_only_a_server_that_chooses_it(fresh_hooks, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    monkeypatch.setattr(BaseKVSender, "send", lambda self, pages: None)
    monkeypatch.delattr(utils, "pp_sync_polls")
    pdxfer_sglang.register()
    with pytest.raises(pdxfer.Unsupported, match=r"1\.1\.0.*send takes.*pp_sync_polls is missing"):
        fresh_hooks["_missing_"](None, "pdxfer")


def test_without_the_hook_points_it_changes_nothing(fresh_hooks, monkeypatch, caplog):
    monkeypatch.delattr(utils, "get_kv_class")
    pdxfer_sglang.register()
    assert (fresh_hooks, "is left out" in caplog.text) == ({}, True)
