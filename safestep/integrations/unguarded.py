"""Keeps other guards away from a framework's steps while its own part is off.

The guard for plain loops would skip steps without telling the framework.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from safestep.backends.wrappers import wrapper_chain
from safestep.integrations.plain_loops import close_optimizers_guards, leave_alone
from safestep.parts.table import STEPS
from safestep.runtime import runtime
from safestep.step.guard import Guards


@contextlib.contextmanager
def unguarded(*models: Any) -> Iterator[None]:
    """Steps in this block are as in stock, also those of models that are made in it."""
    for model in _modules_among(models):
        _close_guards(model)
    with STEPS.paused():
        yield


def leave_unguarded(*models: Any) -> None:
    """For good, where the script runs the loop."""
    for model in _modules_among(models):
        _close_guards(model)
        if STEPS.is_on:
            leave_alone(model)


def _modules_among(values: tuple[Any, ...]) -> list[nn.Module]:
    return [each for each in values if isinstance(each, nn.Module)]


def _close_guards(model: nn.Module) -> None:
    close_optimizers_guards(model)
    for engine_guard in filter(None, map(runtime[Guards].by_optimizer.get, wrapper_chain(model))):
        engine_guard.close()
