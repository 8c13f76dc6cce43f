"""Runs that diverge: a rising loss, a rising gradient norm, or a collapsing float16 loss scale."""

from __future__ import annotations

import collections
import math
import statistics

from torch import Tensor

from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, Moment, Updates
from safestep.health.tensors import read
from safestep.step.decision import Action
from safestep.step.faults import Cause, Fault

_READ_EVERY = 32
_MOST_MICRO_BATCHES = 256
# A level is the median loss of so many steps. The spans below are counted in levels.
_LEVEL_STEPS = 8
_BEST_SPAN, _LASTING_SPAN, _RUNAWAY_SPAN = 4, 8, 2
_RUNAWAY_FACTOR = 1000
# After so long this far above the first level, what was learnt is lost, even if the loss falls.
_LOST_FACTOR = 4
# A loss that starts below this, as a KL term does, is expected to rise.
_NEARLY_ZERO = 1e-3
# Without labels it may be reinforcement learning, or a term whose weight is being raised.
_FACTOR_WITH_LABELS, _FACTOR_WITHOUT = 2, 10

_STEPS_IN_A_ROW = 5
# A loss that is a sum may settle at a scale below 1, but not this far below.
_COLLAPSED_SCALE = 2.0**-10
_FIX = "Train in bfloat16 or float32."


class Trend:
    """From the steps' losses to a verdict. It knows nothing of tensors or ranks."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._best = math.inf
        self._levels: collections.deque[float] = collections.deque(
            maxlen=_BEST_SPAN + _LASTING_SPAN
        )

    def add(self, losses: list[float]) -> None:
        for start in range(0, len(losses), _LEVEL_STEPS):
            level = statistics.median(losses[start : start + _LEVEL_STEPS])
            self._first = level if self._first is None else self._first
            self._levels.append(level)
            if len(self._levels) == self._levels.maxlen:
                self._best = min(self._best, max(list(self._levels)[:_BEST_SPAN]))

    def departure(self, factor: float) -> tuple[float, float, int] | None:
        """The earlier level, the present one, and for how many steps it has been too high."""
        levels, first = list(self._levels), self._first
        if first is None:
            return None
        if min(levels[-_RUNAWAY_SPAN:]) > _RUNAWAY_FACTOR * max(first, _NEARLY_ZERO):
            return first, levels[-1], _RUNAWAY_SPAN * _LEVEL_STEPS
        # It must also have lost half of what it had gained: near 0, any noise is a large factor.
        limit = max(factor * self._best, (first + self._best) / 2)
        lasting = levels[-_LASTING_SPAN:]
        is_recovering = lasting[-1] < 0.8 * statistics.median(lasting[: _LASTING_SPAN // 2])
        is_recovering &= min(lasting) <= _LOST_FACTOR * first
        if min(lasting) > limit and first >= _NEARLY_ZERO and not is_recovering:
            return self._best, levels[-1], _LASTING_SPAN * _LEVEL_STEPS
        return None


class Divergence(Check):
    """A finite loss that has left its earlier level for good. It uses the reporting rank's losses.

    They wait on the device, and are read together.
    """

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self.has_losses = False
        self._unread: list[list[Tensor]] = []
        self._trend = Trend()
        self._micro_batches = 0
        self._is_off = False

    def observe(self, moment: Moment) -> Finding | None:
        losses = moment.vote.step.losses
        if self._is_off:
            self.due_at = NEVER
        if self._is_off or not (losses and moment.is_reporter and moment.is_update):
            return None
        values = []
        for loss in losses[:_MOST_MICRO_BATCHES]:
            if loss.value is not None and not loss.dropped:
                values.append(loss.value)
        if not values:
            return None
        self.has_losses = True
        self._unread.append(values)
        if len(self._unread) < _READ_EVERY:
            return None
        self._read()
        factor: float = _FACTOR_WITH_LABELS if losses[0].batch.has_labels() else _FACTOR_WITHOUT
        if any(each.has_losses for each in moment.siblings(self)):
            factor = math.inf  # adversaries' losses rise and fall by design
        if self._is_off or not (departure := self._trend.departure(factor)):
            return None
        self._is_off = True
        earlier, now, steps = departure
        text = (
            f"the loss has left its earlier level of {earlier:.3g}: it is {now:.3g} at step "
            f"{moment.step}, and has been far too high for {steps} steps or more.\n"
            "  Unless the data or the objective has changed, go back to a checkpoint from before "
            "the rise, with a lower learning rate or with gradient clipping."
        )
        return Finding(notices.DIVERGENCE, text, details={"earlier_loss": earlier, "loss": now})

    def _read(self) -> None:
        steps, self._unread = self._unread, []
        values = read({(i, j): v for i, step in enumerate(steps) for j, v in enumerate(step)})
        totals = [sum(values[i, j] for j in range(len(step))) for i, step in enumerate(steps)]
        totals = list(filter(math.isfinite, totals))  # an empty batch's is not
        # Where a loss can be negative, its ratios mean nothing.
        self._is_off = min(totals, default=0) < 0
        micro_batches = statistics.mode(map(len, steps))
        if micro_batches != self._micro_batches:
            self._trend, self._micro_batches = Trend(), micro_batches
        self._trend.add(totals)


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
