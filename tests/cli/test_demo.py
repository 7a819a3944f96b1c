import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from programs import PDXFER, finish, invoke, read_until, run, started
from small_models import one_thread

import pdxfer
from pdxfer.cli.demo import conductor

pytestmark = pytest.mark.slow

TINY = (PDXFER, "demo", "--model", "tiny")
ENDLESS = (*TINY, "--max-new-tokens", 60000)


def children_once_connected(demo):
    pids = re.findall(r"pid (\d+)", read_until(demo, "sends to decode"))
    children = [psutil.Process(int(pid)) for pid in pids]
    assert len(children) == 2
    assert set(children) == set(psutil.Process(demo.pid).children(recursive=True))
    return children


def named_shared_memory(processes):
    """The files and System V segments that they map. A memfd goes with its last process."""
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    return {*re.findall(r"/dev/shm/\S+$", maps, re.M), *re.findall(r"(\d+) +/SYSV", maps)}


def check_nothing_is_left(children, memory):
    assert not [child for child in children if child.is_running()]
    segments = [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    assert not memory & {*segments, *map(str, Path("/dev/shm").iterdir())}


def test_the_default_model_answers_as_in_one_process_and_leaves_nothing():
    with started(
        PDXFER, "demo", "--prompt", "What is the capital of France?", "--max-new-tokens", 12
    ) as demo:
        children = children_once_connected(demo)
        memory = named_shared_memory(children)
        status, output = finish(demo)
    assert status == 0, output
    assert "Paris" in output
    tokens = int(re.search(r"Prefill +(\d+) tokens", output)[1])
    assert f"{tokens * 30 * 2 * 3 * 64 * 4:,} bytes in 30 layers" in output
    assert re.search(r"Lane +mapped.*\d GB/s.*last layer +[\d.]+ ms.*tokens equal", output, re.S)
    check_nothing_is_left(children, memory)


def test_tiny_needs_no_download_and_takes_a_transport_and_a_lane():
    options = ("--transport", "tcp", "--lane", "put", "--max-new-tokens", 20, "--prompt", "héllo")
    status, output = run(*TINY, *options, HF_HUB_OFFLINE="1")
    assert status == 0, output
    assert re.search(r"\n[a-z ]{20}\n.*Lane +put.*All 20 tokens equal", output, re.S)


@one_thread()
def test_an_answer_that_differs_fails_the_demo(monkeypatch):
    load = conductor.load

    def load_other_weights(*args, **kwargs):
        model, tokenizer = load(*args, **kwargs)
        with torch.no_grad():
            model.model.layers[0].self_attn.v_proj.weight.neg_()
        return model, tokenizer

    monkeypatch.setattr(conductor, "load", load_other_weights)  # in the parent only
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    result = invoke("demo", "--model", "tiny", "--max-new-tokens", 16)
    assert result.exit_code == 1
    assert "differs from a one-process run's" in result.output


def test_ctrl_c_while_it_streams_leaves_nothing():
    with started(*ENDLESS, "--lane", "put") as demo:
        children = children_once_connected(demo)
        streamed = demo.stdout.read(10)
        memory = named_shared_memory(children)
        os.killpg(demo.pid, signal.SIGINT)
        status, output = finish(demo)
    assert status == 130
    assert re.fullmatch(r"[a-z \n]+", streamed + output), "Expected the answer alone"
    check_nothing_is_left(children, memory)


def test_a_child_that_dies_is_named():
    with started(*ENDLESS) as demo:
        children = children_once_connected(demo)
        demo.stdout.read(10)
        children[1].kill()
        status, output = finish(demo)
    assert status == 1
    assert "The decode process ended with the status -9" in output
    check_nothing_is_left(children, set())


def test_children_do_not_outlive_a_killed_parent():
    with started(*ENDLESS) as demo:
        children_once_connected(demo)
        demo.kill()
        # The output ends only when the last process that could write to it has.
        assert "Traceback" not in demo.stdout.read()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (["--model", "org/absent"], "(?s)org/absent could not be downloaded.*--model tiny"),
        (["--model", "tiny", "--max-new-tokens", "70000"], "70000. tiny has room for 65536"),
        (["--model", "tiny", "--prompt", "\udcff"], "not valid UTF-8"),
        (["--lane", "fast"], "lane is 'fast'"),
        (["--device", "gpu"], "device is 'gpu'"),
    ],
)
def test_bad_input_is_named_and_leaves_no_process(monkeypatch, options, why):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    before = psutil.Process().children()
    with pytest.raises(pdxfer.InvalidArgument, match=why):
        invoke("demo", *options)
    assert psutil.Process().children() == before


def test_help_loads_neither_transformers_nor_ucx():
    status, output = run(sys.executable, "-X", "importtime", PDXFER, "--help")
    assert status == 0
    imported = set(re.findall(r"\| +(\S+)$", output, re.M))
    assert "pdxfer.cli.demo" in imported
    assert not imported & {"transformers", "huggingface_hub", "pdxfer.transport"}
