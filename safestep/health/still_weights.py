"""Updates that change no weight at all."""

from __future__ import annotations

from typing import Any

import torch

from safestep.events import notices
from safestep.health.check import Check, Measurements, Moment
from safestep.health.findings import Finding
from safestep.health.replicas import learning_rates
from safestep.health.tensors import checksums, weights_of
from safestep.step.guard import Guard

_UPDATES = 16


class StillWeights(Check):
    def __init__(self) -> None:
        self.have_moved = False
        self._at_start: dict[int, int] = {}
        self._rate = 0.0

    def observe(self, moment: Moment) -> None:
        if moment.is_update and moment.updates == 1:
            self.observes_updates = False
            self._at_start = checksums(weights_of(moment.guard))

    def measure(self, moment: Moment) -> Any:
        if self.have_moved or not self._at_start:
            return None
        self.have_moved = checksums(weights_of(moment.guard)) != self._at_start
        earlier, self._rate = self._rate, _highest_rate(moment.guard)
        is_warming_up = self._rate > earlier
        # One of several optimizers may be waiting for its turn.
        is_learning = self.have_moved or any(each.have_moved for each in moment.siblings(self))
        return None if is_learning or is_warming_up or moment.updates < _UPDATES else True

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        if len(measurements) < moment.vote.voters.size:
            return None
        guard = moment.guard
        text = f"{moment.updates - 1} updates by {guard.describe()} have changed no weight."
        gradients = guard.backend.gradients()
        norm = None if gradients is None else gradients.norm()
        dtypes = {each.dtype for each in weights_of(guard).values()}
        if learning_rates(guard) and not self._rate:
            text += "\n  The learning rate is 0."
        elif gradients is not None and not guard.is_sharded() and not norm:
            text += f"\n  The gradients are {'missing' if norm is None else 'all zero'}."
        elif gradients is not None and dtypes <= {torch.bfloat16, torch.float16}:
            text += (
                f"\n  The weights have 16 bits, in which steps at a learning rate of "
                f"{self._rate:g} may round to nothing. Keep them in float32, with autocast."
            )
        return Finding(notices.STILL_WEIGHTS, text)


def _highest_rate(guard: Guard) -> float:
    return max(learning_rates(guard), default=0.0)
