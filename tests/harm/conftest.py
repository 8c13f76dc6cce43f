import gc
import sys

import pytest

from tests.harm.entry_points import ENTRY_POINTS


@pytest.fixture(autouse=True)
def clean_process(in_this_process):
    reset_accelerate()
    gc.freeze()  # so that patch_all() finds nothing of earlier tests, and finds that quickly
    yield
    gc.unfreeze()
    reset_accelerate()


def reset_accelerate():
    """A Trainer that has raised within an accumulation window leaves optimizers switched off."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(params=ENTRY_POINTS)
def entry_point(request):
    return request.param
