import pytest

from tests.harness.ranks import start_fork_server


@pytest.fixture
def state(tmp_path_factory, monkeypatch):
    """An empty state folder, and the place of its records."""
    start_fork_server()  # which would keep this folder for all later tests
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder / "safestep" / "jobs"
