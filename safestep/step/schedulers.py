"""Holds a learning-rate scheduler still when there was no update for it to follow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from safestep.patches import patch_class
from safestep.step.owners import owners


@dataclass
class StepCounts:
    """Unlike the budget, this is never loaded from a checkpoint."""

    taken: int = 0
    skipped: int = 0


class SchedulerHold:
    """Swallows ``step()`` if every optimizer step since the previous call was skipped.

    So a per-step scheduler misses a skipped step, and a per-epoch one never misses an epoch.
    """

    def __init__(self, counts: list[StepCounts]) -> None:
        self._counts = counts
        self._seen = self._totals()

    def holds(self) -> bool:
        (taken, skipped), self._seen = self._seen, self._totals()
        return self._seen[0] == taken and self._seen[1] > skipped

    def _totals(self) -> tuple[int, int]:
        return sum(each.taken for each in self._counts), sum(each.skipped for each in self._counts)


def hold_on_skips(scheduler: Any, counts: list[StepCounts]) -> None:
    # On the class: a scheduler's state_dict() would save a wrapper on the instance.
    patch_class(type(scheduler), "step", _held_step, "A skipped step leaves the schedule alone.")
    owners.holds[scheduler] = SchedulerHold(counts)


def _held_step(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    return None if _is_held(scheduler) else wrapped(*args, **kwargs)


@torch._disable_dynamo
def _is_held(scheduler: Any) -> bool:
    hold = owners.holds.get(scheduler)
    return hold is not None and hold.holds()
