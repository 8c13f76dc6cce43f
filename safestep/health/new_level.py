"""With ``spike_factor``: gradient norms that were skipped as spikes, and have come to stay."""

from __future__ import annotations

from safestep.events import notices
from safestep.health.check import Check, Moment
from safestep.health.findings import Finding
from safestep.step.faults import Cause


class NewLevel(Check):
    def __init__(self) -> None:
        self._spikes = 0

    def observe(self, moment: Moment) -> Finding | None:
        self.observes_updates = not moment.is_update
        fault = moment.decision.fault
        if fault is not None and fault.cause is Cause.SPIKE:
            self._spikes += 1
        if not (self._spikes and moment.is_update):
            return None
        spikes, self._spikes = self._spikes, 0
        # The detector forgets its history when it accepts a new level.
        norms = moment.guard.history.spikes.state()["norms"]
        if len(norms) != 1:
            return None
        text = (
            f"the gradient norm is still high at step {moment.step} ({norms[0]:.3g}), after "
            f"{spikes} skipped as spikes. That is a new level, so steps are applied again.\n"
            "  If the loss is rising too, the run is diverging."
        )
        return Finding(notices.NEW_LEVEL, text)
