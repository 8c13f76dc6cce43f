"""What a health check is, and how its findings are reported."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from safestep import job
from safestep.events import Event, Show, emit
from safestep.step.decision import Decision
from safestep.step.guard import Guard
from safestep.step.vote import Vote
from safestep.text import list_some, one_line

NEVER = math.inf
_MOST_NAMES = 4

# By rank, for the voters whose check measured something.
Measurements = dict[int, Any]


@dataclass
class Finding:
    name: str  # one of notices.RULES
    text: str
    ranks: list[int] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Updates:
    """The updates that one guard has let through. The monitor counts, and its checks read."""

    count: int = 0
    last_step: int | None = None


class Moment(NamedTuple):
    """A vote that has just been held. Do not keep it: it holds gradients and batches."""

    guard: Guard
    vote: Vote
    decision: Decision
    step: int
    is_update: bool
    # How many updates this guard has let through, this one included.
    updates: int
    # Given a check, yields the same check of this thread's other guards.
    siblings: Callable[[Any], Iterator[Any]]

    @property
    def is_reporter(self) -> bool:
        """Whether this rank reports findings for the whole job."""
        return job.rank() == 0 if self.vote.is_isolated else self.vote.voters.is_first


class Check:
    """One guard's check. It keeps no parameter, and runs no collective outside ``follow_up``."""

    # Healthy updates are shown to observe() from this one on. Every other vote is always shown.
    # Only observe() and a checkup may change it.
    due_at: float = 1

    def __init__(self, updates: Updates) -> None:
        self.updates = updates

    def observe(self, moment: Moment) -> Finding | None:
        """After a vote. In an ordinary step it must not read from the device."""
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

    def explain(self, guard: Guard, error: Exception, roots: Sequence[Tensor]) -> Finding | None:
        """A forward pass, or a backward pass from ``roots``, has failed. The error goes on."""
        return None


def report(finding: Finding, step: int | None, log_dir: str, is_raised: bool = False) -> None:
    """Call it on one rank. A warning is given once. An error's own text is not logged again."""
    incident = {
        "kind": "health",
        "step": step,
        "action": "raise" if is_raised else "warn",
        "cause": finding.name,
        "ranks": finding.ranks,
        **finding.details,
    }
    name, show = (None, Show.NOWHERE) if is_raised else (finding.name, Show.WARNING)
    emit(Event(finding.text, name, show=show, incident=incident, log_dir=log_dir))


def list_names(names: Sequence[str]) -> str:
    return one_line(list_some(names, _MOST_NAMES))
