"""Holds a learning-rate scheduler still when there was no update for it to follow."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from safestep.patches import patch_class


class SchedulerHold:
    """Swallows ``step()`` if every optimizer step since the previous call was skipped.

    So a per-step scheduler misses a skipped step, and a per-epoch one never misses an epoch.
    Repeated calls for one step, as Accelerate makes, share one answer.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = weakref.ref(scheduler)
        self._only_skips: bool | None = None
        self._holding = False
        # On the class: a scheduler's state_dict() would save a wrapper on the instance.
        patch_class(
            type(scheduler), "step", _held_step, "A skipped step leaves the schedule alone."
        )
        _holds[scheduler] = self

    def note_step(self, skipped: bool) -> None:
        self._only_skips = skipped and self._only_skips is not False

    def holds(self) -> bool:
        if self._only_skips is not None:
            self._holding, self._only_skips = self._only_skips, None
        return self._holding

    def release(self) -> None:
        if (scheduler := self.scheduler()) is not None:
            _holds.pop(scheduler, None)


_holds: weakref.WeakKeyDictionary[Any, SchedulerHold] = weakref.WeakKeyDictionary()


def _held_step(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    return None if _is_held(scheduler) else wrapped(*args, **kwargs)


@torch._disable_dynamo
def _is_held(scheduler: Any) -> bool:
    hold = _holds.get(scheduler)
    return hold is not None and hold.holds()
