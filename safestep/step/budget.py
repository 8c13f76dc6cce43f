"""Counts what was skipped, and says when it is too much."""

from __future__ import annotations

from collections import deque
from typing import Any

from safestep.policy import Policy

RATE_WINDOW_STEPS = 100


class Budget:
    def __init__(self) -> None:
        self.steps = 0
        self.skipped = 0
        self.dropped = 0
        self.in_a_row = 0
        # For each recent step, the share of it that was lost.
        self._recent: deque[float] = deque(maxlen=RATE_WINDOW_STEPS)

    def count_update(self, dropped: int = 0, micro_batches: int = 1) -> None:
        self.steps += 1
        self.dropped += dropped
        self.in_a_row = 0
        self._recent.append(dropped / micro_batches)

    def count_free_skip(self) -> None:
        """A loss scaler's skip, or another optimizer's, is not charged and shows no recovery."""
        self.steps += 1

    def count_skip(self, counts_towards_rate: bool = True) -> None:
        self.steps += 1
        self.skipped += 1
        self.in_a_row += 1
        if counts_towards_rate:
            self._recent.append(1.0)

    def overrun(self, policy: Policy) -> str | None:
        """Say which limit is passed, if one is."""
        if self.in_a_row > policy.max_consecutive_skips:
            return (
                f"{self.in_a_row} steps in a row were skipped, and "
                f"max_consecutive_skips is {policy.max_consecutive_skips}"
            )
        lost = round(sum(self._recent), 6)
        if lost > round(policy.max_skip_rate * RATE_WINDOW_STEPS, 6):
            return (
                f"{lost:g} of the last {len(self._recent)} steps were lost, and max_skip_rate="
                f"{policy.max_skip_rate:g} allows {policy.max_skip_rate * RATE_WINDOW_STEPS:g} "
                f"in {RATE_WINDOW_STEPS}"
            )
        return None

    def state(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "skipped": self.skipped,
            "dropped": self.dropped,
            "in_a_row": self.in_a_row,
            "lost_shares": list(self._recent),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Budget:
        budget = cls()
        budget.steps = int(state["steps"])
        budget.skipped = int(state["skipped"])
        budget.dropped = int(state["dropped"])
        budget.in_a_row = int(state["in_a_row"])
        budget._recent.extend(map(float, state["lost_shares"]))
        return budget
