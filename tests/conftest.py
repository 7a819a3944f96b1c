import gc
import os

import pytest
from lanes import LANES

# Tests run many processes at once, whose OpenMP threads would spin against each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Each full collection would walk all of torch and transformers.
gc.set_threshold(100_000)


@pytest.fixture(params=LANES)
def lane(request):
    """The options that force each lane in turn, on one host and over TCP."""
    return LANES[request.param]


@pytest.fixture(autouse=True)
def _no_key_from_the_environment(monkeypatch):
    monkeypatch.delenv("PDXFER_KEY", raising=False)
    monkeypatch.delenv("PDXFER_KEY_FILE", raising=False)
