"""The benchmark's command, at a small size. Nothing here asserts a speed."""

import asyncio
import json
import subprocess

import pytest
from ports import free_port, listening_ports
from programs import PDXFER, invoke

import pdxfer
from pdxfer.cli.measure import driver, sink
from pdxfer.cli.measure.workloads import WORKLOADS, Case
from pdxfer.transport.control.auth import generate_key

pytestmark = pytest.mark.slow

BENCH = [PDXFER, "bench"]
SMALL = ["--layers", "1", "--runs", "1"]


def test_every_workload_moves_its_bytes():
    names = [f"--workload={name}" for name in WORKLOADS]
    results = json.loads(subprocess.check_output([*BENCH, *SMALL, *names, "--json"]))
    layer_mib = {"scales": 260 / 32, "shard": 2, "mla": 2.25, "token": 1}
    layer_mib |= {"vllm-shard": 2, "vllm-mla": 2.25}
    layer_mib |= {name: 2 + 48 / 1024 for name in WORKLOADS if "hybrid" in name}  # a state layer
    moved = {result["workload"]: result["lanes"] for result in results}
    assert moved == {name: {"mapped": layer_mib.get(name, 16) * 2**20} for name in WORKLOADS}


def test_one_side_listens_and_the_other_connects(tmp_path):
    (tmp_path / "key").write_text(generate_key())
    key = ["--key-file", tmp_path / "key"]
    listen = [*BENCH, *key, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(listen, stdout=subprocess.PIPE, text=True) as listener:
        try:
            address = listener.stdout.readline().split()[2].rstrip(".")
            flags = ["--connect", address, "--workload=token", "--transport=tcp", "--wrapped"]
            table = subprocess.check_output([*BENCH, *SMALL, *key, *flags], text=True)
        finally:
            listener.kill()
    assert "token" in table and "GB/s" in table and "mapped" not in table


async def test_with_data_ports_it_listens_only_on_ports_that_were_named():
    port, address = free_port(followed_by=2), asyncio.get_running_loop().create_future()
    before, seen = listening_ports(), set()
    serving = asyncio.create_task(
        sink.serve(f"127.0.0.1:{port}", "cpu", {"data_ports": port + 2}, address.set_result)
    )
    case = Case(workload="token", layers=1, transport="tcp")
    await driver.measure(await address, case, runs=1, on_run=lambda: seen.update(listening_ports()))
    serving.cancel()
    await asyncio.gather(serving, return_exceptions=True)
    assert seen - before == {port, port + 1, port + 2}


async def test_one_wrong_byte_fails_it(monkeypatch):
    def spoil_then_digest(pools, ids, tokens):
        pools[0].layer(0)["v"][ids["full"][-1]].view(-1)[3] = 12345
        return driver.digest(pools, ids, tokens)

    monkeypatch.setattr(sink, "digest", spoil_then_digest)
    address = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(sink.serve("127.0.0.1:0", "cpu", {}, address.set_result))
    with pytest.raises(pdxfer.ChecksumMismatch, match="token: decode's digest"):
        await driver.measure(await address, Case(workload="token", layers=1), runs=1)
    serving.cancel()
    await asyncio.gather(serving, return_exceptions=True)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--workload nope", "--workload is 'nope', not one of bulk"),
        ("--lane fast", "lane is 'fast'"),
        ("--device gpu", "device is 'gpu'"),
        ("--key-file absent", "absent cannot be read"),
        ("--listen 127.0.0.1:0 --connect 127.0.0.1:1", "Give one of them"),
        ("--listen nonsense --transport tcp", "--transport has no effect with --listen"),
        ("--data-ports 9900", "--data-ports has no effect without --listen"),
        ("--device cuda cache --tokens 100", "--device has no effect before `cache`"),
    ],
)
def test_a_bad_flag_is_named_before_anything_starts(flags, why, tmp_path):
    (trace := tmp_path / "trace.json").write_text("the last run")
    with pytest.raises(pdxfer.InvalidArgument, match=why):
        invoke("bench", "--trace", trace, *flags.split())
    assert trace.read_text() == "the last run"
