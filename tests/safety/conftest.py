import pytest
from lanes import LANES

from safety.cluster import Cluster


@pytest.fixture(params=LANES)
def cluster(request):
    """Runs the test once on each lane."""
    with Cluster(request.param) as made:
        yield made


@pytest.fixture
def plain_cluster():
    """For what happens before any lane is chosen."""
    with Cluster() as made:
        yield made
