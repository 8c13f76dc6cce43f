"""``recover`` in a hand-written loop that never asks whether to stop."""

from __future__ import annotations

from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, Moment
from safestep.runtime import runtime
from safestep.step.stop_requests import StopRequests


class NoShouldStop(Check):
    due_at: float = 8

    def observe(self, moment: Moment) -> Finding | None:
        if moment.updates < self.due_at:
            return None
        self.due_at, requests = NEVER, runtime[StopRequests]
        # A framework that saves by itself sets a quorum.
        if not requests.polls or requests.quorum is not None or requests.is_asked_for:
            return None
        text = (
            f"recover is on, but this loop has not called safestep.should_stop() in "
            f"{moment.updates} steps, so recover saves nothing at a signal or at the deadline.\n"
            "  Call it on every rank after each optimizer step. When it returns True, save a "
            f"checkpoint and exit with {moment.guard.policy.stop_exit_code}."
        )
        return Finding(notices.NO_SHOULD_STOP, text)
