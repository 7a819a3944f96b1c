import gc
import os

import pytest
from lanes import LANES

# Tests run many processes at once, whose OpenMP threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Each full collection would walk all of torch and transformers.
gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    """Tests with a longer timeout start first, so that none runs alone at the end."""

    def timeout(item):
        mark = item.get_closest_marker("timeout")
        return mark.args[0] if mark else 0

    items.sort(key=timeout, reverse=True)


def pytest_itemcollected(item):
    """`make quick` runs the safety tests on one lane only."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    other_lanes = list(LANES)[1:]
    if "safety" in item.path.parts and any(value in other_lanes for value in map(str, values)):
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Without this, CI would pass on a machine that had lost nvcc or Mooncake's libraries."""
    report = yield
    is_required = os.getenv("PDXFER_NO_SKIPS") and item.get_closest_marker("required_in_ci")
    if report.skipped and is_required:
        report.outcome, report.longrepr = "failed", f"CI needs this test. {report.longrepr[2]}"
    return report


@pytest.fixture(params=LANES)
def lane(request):
    """The options that force each lane in turn, on one host and over TCP."""
    return LANES[request.param]


@pytest.fixture(autouse=True)
def _no_key_from_the_environment(monkeypatch):
    monkeypatch.delenv("PDXFER_KEY", raising=False)
    monkeypatch.delenv("PDXFER_KEY_FILE", raising=False)


@pytest.fixture
def one_torch_thread():
    """For tests that run a model."""
    from small_models import one_thread  # which imports transformers

    with one_thread():
        yield
