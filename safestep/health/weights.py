"""Weights that an update has made non-finite, from finite gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from safestep import job
from safestep.diagnostics import quietly
from safestep.events import is_silenced, notices
from safestep.health.check import NEVER, Check, Finding, Moment, Updates
from safestep.health.tensors import named_parameters, read, weights_of
from safestep.step.guard import Guard
from safestep.text import one_line

_AFTER_AN_UPDATE = (
    "Look at the learning rate, the optimizer's settings and state, and any code that writes to "
    "the weights."
)
_AFTER_A_SKIP = (
    "Other code has written to them. If that is a wrapper around the optimizer, pass the wrapper "
    "to safestep.protect(), so that it is skipped too."
)


class RuinedWeights:
    """In a script that never asked, training and saves go on with weights that are not finite."""

    are_in_use = False


class NonFiniteWeights(Check):
    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        # The parameters that were finite before an update. A mask may hold -inf by design.
        self._were_finite: set[int] = set()
        # Those of them that held huge values then, as a mask of finfo.min does.
        self._were_huge: set[int] = set()
        # How many updates there had been when the weights were last seen to be finite.
        self._updates_checked = 0
        # The first skipped step since then, if no update came before it.
        self._skipped_step: int | None = None
        # The first step since then that was applied with non-finite gradients.
        self._faulty_step: int | None = None

    def observe(self, moment: Moment) -> Finding | None:
        if not moment.is_update:
            # Code around the optimizer may still use the bad gradients.
            if moment.updates and self._skipped_step is None:
                self._skipped_step = moment.step
            return None
        self.due_at = NEVER
        if moment.decision.overrun and self._faulty_step is None:
            self._faulty_step = moment.step
        if moment.updates > 1:
            return None
        weights = weights_of(moment.guard)
        self._note_state(weights, _sums_of(weights))
        advice = _float16_advice(moment.guard)
        text = f"the first update is likely to make weights non-finite. {advice}"
        return Finding(notices.FLOAT16_ADAM, text) if advice else None

    def find(self, guard: Guard) -> str | None:
        """Say what is ruined, if anything is. It reads from the device."""
        may_have_changed = self._has_new_updates() or self._skipped_step is not None
        if may_have_changed and not is_silenced(notices.NON_FINITE_WEIGHTS):
            with quietly():
                return self._find(guard)
        return None

    def _has_new_updates(self) -> bool:
        return self.updates.count > self._updates_checked

    def _note_state(self, weights: dict[int, Tensor], sums: dict[int, float]) -> None:
        self._were_finite = weights.keys() - _count_non_finite(weights, sums).keys()
        self._were_huge = {key for key in self._were_finite if _is_huge(sums[key], weights[key])}

    def _find(self, guard: Guard) -> str | None:
        weights = weights_of(guard)
        sums = _sums_of(weights)
        watched = {key: each for key, each in weights.items() if key in self._were_finite}
        ruined = _count_non_finite(watched, sums)
        if not ruined or _are_masked(watched, self._were_huge):
            self._note_state(weights, sums)
            self._updates_checked = self.updates.count
            self._skipped_step = self._faulty_step = None
            return None
        total = sum(values.numel() for values in weights.values())
        shard = f" in rank {job.rank()}'s shard" if guard.is_sharded() else ""
        names = [name for name, each in named_parameters(guard).items() if id(each) in ruined]
        first = f", first in {one_line(names[0])}" if names else ""
        if self._faulty_step is not None:
            when = f"step {self._faulty_step}, which was applied when the skip budget was spent"
            advice = "The incident log has the cause of each skip before it."
        elif self._has_new_updates():
            when = f"the update of step {self.updates.last_step}, whose gradients were finite"
            advice = _float16_advice(guard) or _AFTER_AN_UPDATE
        else:
            when = f"step {self._skipped_step}, which {guard.backend.name} skipped"
            advice = _AFTER_A_SKIP
        return (
            f"{sum(ruined.values())} of {total} weights{shard} are not finite after {when}{first}."
            f"\n  {advice}"
        )


def _sums_of(weights: dict[int, Tensor]) -> dict[int, float]:
    return read({key: values.sum() for key, values in weights.items()})


def _is_huge(number: float, values: Tensor) -> bool:
    return not abs(number) <= math.sqrt(torch.finfo(values.dtype).max)


def _count_non_finite(weights: dict[int, Tensor], sums: dict[int, float]) -> dict[int, int]:
    """A sum needs no memory, but may overflow, so it only picks the suspects."""
    suspects = {key: each for key, each in weights.items() if not math.isfinite(sums[key])}
    counts = {key: each.numel() - int(each.isfinite().sum()) for key, each in suspects.items()}
    return {key: count for key, count in counts.items() if count}


def _are_masked(weights: dict[int, Tensor], were_huge: set[int]) -> bool:
    """Whether there are only infinities among ordinary weights, as when a logit is pruned.

    An update that overflows leaves NaNs, huge values or nothing finite beside them.
    """
    has_finite = False
    for key, values in weights.items():
        # A NaN becomes an infinity, and an infinity 0.
        largest = float(values.nan_to_num(math.inf, 0.0, 0.0).abs_().max()) if values.numel() else 0
        if math.isinf(largest) or (key not in were_huge and _is_huge(largest, values)):
            return False
        has_finite |= bool(largest)
    return has_finite


def _float16_advice(guard: Guard) -> str | None:
    optimizer: Any = getattr(guard.backend, "optimizer", None)
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return None
    stepping_class = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    if not stepping_class.__module__.startswith("torch."):
        return None  # a step of its own may compute in float32, as the fused kernel does
    for group in optimizer.param_groups:
        is_lost = not group.get("fused") and not torch.tensor(float(group["eps"])).half()
        if is_lost and any(p.dtype == torch.float16 and p.requires_grad for p in group["params"]):
            return (
                f"The weights are float16, where {guard.backend.name}'s eps={group['eps']:g} "
                "rounds to 0. Load them in bfloat16 or float32."
            )
    return None
