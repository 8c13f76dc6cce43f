"""Which steps a rollback leaves out, and when to give up. It knows nothing of files or ranks."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

MOST_TRIES = 3
# A try has worked once the loss has held its level for so many steps after the stretch.
PROGRESS_STEPS = 64
# For each try: how many steps before the rise are left out too.
_LEAD_STEPS = (8, 32, 128)


class Stretch(NamedTuple):
    """Both ends are left out. Steps are numbered from 1."""

    first: int
    last: int


@dataclasses.dataclass(frozen=True)
class Stretches:
    # In order, and apart from each other.
    left_out: tuple[Stretch, ...] = ()
    # The stretch of the latest rollback, and how many in a row have made no progress.
    latest: Stretch | None = None
    tries: int = 0
    rollbacks: int = 0

    def __contains__(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.left_out)

    def on_trial(self, good_step: float) -> Stretch | None:
        """The latest stretch, unless the run has made progress since."""
        latest = self.latest
        return latest if latest and good_step < latest.last + PROGRESS_STEPS else None

    def next_try(self, good_step: int) -> int:
        return self.tries + 1 if self.on_trial(good_step) else 1

    def go_back_to(self, good_step: int, saved_steps: list[int]) -> int:
        """The newest good checkpoint. A later try prefers one from before its longer stretch."""
        if self.next_try(good_step) == 1:
            return max(saved_steps)
        first = self._first(good_step)
        return max((step for step in saved_steps if step < first), default=min(saved_steps))

    def after(self, good_step: int, step: int, saved_step: int, last_step: float) -> Stretches:
        """With one more rollback, from ``step`` to ``saved_step``."""
        first, last = max(self._first(good_step), saved_step + 1), step
        if failed := self.on_trial(good_step):
            last = max(last, failed.last)
            # Some steps must remain, or a run that cannot be healed would end as a success.
            room = max(0, last_step - last) // 2 if last_step < math.inf else math.inf
            last += int(min(failed.last - failed.first + 1, room))
        apart = []
        for other in self.left_out:
            if other.last + 1 < first or last + 1 < other.first:
                apart.append(other)
            else:
                first, last = min(first, other.first), max(last, other.last)
        latest = Stretch(first, last)
        left_out = tuple(sorted([*apart, latest]))
        return Stretches(left_out, latest, self.next_try(good_step), self.rollbacks + 1)

    def without_latest(self) -> Stretches:
        """Leaving it out has not helped, and a mended job must train on it."""
        left_out = tuple(each for each in self.left_out if each != self.latest)
        return Stretches(left_out, rollbacks=self.rollbacks)

    def state(self) -> dict[str, Any]:
        left_out, latest = [list(each) for each in self.left_out], list(self.latest or ())
        return vars(self) | {"left_out": left_out, "latest": latest}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Stretches:
        left_out = tuple(Stretch(*map(int, each)) for each in state["left_out"])
        latest = Stretch(*map(int, state["latest"])) if state["latest"] else None
        return cls(left_out, latest, max(0, int(state["tries"])), int(state["rollbacks"]))

    def _first(self, good_step: int) -> int:
        failed = self.on_trial(good_step)
        rise = min(good_step + 1, failed.first) if failed else good_step + 1
        return rise - _LEAD_STEPS[self.next_try(good_step) - 1]
