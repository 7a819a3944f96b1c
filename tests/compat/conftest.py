import json
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from children import Remote

from compat.program import Program

_SIZES = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "dtype": "bfloat16"}
_ROPE = {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
_CONFIGS = {
    "llama": _ROPE | {"num_key_value_heads": 2},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 20},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 20},
    "deepseek_v3": _ROPE | {"kv_lora_rank": 24, "qk_rope_head_dim": 8},
}


class ReleasedRemote(Remote):
    """Runs in a new interpreter, since a fork would already have imported the current code."""

    _processes = multiprocessing.get_context("spawn")


@pytest.fixture(scope="session")
def release():
    """The folder of the last release, with its native modules built in place."""
    if "PDXFER_RELEASE" not in os.environ:
        pytest.fail("PDXFER_RELEASE is not set. Run these checks with `make compat-check`.")
    return Path(os.environ["PDXFER_RELEASE"])


@pytest.fixture(scope="session")
def programs(release):
    """One program in two processes: the first runs the last release, the second this code."""
    with mock.patch.object(sys, "path", [str(release), *sys.path]):
        released = ReleasedRemote(Program, release=release)
    current = Remote(Program, release=release)
    try:
        assert released.package().is_relative_to(release)
        assert not current.package().is_relative_to(release)
        yield released, current
    finally:
        released.kill()
        current.kill()


@pytest.fixture(params=["released to current", "current to released"])
def pair(request, programs):
    """The program that sends or saves, and the one that receives or loads."""
    yield programs if request.param == "released to current" else programs[::-1]
    for program in programs:
        program.close()


@pytest.fixture
def model_folder(tmp_path):
    """Writes the config.json of a small model of a family, and returns its folder."""

    def write(family):
        folder = tmp_path / family
        folder.mkdir(exist_ok=True)
        config = {"model_type": family} | _SIZES | _CONFIGS[family]
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write
