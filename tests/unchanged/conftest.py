import pytest

from tests.unchanged.environments import Environment


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("environment")).link_safestep()
