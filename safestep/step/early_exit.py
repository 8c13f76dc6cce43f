"""Lets one rank leave a training step early, while the others go on to its collectives."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safestep.comm.voters import Flags, Voters
from safestep.patches import disable_dynamo
from safestep.runtime import runtime


class StepAbandoned(BaseException):
    """Unwinds a step that another rank has left. The step's own ``except Exception`` misses it."""

    def __init__(self, counts: Flags) -> None:
        self.counts = counts


class StepOutcome(NamedTuple):
    output: Any
    # Whether all ranks must do without this step.
    is_abandoned: bool
    # Whether this rank had returned while another waited before a collective.
    left_others_waiting: bool
    # Whether any rank wants training to stop.
    stops: bool


class EarlyExits:
    def __init__(self, voters: Voters, wants_stop: Callable[[], bool]) -> None:
        """``voters`` must have been connected on the CPU."""
        self._voters = voters
        self._wants_stop = wants_stop

    def run(self, step: Callable[[], tuple[Any, bool]]) -> StepOutcome:
        """Every rank must call this. ``step`` returns its output, and whether it gave up."""
        try:
            with _attended_by(self):
                output, gave_up = step()
        except StepAbandoned as abandoned:
            return StepOutcome(None, True, False, abandoned.counts.stops > 0)
        # Wait for the answer now: a real backward pass may have collectives that a stand-in lacks.
        mine = Flags(has_left=True, gave_up=gave_up, stops=self._wants_stop())
        counts = self._voters.count(mine)
        is_abandoned = bool(counts.waits or counts.gave_up)
        return StepOutcome(output, is_abandoned, counts.waits > 0 and not gave_up, counts.stops > 0)

    def attend(self, voters: Voters | None) -> None:
        if voters is not None and voters.size != self._voters.size:
            return  # not every rank's business
        counts = self._voters.count(Flags(waits=True, stops=self._wants_stop()))
        if counts.has_left:
            raise StepAbandoned(counts)


class RunningStep(threading.local):
    """Set while this thread is within a step that a rank may leave early."""

    exits: EarlyExits | None = None

    def after_fork(self) -> None:
        self.exits = None


@disable_dynamo
def attend(voters: Voters | None = None) -> None:
    """Before a collective within a step: go on only if no rank has left that step."""
    if (exits := runtime[RunningStep].exits) is not None:
        exits.attend(voters)


@contextlib.contextmanager
def attending() -> Iterator[None]:
    """Attend once for a whole call, since no rank can leave the step from within it."""
    attend()
    with _attended_by(None):
        yield


@contextlib.contextmanager
def _attended_by(exits: EarlyExits | None) -> Iterator[None]:
    running = runtime[RunningStep]
    outer, running.exits = running.exits, exits
    try:
        yield
    finally:
        running.exits = outer
