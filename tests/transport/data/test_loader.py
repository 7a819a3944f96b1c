"""pdxfer beside another UCX: the libucx wheel, which the build needs and so the venv has."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
from programs import run

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("two_ucx.py")
OTHER = Path(importlib.util.find_spec("libucx").origin).parent


def after(*steps, choice):
    """Runs the steps in a new process, and returns what it saw after each."""
    status, output = run(sys.executable, PROGRAM, *steps, PDXFER_UCX=choice)
    assert status == 0, output
    return json.loads(output.splitlines()[-1])


def test_the_bundled_ucx_leaves_room_for_another():
    alone, _, beside = after("transfer", "load_other", "transfer", choice="wheel")
    assert alone == {"loaded": ["libucs-pdxfer"], "usual name taken": False, "libc patched": False}
    assert beside["loaded"] == ["libucs", "libucs-pdxfer"]


def test_a_ucx_that_is_loaded_already_is_the_only_one():
    assert after("load_other", "transfer", choice="wheel")[-1]["loaded"] == ["libucs"]


def test_a_named_ucx_is_the_only_one():
    assert after("transfer", choice=str(OTHER))[-1]["loaded"] == ["libucs"]
