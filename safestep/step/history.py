"""What a guard remembers from step to step, and keeps in checkpoints."""

from __future__ import annotations

from typing import Any

from safestep.log import warn
from safestep.policy import Policy
from safestep.step.budget import Budget
from safestep.step.spikes import SpikeDetector

STATE_VERSION = 1
# Under this key, a framework's checkpoint holds the state.
STATE_KEY = "safestep"
_NOBODY = object()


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
        self.spikes.accept(norm, policy)

    def adopt(self, other: History, shared_with: object = _NOBODY) -> None:
        self.budget, self.spikes, self.shared_with = other.budget, other.spikes, shared_with

    def state(self) -> dict[str, Any]:
        return {**self.budget.state(), **self.spikes.state()}


def saved_state(histories: list[History]) -> dict[str, Any]:
    """Several optimizers' totals stand at the top, where one optimizer has its own values."""
    states = [history.state() for history in histories or [History()]]
    if len(states) == 1:
        return {"version": STATE_VERSION, **states[0]}
    totals = {key: sum(state[key] for state in states) for key in ("skipped", "dropped")}
    most = {key: max(state[key] for state in states) for key in ("steps", "in_a_row")}
    return {"version": STATE_VERSION, **states[0], **totals, **most, "optimizers": states}


def load_state(histories: list[History], state: dict[str, Any]) -> None:
    """Other ranks may not have read it, so the next vote shares the first rank's."""
    try:
        if state["version"] != STATE_VERSION:
            raise ValueError(f"version {state['version']!r} needs a newer safestep")
        states = state.get("optimizers", [])
        if len(states) != len(histories):
            rest = History().state() | {"steps": state["steps"]}
            states = [state, *[rest] * (len(histories) - 1)]
        for history, loaded in zip(histories, list(map(History.from_state, states)), strict=False):
            history.adopt(loaded)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        # Counters are not worth a run, and one rank must not raise alone.
        warn(f"cannot read the skip counters ({error!r}). They start afresh.")


def metrics_of(histories: list[History]) -> dict[str, int]:
    """For a framework's loggers. Empty in a healthy run, whose logs stay as they were."""
    counts = {
        "skipped_steps": sum(history.budget.skipped for history in histories),
        "dropped_micro_batches": sum(history.budget.dropped for history in histories),
    }
    return {f"safestep/{name}": count for name, count in counts.items() if count}
