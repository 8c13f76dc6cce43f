"""Holds a learning-rate scheduler still when there was no update for it to follow."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from safestep.patches import disable_dynamo, patch_class
from safestep.runtime import runtime
from safestep.step.weak import ByIdentity

_taken_of, _skipped_of = operator.attrgetter("taken"), operator.attrgetter("skipped")


@dataclass
class StepCounts:
    """Unlike the budget, this is never loaded from a checkpoint."""

    taken: int = 0
    skipped: int = 0


@dataclass
class SchedulerHold:
    """The counts of a scheduler's optimizers, and their totals at its previous ``step()``."""

    counts: list[StepCounts]
    taken: int = 0
    skipped: int = 0


class SchedulerHolds(ByIdentity[SchedulerHold]):
    """By scheduler."""


def hold_on_skips(scheduler: Any, counts: list[StepCounts]) -> None:
    # On the class: a scheduler's state_dict() would save a wrapper on the instance.
    patch_class(type(scheduler), "step", _held_step, "A skipped step leaves the schedule alone.")
    runtime[SchedulerHolds][scheduler] = SchedulerHold(counts)
    _is_held(scheduler)  # notes the totals so far


def _held_step(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    return None if _is_held(scheduler) else wrapped(*args, **kwargs)


@disable_dynamo
def _is_held(scheduler: Any) -> bool:
    """Whether every optimizer step since the previous call was skipped.

    So a per-step scheduler misses a skipped step, and a per-epoch one never misses an epoch.
    """
    if (hold := runtime[SchedulerHolds].by_id.get(id(scheduler))) is None:
        return False
    taken, skipped = sum(map(_taken_of, hold.counts)), sum(map(_skipped_of, hold.counts))
    is_held = taken == hold.taken and skipped > hold.skipped
    hold.taken, hold.skipped = taken, skipped
    return is_held
