"""What a guard remembers from step to step, and keeps in checkpoints."""

from __future__ import annotations

from typing import Any

from safestep.incidents import warn
from safestep.policy import Policy
from safestep.step.budget import Budget
from safestep.step.spikes import SpikeDetector

STATE_VERSION = 1


class History:
    def __init__(self) -> None:
        self.budget = Budget()
        self.spikes = SpikeDetector()
        # False from the loading of a checkpoint, which other ranks may not have read.
        self.is_shared = True

    def count_update(self, norm: float, policy: Policy, **dropped: int) -> None:
        self.budget.count_update(**dropped)
        self.spikes.accept(norm, policy)

    def state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, **self.budget.state(), **self.spikes.state()}

    def load(self, state: dict[str, Any], is_shared: bool) -> None:
        try:
            if state["version"] != STATE_VERSION:
                raise ValueError(f"version {state['version']!r} needs a newer safestep")
            self.budget, self.spikes = Budget.from_state(state), SpikeDetector.from_state(state)
            self.is_shared = is_shared
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            # Counters are not worth a run, and one rank must not raise alone.
            warn(f"cannot read the saved skip counters ({error!r}). They start afresh.")
