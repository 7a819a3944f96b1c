from pdxfer.cache.memory.gpu import cards
from pdxfer.cli.doctor import _table, survey
from pdxfer.cli.doctor.report import Report


def test_doctor_shows_the_cards_that_each_gpu_is_paired_with(monkeypatch):
    # A made-up machine, in which the second card is the nearer.
    monkeypatch.setattr(cards, "share_of", lambda _bus_id, ports, _sysfs: ports[1:])
    report = Report(
        **dict.fromkeys(["pdxfer", "python", "torch", "simd"], ""),
        **{"ucx": None, "ucx_fault": None, "rdma_ports": [], "lanes": []},
        gpus=survey._gpus(["far:1", "near:1"]),
        cuda_kernels_built=True,
    )
    cells = map(str, _table(report).columns[1].cells)
    assert any(cell.endswith("kernels checked, RDMA by near:1") for cell in cells)
