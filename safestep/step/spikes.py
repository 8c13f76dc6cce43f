"""Tells a spike in the gradient norm from its ordinary noise, and from a lasting change."""

from __future__ import annotations

import statistics
from collections import deque
from typing import Any

from safestep.policy import Policy

HISTORY_STEPS = 50
WARM_UP_STEPS = 20
MOST_SPIKES_IN_A_ROW = 3


class SpikeDetector:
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
        if policy.spike_factor is None:
            return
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
