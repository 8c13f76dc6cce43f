import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("DS_ACCELERATOR", os.environ.get("TEST_DEVICE", "cpu"))
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a GPU must not spoil a later fork
for variable in [name for name in os.environ if name.startswith("SAFESTEP_")]:
    del os.environ[variable]

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def in_this_process(tmp_path, monkeypatch, pytestconfig):
    """For tests that guard without ranks: a folder of their own, and no patch left behind."""
    import safestep

    # A fork server that starts from here must still find its preload, and with it the CPU shims.
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.chdir(tmp_path)
    yield
    safestep.unpatch_all()
