import pytest

from tests.harness.hosts import Cluster


@pytest.fixture
def cluster():
    """Two nodes. A test that needs more makes its own `Cluster`."""
    with Cluster() as made:
        yield made


def pytest_collection_modifyitems(items):
    """Slurm's tests take minutes each, so they begin first, on a worker each."""
    if all(item.path.parent.name == "cluster" for item in items):
        items.sort(key=lambda item: item.path.name != "test_slurm.py")
