import json
import os
import re

import pytest
from programs import PDXFER, invoke, run

from pdxfer._native import simd_levels
from pdxfer.cli.doctor.report import LaneTrial, RdmaPort, Report, Ucx
from pdxfer.cli.doctor.survey import advise, rdma_ports

pytestmark = pytest.mark.slow


def doctor_whose_probes_run(code, folder):
    (folder / "sitecustomize.py").write_text(code)
    path = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
    return invoke("doctor", PYTHONPATH=path, COLUMNS="300")


def test_doctor_tries_every_lane():
    result = invoke("doctor", "--json", PDXFER_UCX="wheel")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (report["ucx"]["origin"], report["ucx"]["verbs"]) == ("wheel", False)
    assert "lo" in report["ucx"]["transports"]["tcp"]
    assert report["simd"] == simd_levels()[0]
    on_cpu = [trial for trial in report["lanes"] if trial["device"] == "cpu" and trial["works"]]
    assert [(trial["transport"], trial["lane"]) for trial in on_cpu] == [
        *(("auto", "mapped"), ("auto", "put"), ("auto", "packed")),
        *(("tcp", "put"), ("tcp", "packed")),
    ]
    assert any("UCX with verbs" in advice for advice in report["advice"])


def test_doctor_shows_a_lane_that_fails_and_goes_on(tmp_path):
    # A stand-in for a sandbox that forbids memfds, in the probes' processes.
    forbid = (
        "from pdxfer.cache.memory import host_memory\n"
        "def refuse(*_): raise PermissionError('forbidden')\n"
        "host_memory.create_memory_file = refuse"
    )
    result = doctor_whose_probes_run(forbid, tmp_path)
    assert result.exit_code == 0
    assert re.search(
        r"FAILS mapped on one host.*works packed on.*memfd_create", result.stdout, re.S
    )


@pytest.mark.parametrize(
    ("damage", "shown"),
    [
        ("import os; del os.ftruncate", r"FAILS mapped.*AttributeError.*host_memory.py:\d+"),
        ("import sys; sys.modules['torch'] = None", "Probe failed.*status 1"),
        ("import sys; sys.modules['pdxfer.transport.data._ucx'] = None", "does not import"),
    ],
    ids=["in a trial", "at the start", "in pdxfer's own module"],
)
def test_doctor_does_not_blame_ucx_for_a_fault_of_the_python(tmp_path, damage, shown):
    result = doctor_whose_probes_run(damage, tmp_path)
    assert result.exit_code == 1
    assert re.search(shown, result.stdout, re.S)
    assert "UCX failed" not in result.stdout
    assert "working UCX" not in result.stdout


def test_doctor_reports_the_rest_when_ucx_does_not_load(tmp_path):
    for name in ("libucs.so.0", "libucp.so.0"):
        (tmp_path / name).write_text("not a library")
    status, output = run(PDXFER, "doctor", PDXFER_UCX=str(tmp_path), COLUMNS="300")
    assert status == 1
    assert f"UCX in {tmp_path} does not load" in output
    assert re.search(rf"SIMD +{simd_levels()[0]}.*Lanes +none.*PDXFER_UCX=wheel", output, re.S)


def test_rdma_ports_are_read_from_a_made_up_sysfs(tmp_path):
    for card, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "1: DOWN")):
        (port := tmp_path / card / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "link_layer").write_text("Ethernet\n")
    (tmp_path / "mlx5_0/ports/1/rate").write_text("400 Gb/sec (4X NDR)\n")
    assert rdma_ports(tmp_path) == [
        RdmaPort(name="mlx5_0:1", active=True, link_layer="Ethernet", rate="400 Gb/sec (4X NDR)"),
        RdmaPort(name="mlx5_1:1", active=False, link_layer="Ethernet", rate="unknown"),
    ]


@pytest.mark.parametrize(
    ("active", "verbs", "opened", "note", "expected"),
    [
        (True, True, True, "", []),
        (False, True, False, "", ["No RDMA port is active", "Over TCP"]),
        (True, False, False, "", ["RDMA needs a UCX with verbs"]),
        (True, True, False, "", ["UCX cannot open the RDMA ports"]),
        (True, True, True, "No cross-process copy (denied)", ["For fast puts on one host"]),
    ],
)
def test_advice_for_made_up_hosts(active, verbs, opened, note, expected):
    transports = {"rc_verbs": ["mlx5_0:1"]} if opened else {}
    report = Report.model_construct(
        ucx=Ucx(version="1.22", origin="system", folder="/", verbs=verbs, transports=transports),
        ucx_fault=None,
        rdma_ports=[RdmaPort(name="mlx5_0:1", active=active, link_layer="", rate="")],
        gpus=["one"],
        cuda_kernels_built=True,
        lanes=[LaneTrial(transport="auto", lane="put", device="cpu", notes=[note])],
    )
    assert [re.split(r"[.,]", advice)[0] for advice in advise(report)] == expected
