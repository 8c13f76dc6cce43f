"""What the monitor asks of each health check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safestep.health.findings import Finding
from safestep.step.decision import Decision
from safestep.step.guard import Guard
from safestep.step.vote import Vote


@dataclass(slots=True)
class Moment:
    """A vote that has just been held. Do not keep it: it holds gradients and batches."""

    guard: Guard
    vote: Vote
    decision: Decision
    step: int
    is_update: bool
    # How many updates this guard has let through, this one included.
    updates: int
    # Whether this rank tells the job of findings.
    speaks: bool
    # The same check in this process's other guards.
    siblings: Callable[[Any], list[Any]]


# By rank, of the voters that had something to tell.
Measurements = dict[int, Any]


class Check:
    """One guard's check. It keeps no parameter, and holds no collective outside ``follow_up``."""

    # Turned off while an update can tell it nothing. It then observes only the other votes.
    observes_updates = True

    def observe(self, moment: Moment) -> Finding | None:
        """After every vote. On an ordinary step it must not read from the device."""
        return None

    def measure(self, moment: Moment) -> Any:
        """At a checkup: a little JSON for the other voters, or ``None``."""
        return None

    def follow_up(self, moment: Moment, measurements: Measurements) -> Measurements:
        """May gather more. Nothing but ``measurements`` may decide whether it does."""
        return measurements

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        """Called on every voter with the same ``measurements``, if there are any."""
        return None
