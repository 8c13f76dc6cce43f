"""Lets one rank leave a training step early, while the others go on to its collectives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from safestep.comm.roll_call import Answers, RollCall
from safestep.comm.voters import Voters
from safestep.step.owners import owners


class StepAbandoned(BaseException):
    """Unwinds a step that another rank has left. The step's own ``except Exception`` misses it."""

    def __init__(self, answers: Answers) -> None:
        self.answers = answers


class Ending(NamedTuple):
    output: Any
    # Whether all ranks must do without this step.
    is_abandoned: bool
    # Whether this rank had returned while another waited before a collective.
    left_others_waiting: bool
    # Whether any rank wants training to stop.
    stops: bool


class EarlyExits:
    def __init__(self, roll_call: RollCall, wants_stop: Callable[[], bool]) -> None:
        self._roll_call = roll_call
        self._wants_stop = wants_stop

    def run(self, step: Callable[[], tuple[Any, bool]]) -> Ending:
        """Every rank must call this. ``step`` returns its output, and whether it gave up."""
        try:
            with _attended_by(self):
                output, gave_up = step()
        except StepAbandoned as abandoned:
            return Ending(None, True, False, abandoned.answers.stops > 0)
        # Wait for the answer now: a real backward pass may have collectives that a stand-in lacks.
        mine = Answers(has_left=True, gave_up=gave_up, stops=self._wants_stop())
        answers = self._roll_call.ask(mine)
        is_abandoned = bool(answers.waits or answers.gave_up)
        return Ending(output, is_abandoned, answers.waits > 0 and not gave_up, answers.stops > 0)

    def attend(self, voters: Voters | None) -> None:
        if voters is not None and voters.size != self._roll_call.size:
            return  # not every rank's business
        answers = self._roll_call.ask(Answers(waits=True, stops=self._wants_stop()))
        if answers.has_left:
            raise StepAbandoned(answers)


@torch._disable_dynamo
def attend(voters: Voters | None = None) -> None:
    """Before a collective within a step: go on only if no rank has left that step."""
    if (exits := owners.here.early_exits) is not None:
        exits.attend(voters)


@contextlib.contextmanager
def attending() -> Iterator[None]:
    """Attend once for a whole call, since no rank can leave the step from within it."""
    attend()
    with _attended_by(None):
        yield


@contextlib.contextmanager
def _attended_by(exits: EarlyExits | None) -> Iterator[None]:
    outer, owners.here.early_exits = owners.here.early_exits, exits
    try:
        yield
    finally:
        owners.here.early_exits = outer
