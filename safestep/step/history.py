"""What a guard remembers from step to step, and keeps in checkpoints: skips and gradient norms."""

from __future__ import annotations

import statistics
from collections import deque
from typing import Any

from safestep.events import Event, emit
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.step.bad_rows import BadRows

STATE_VERSION = 1
# Under this key, a framework's checkpoint holds the state.
STATE_KEY = "safestep"
_NOBODY = object()

RATE_WINDOW_STEPS = 100
# The only limit for steps that stock would leave out too.
MOST_STEPS_WITHOUT_AN_UPDATE = 100
# So many non-finite losses with finite gradients, within the window, are still rare.
_RARE = 2

HISTORY_STEPS = 50
WARM_UP_STEPS = 20
MOST_SPIKES_IN_A_ROW = 3


class Budget:
    """Counts what was skipped, and says when it is too much."""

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


class SpikeDetector:
    """Tells a spike in the gradient norm from its ordinary noise, and from a lasting change."""

    def __init__(self) -> None:
        self._norms: deque[float] = deque(maxlen=HISTORY_STEPS)
        self._in_a_row = 0

    def excess(self, norm: float, policy: Policy) -> float | None:
        """How many times the recent median ``norm`` is, if that makes it a spike to skip."""
        ratio = self._ratio(norm, policy)
        return ratio if self._in_a_row < self._patience(policy) else None

    def count_spike(self) -> None:
        self._in_a_row += 1

    def accept(self, norm: float, policy: Policy) -> None:
        """Add the norm of a step that is applied."""
        if self._ratio(norm, policy) is not None:
            self._norms.clear()  # it has lasted: learn the new level
        self._norms.append(norm)
        self._in_a_row = 0

    def _ratio(self, norm: float, policy: Policy) -> float | None:
        if policy.spike_factor is None or len(self._norms) < WARM_UP_STEPS:
            return None
        median = statistics.median(self._norms)
        return norm / median if norm > policy.spike_factor * median > 0 else None

    @staticmethod
    def _patience(policy: Policy) -> int:
        return min(MOST_SPIKES_IN_A_ROW, policy.max_consecutive_skips)

    def state(self) -> dict[str, Any]:
        return {"norms": list(self._norms), "spikes_in_a_row": self._in_a_row}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> SpikeDetector:
        detector = cls()
        detector._norms.extend(map(float, state["norms"]))
        detector._in_a_row = int(state["spikes_in_a_row"])
        return detector


class History:
    def __init__(self) -> None:
        self.budget = Budget()
        self.spikes = SpikeDetector()
        # The voters that are known to hold these same values. None while there are no values.
        self.shared_with: object = None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> History:
        history = cls()
        history.budget, history.spikes = Budget.from_state(state), SpikeDetector.from_state(state)
        return history

    def count_update(self, norm: float, policy: Policy, **dropped: int) -> None:
        self.budget.count_update(**dropped)
        if policy.spike_factor is not None:
            self.spikes.accept(norm, policy)

    def adopt(self, other: History, shared_with: object = _NOBODY) -> None:
        self.budget, self.spikes, self.shared_with = other.budget, other.spikes, shared_with

    def state(self) -> dict[str, Any]:
        return {**self.budget.state(), **self.spikes.state()}


def saved_state(histories: list[History]) -> dict[str, Any]:
    """Several optimizers' totals stand at the top, where one optimizer has its own values."""
    states = [history.state() for history in histories or [History()]]
    first = {"version": STATE_VERSION, **states[0]}
    if bad_rows := runtime[BadRows].state:
        first["bad_rows"] = bad_rows
    if len(states) == 1:
        return first
    totals = {key: sum(state[key] for state in states) for key in ("skipped", "dropped")}
    most = {key: max(state[key] for state in states) for key in ("steps", "in_a_row")}
    return {**first, **totals, **most, "optimizers": states}


def load_state(histories: list[History], state: dict[str, Any]) -> None:
    """Other ranks may not have read it, so the next vote shares the first rank's."""
    try:
        if state["version"] != STATE_VERSION:
            raise ValueError(f"version {state['version']!r} needs a newer safestep")
        runtime[BadRows].load(state)
        states = state.get("optimizers", [])
        if len(states) != len(histories):
            rest = History().state() | {"steps": state["steps"]}
            states = [state, *[rest] * (len(histories) - 1)]
        for history, loaded in zip(histories, list(map(History.from_state, states)), strict=False):
            history.adopt(loaded)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        # Counters are not worth a run, and one rank must not raise alone.
        emit(Event(f"cannot read the skip counters ({error!r}). They start afresh."))


def metrics_of(histories: list[History]) -> dict[str, int]:
    """For a framework's loggers. Empty in a healthy run, whose logs stay as they were."""
    counts = {
        "skipped_steps": sum(history.budget.skipped for history in histories),
        "dropped_micro_batches": sum(history.budget.dropped for history in histories),
    }
    return {f"safestep/{name}": count for name, count in counts.items() if count}
