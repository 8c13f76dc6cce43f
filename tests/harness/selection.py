"""Which tests run on the CPU, on the stand-in and on a GPU. conftest.py takes these hooks."""

import pytest
import torch

from tests.harness.devices import ON_STAND_IN

# The heart of the contract. On CUDA, the rest of it runs on a few set-ups only.
MAIN_TESTS = (
    "test_a_healthy_run_is_bit_identical_to_stock",
    "test_each_kind_of_fault_is_skipped_without_a_trace",
)


def _marker_for_row(test, setup):
    """A job starts in seconds on a GPU, so it gets fewer rows of the contract than the stand-in."""
    from tests.contract.setups import MAIN

    if test not in MAIN_TESTS:
        is_wanted = str(setup) in ("lightning-ddp-fp32", "trainer-zero3-fp32", "plain-ddp-fp16")
        return "stand_in" if is_wanted else None
    if setup in MAIN or str(setup) in ("plain-ddp-fp16", "engine-zero0-fp32", "engine-zero3-bf16"):
        return "nccl"
    is_plain_fp32 = setup.precision == "fp32" and not setup.offload and setup.back != "single"
    is_wanted = is_plain_fp32 or str(setup) in ("trainer-ddp-bf16", "engine-zero2-fp16-offload")
    return "stand_in" if is_wanted else None


def _contract_row_marker(item):
    setup = item.callspec.params.get("setup") if hasattr(item, "callspec") else None
    is_row = setup is not None and item.path.parent.name == "contract"
    return _marker_for_row(item.originalname, setup) if is_row else None


def _why_not_here(item):
    has_gpu = not ON_STAND_IN and torch.cuda.is_available()
    if item.get_closest_marker("cuda") and not has_gpu:
        return "needs a real GPU"
    if item.get_closest_marker("stand_in") and not ON_STAND_IN:
        return "needs the stand-in: make test-nccl"
    if item.get_closest_marker("nccl") and not (has_gpu or ON_STAND_IN):
        return "needs a GPU or the stand-in: make test-nccl"
    return None


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if reason := _why_not_here(item):
            item.add_marker(pytest.mark.skip(reason))
        # These marks only select: the contract runs on any device.
        elif marker := _contract_row_marker(item):
            item.add_marker(marker)
