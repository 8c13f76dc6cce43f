"""A float16 run that no loss scale can rescue."""

from __future__ import annotations

from safestep.events import notices
from safestep.health.check import Check, Moment
from safestep.health.findings import Finding
from safestep.step.decision import Action
from safestep.step.faults import Cause, Fault

_STEPS_IN_A_ROW = 5
# A loss that is a sum may settle at a scale below 1, but not this far below.
_COLLAPSED_SCALE = 2.0**-10
_FIX = "Train in bfloat16 or float32."


class LossScale(Check):
    def __init__(self) -> None:
        self._bad_gradients = self._bad_losses = 0

    def observe(self, moment: Moment) -> Finding | None:
        self.observes_updates = not moment.is_update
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
