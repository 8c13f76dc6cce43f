"""Trouble with gradients that no skip cures: a huge norm, a new level, the float16 loss scale."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, Moment, Updates
from safestep.step.decision import Action
from safestep.step.faults import Cause, Fault

_STEPS_IN_A_ROW = 5
# A loss that is a sum may settle at a scale below 1, but not this far below.
_COLLAPSED_SCALE = 2.0**-10
_FIX = "Train in bfloat16 or float32."
# In the runs of benchmarks/divergence.py, no healthy norm comes near this.
HUGE_FACTOR = 1e6


class Norm(NamedTuple):
    step: int
    unclipped: float
    applied: float


class HugeGradients:
    """Finds a gradient norm that is finite, and out of all proportion to those around it."""

    def __init__(self) -> None:
        self.finding: Finding | None = None
        self._recent: collections.deque[float] = collections.deque(maxlen=64)

    def add(self, norms: list[Norm]) -> None:
        if not norms or self.finding is not None:
            return
        self._recent.extend([each.unclipped for each in norms])
        # The lowest quarter, since one huge update can make all later gradients huge.
        usual = sorted(self._recent)[len(self._recent) // 4]
        limit = HUGE_FACTOR * max(usual, 1)
        for step, unclipped, applied in norms:
            if unclipped > limit:
                self.finding = _huge_gradient(step, unclipped, usual, applied <= limit)
                return


def _huge_gradient(step: int, norm: float, usual: float, was_clipped: bool) -> Finding:
    size = f"{norm:.3g}" if norm < math.inf else "too large to compute"
    text = f"the gradient norm was {size} in step {step}, where {usual:.3g} is usual.\n  "
    if was_clipped:
        text += "It was clipped and applied. Look at that step's batch."
    else:
        text += (
            "Unless your optimizer clips it, such a step can ruin the weights, or inflate Adam's "
            "second moment so that they stop moving."
        )
    text += " With spike_factor=10, such steps are skipped."
    details = {"gradient_step": step, "norm": norm if norm < math.inf else None}
    return Finding(notices.HUGE_GRADIENT, text, details=details)


class NewLevel(Check):
    """With ``spike_factor``: gradient norms that were skipped as spikes, and stay high."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._spikes = 0

    def observe(self, moment: Moment) -> Finding | None:
        self.due_at = NEVER if moment.is_update else 0  # the next update ends a row of skips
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


class LossScale(Check):
    """A float16 run that no loss scale can rescue."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._bad_gradients = self._bad_losses = 0

    def observe(self, moment: Moment) -> Finding | None:
        self.due_at = NEVER if moment.is_update else 0  # the next update ends a row of skips
        fault, gradients = moment.decision.fault, moment.vote.gradients
        if moment.is_update:
            self._bad_gradients = self._bad_losses = 0
            return None
        scale = None if gradients is None else gradients.loss_scale()
        if scale is None:
            return None
        if fault is not None and fault.cause is Cause.LOSS and _has_sound_inputs(fault):
            self._bad_losses += 1
            if self._bad_losses < _STEPS_IN_A_ROW:
                return None
            text = (
                f"the loss itself was not finite in {self._bad_losses} float16 steps in a row, "
                "from finite inputs. That points to activations that overflow in the forward "
                f"pass, where no loss scale can help (it is {scale:g}).\n  {_FIX}"
            )
            return Finding(notices.LOSS_SCALE, text, details={"overflow": "activations"})
        is_at_floor = fault is not None and fault.cause is Cause.GRADIENT
        if not is_at_floor and moment.decision.action is not Action.OVERFLOW:
            return None
        self._bad_gradients += 1
        is_stuck = is_at_floor and self._bad_gradients >= _STEPS_IN_A_ROW
        if not is_stuck and scale > _COLLAPSED_SCALE:
            return None
        state = f"is {scale:g} and can go no lower" if is_stuck else f"has collapsed to {scale:g}"
        text = (
            f"the float16 loss scale {state}, and gradients are still not finite at step "
            f"{moment.step}. The loss is finite, so only gradients overflow.\n  {_FIX} If they are "
            "not finite there either, the backward pass itself makes a NaN."
        )
        return Finding(notices.LOSS_SCALE, text, details={"overflow": "gradients"})


def _has_sound_inputs(fault: Fault) -> bool:
    losses = fault.details.get("losses")
    return bool(losses) and not any(
        loss["non_finite_rows"] or loss["unsupervised_rows"] for loss in losses or ()
    )
