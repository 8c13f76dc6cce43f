"""Counts what was skipped, and says when it is too much."""

from __future__ import annotations

from collections import deque
from typing import Any

from safestep.policy import Policy

RATE_WINDOW_STEPS = 100
# The only limit for steps that stock would leave out too.
MOST_STEPS_WITHOUT_AN_UPDATE = 100
# So many non-finite losses with finite gradients, within the window, are still rare.
_RARE = 2


class Budget:
    def __init__(self) -> None:
        self.steps = 0
        self.skipped = 0
        self.dropped = 0
        self.in_a_row = 0
        # Whether steps are as in stock until a healthy one comes.
        self.is_spent = False
        # Since the last update: the skips that are charged, and all steps, overflows included.
        self._charged_in_a_row = self._steps_without_an_update = 0
        # For each recent step, the share of it that was lost.
        self._recent: deque[float] = deque(maxlen=RATE_WINDOW_STEPS)
        # The last steps that had a non-finite loss and finite gradients.
        self._non_finite_losses: deque[int] = deque(maxlen=_RARE)

    def count_update(self, dropped: int = 0, micro_batches: int = 1) -> None:
        if self.is_spent:
            self.is_spent = False
            self._recent.clear()
        self.steps += 1
        self.dropped += dropped
        self.in_a_row = self._charged_in_a_row = self._steps_without_an_update = 0
        self._recent.append(dropped / micro_batches)

    def count_step(self) -> None:
        """One that is not charged and shows no recovery, such as another optimizer's skip."""
        self.steps += 1

    def count_overflow(self) -> None:
        self.steps += 1
        self._steps_without_an_update += 1

    def count_skip(self, is_charged: bool = True, counts_towards_rate: bool = True) -> None:
        self.count_overflow()
        self.skipped += 1
        self.in_a_row += 1
        self._charged_in_a_row += is_charged
        if is_charged and counts_towards_rate:
            self._recent.append(1.0)

    def note_non_finite_loss(self) -> bool:
        """For a step whose gradients are finite. Returns whether such steps are still rare."""
        recent = [step for step in self._non_finite_losses if self.steps - step < RATE_WINDOW_STEPS]
        self._non_finite_losses.append(self.steps)
        return len(recent) < _RARE

    def overrun(self, policy: Policy) -> str | None:
        """Say which limit is passed, if one is."""
        if self._charged_in_a_row > policy.max_consecutive_skips:
            return (
                f"{self.in_a_row} steps in a row were skipped, and "
                f"max_consecutive_skips is {policy.max_consecutive_skips}"
            )
        limit = max(MOST_STEPS_WITHOUT_AN_UPDATE, policy.max_consecutive_skips)
        if self._steps_without_an_update > limit:
            return (
                f"{self._steps_without_an_update} steps in a row made no update. To allow more "
                f"than {limit}, set max_consecutive_skips higher"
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
            "charged_in_a_row": self._charged_in_a_row,
            "steps_without_an_update": self._steps_without_an_update,
            "non_finite_losses": list(self._non_finite_losses),
            "is_spent": self.is_spent,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Budget:
        budget = cls()
        budget.steps = int(state["steps"])
        budget.skipped = int(state["skipped"])
        budget.dropped = int(state["dropped"])
        budget.in_a_row = int(state["in_a_row"])
        budget._recent.extend(map(float, state["lost_shares"]))
        budget._charged_in_a_row = int(state.get("charged_in_a_row", budget.in_a_row))
        budget._steps_without_an_update = int(state.get("steps_without_an_update", budget.in_a_row))
        budget._non_finite_losses.extend(map(int, state.get("non_finite_losses", ())))
        budget.is_spent = bool(state.get("is_spent"))
        return budget
