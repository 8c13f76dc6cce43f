import pytest

from tests.harness.hosts import Cluster


@pytest.fixture
def cluster():
    """Two nodes. A test that needs more makes its own `Cluster`."""
    with Cluster() as made:
        yield made
