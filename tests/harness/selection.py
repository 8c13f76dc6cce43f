"""Which tests run on the CPU, on the stand-in and on a GPU. conftest.py takes these hooks."""

import os

import pytest
import torch

from tests.harness import hosts, slurm
from tests.harness.devices import ON_CUDA, ON_STAND_IN

# The heart of the contract. On the stand-in it runs on each fp32 set-up.
MAIN_TESTS = (
    "test_a_healthy_run_is_bit_identical_to_stock",
    "test_each_kind_of_fault_is_skipped_without_a_trace",
)
# A job takes seconds to start on a GPU, so there it runs on the main set-ups and these alone.
ALSO_ON_A_GPU = ("plain-ddp-fp16", "engine-zero0-fp32", "engine-zero3-bf16")
ALSO_ON_THE_STAND_IN = ("trainer-ddp-bf16", "engine-zero2-fp16-offload")
# The rest of the contract runs on these.
FOR_OTHER_TESTS = ("lightning-ddp-fp32", "trainer-zero3-fp32", "plain-ddp-fp16")
# torch 2.16 has only ProcessGroupNCCL2. These files and rows meet what differs in the older class,
# so they get the marker `old_nccl`, and also run on a torch that has it.
FILES_FOR_OLD_NCCL = (
    *("nccl/test_votes.py", "nccl/test_timeouts.py", "nccl/test_dead_peers.py"),
    *("watch/test_nccl.py", "watch/test_nccl_proofs.py"),
)
ROWS_FOR_OLD_NCCL = ("plain-ddp-fp16", "lightning-ddp-fp32")


def has_old_nccl():
    """Whether "nccl" means ProcessGroupNCCL, which takes its GPU from the first collective."""
    return torch.__version__ < "2.15" and os.environ.get("TORCH_DIST_USE_NCCL2") != "1"


def _is_for_old_nccl(item):
    setup = item.callspec.params.get("setup") if hasattr(item, "callspec") else None
    is_row = item.originalname in MAIN_TESTS and str(setup) in ROWS_FOR_OLD_NCCL
    is_on_nccl = item.get_closest_marker("nccl") or item.get_closest_marker("stand_in")
    return is_on_nccl and (is_row or item.path.as_posix().endswith(FILES_FOR_OLD_NCCL))


def _marker_for_row(item):
    """The marker that brings a test which is parametrized by set-up into a run on CUDA."""
    from tests.contract.setups import MAIN, Setup, needs_cuda

    setup = item.callspec.params.get("setup") if hasattr(item, "callspec") else None
    if not isinstance(setup, Setup):
        return None
    if item.originalname not in MAIN_TESTS:
        is_wanted = item.path.parent.name == "contract" and str(setup) in FOR_OTHER_TESTS
    elif setup in MAIN or str(setup) in ALSO_ON_A_GPU:
        return "nccl"
    else:
        is_fp32 = setup.precision == "fp32" and not setup.offload and setup.back != "single"
        is_wanted = is_fp32 or str(setup) in ALSO_ON_THE_STAND_IN
    return "stand_in" if is_wanted or needs_cuda(setup) else None


def _why_not_here(item):
    if item.get_closest_marker("exhaustive") and item.config.option.markexpr != "exhaustive":
        return "a large matrix: make test-exhaustive"
    if item.get_closest_marker("cluster") and item.config.option.markexpr != "cluster":
        return "needs root, for hosts of its own: make test-cluster"
    has_gpu = not ON_STAND_IN and torch.cuda.is_available()
    if item.get_closest_marker("cuda") and not has_gpu:
        return "needs a real GPU"
    if item.get_closest_marker("stand_in") and not ON_STAND_IN:
        return "needs the stand-in: make test-nccl"
    if item.get_closest_marker("nccl") and not (has_gpu or ON_STAND_IN):
        return "needs a GPU or the stand-in: make test-nccl"
    return None


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    if config.option.markexpr == "cluster" and (missing := hosts.what_is_missing(*slurm.PROGRAMS)):
        raise pytest.UsageError(f"a test cluster {missing}. See docs/contributing/testing.md.")
    for item in items:
        if reason := _why_not_here(item):
            item.add_marker(pytest.mark.skip(reason))
        # These marks only select: the contract runs on any device.
        elif ON_CUDA and (marker := _marker_for_row(item)):
            item.add_marker(marker)
        if _is_for_old_nccl(item):
            item.add_marker("old_nccl")
