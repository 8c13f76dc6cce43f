import os
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a GPU must not spoil a later fork
for variable in [name for name in os.environ if name.startswith("SAFESTEP_")]:
    del os.environ[variable]
# Thousands of processes import the same modules, and each would otherwise compile them.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from safestep.diagnostics import SWALLOWED_ERRORS_VARIABLE  # noqa: E402
from tests.harness import stand_in  # noqa: E402
from tests.harness.devices import DEVICE, ON_STAND_IN  # noqa: E402
from tests.harness.selection import pytest_collection_modifyitems  # noqa: E402, F401

os.environ.setdefault("DS_ACCELERATOR", DEVICE)

# One file for the whole run, since the fork server keeps the environment that it started with.
_scratch = tempfile.TemporaryDirectory()
_SWALLOWED = Path(_scratch.name, "swallowed-errors")
os.environ[SWALLOWED_ERRORS_VARIABLE] = str(_SWALLOWED)
os.environ["XDG_STATE_HOME"] = _scratch.name  # keeps the tests' jobs out of `safestep status`
if ON_STAND_IN:  # for the ranks only: this process has already loaded torch
    os.environ.update(stand_in.variables(_scratch.name))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def swallowed_errors():
    """Fails a test in which a diagnostic swallowed an error, unless the test takes it by a call."""

    def take():
        text = _SWALLOWED.read_text() if _SWALLOWED.exists() else ""
        _SWALLOWED.unlink(missing_ok=True)
        return text

    yield take
    if text := take():
        pytest.fail(f"a diagnostic swallowed an error:\n{text}", pytrace=False)


@pytest.fixture
def in_this_process(tmp_path, monkeypatch, pytestconfig):
    """For tests that guard without ranks: a folder of their own, and no patch left behind."""
    import safestep

    # A fork server that starts from here must still find its preload, and with it the CPU shims.
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.chdir(tmp_path)
    yield
    safestep.unpatch_all()
