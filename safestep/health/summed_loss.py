"""A loss that is a mean within each micro-batch, and is then summed over the micro-batches.

The weight of a mean in the loss is the gradient that reaches it, so the first step's backward
passes measure it, however the script has divided or multiplied the loss.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from safestep import job
from safestep.diagnostics import quietly
from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, Moment
from safestep.runtime import runtime
from safestep.step.guard import Adapter

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "ToCopy", "Clone", "View", "Squeeze")
_MOST_TERMS = 16
# In at::Reduction, which the autograd nodes of torch's loss functions save.
_MEAN = 1
# Gradients may be bfloat16.
_TOLERANCE = 2**-7


class _MicroBatchLoss:
    """Listens to one backward pass. It keeps only scalars, and changes no gradient."""

    def __init__(self, loss: Tensor, labels: Tensor | None) -> None:
        nodes: list[Any] = [loss.grad_fn, *_terms_of(loss.grad_fn)]
        self._are_means = list(map(_is_mean, nodes[1:]))
        self._gradients: dict[int, Tensor] = {}
        # A causal model leaves out the first label of each row.
        shifts = [] if labels is None else [labels, labels[..., 1:]]
        self._label_counts = [each.ne(-100).sum() for each in shifts]
        for place, node in enumerate(nodes if len(nodes) <= _MOST_TERMS else ()):
            node.register_prehook(functools.partial(self._note, place))

    def full_weight(self) -> int | None:
        """1, or the number of ranks, if that is the weight of this micro-batch's mean loss."""
        if len(self._gradients) <= len(self._are_means):
            return None
        scale = float(self._gradients[0])  # a GradScaler's
        weights = [0.0]
        for place, is_mean in enumerate(self._are_means, 1):
            weight = abs(float(self._gradients[place]) / scale) if scale else 0.0
            if not is_mean:
                # Any other term may have been divided by the labels of the whole step.
                means = (_whole(weight * int(count)) for count in self._label_counts)
                if not (weight := next(filter(None, means), 0)):
                    return None
            weights.append(weight)
        return _whole(max(weights))

    def _note(self, place: int, gradients: tuple[Tensor | None, ...]) -> None:
        if gradients and gradients[0] is not None and gradients[0].numel() == 1:
            self._gradients[place] = gradients[0].detach().clone()


def _whole(weight: float) -> int | None:
    """Trainer multiplies by the number of ranks a loss that it takes for a share of them all."""
    wholes = 1, job.world_size()
    return next((each for each in wholes if math.isclose(weight, each, rel_tol=_TOLERANCE)), None)


def _terms_of(root: Any) -> Iterator[Any]:
    """The nodes whose results the loss combines by plain arithmetic."""
    waiting, seen = [(root, 0)], set()
    while waiting:
        node, output = waiting.pop()
        if node is None or (node, output) in seen:
            continue
        seen.add((node, output))
        kind = node.name().partition("Backward")[0]
        if kind in _ARITHMETIC:
            waiting += node.next_functions
        elif kind == "_DDPSink":  # it passes each of the model's outputs through
            waiting += node.next_functions[output : output + 1]
        else:
            yield node


def _is_mean(node: Any) -> bool:
    return node.name() == "MeanBackward0" or getattr(node, "_saved_reduction", None) == _MEAN


class _FirstLosses(weakref.WeakKeyDictionary[Adapter, list[_MicroBatchLoss]]):
    """Those of each framework's first step."""


def weigh(adapter: Adapter, loss: Tensor, labels: Tensor | None) -> None:
    """Call it before each backward pass of the first step, if nothing will divide ``loss``."""
    with quietly():
        if isinstance(loss, Tensor) and loss.grad_fn is not None and loss.numel() == 1:
            runtime[_FirstLosses].setdefault(adapter, []).append(_MicroBatchLoss(loss, labels))


class SummedLoss(Check):
    def observe(self, moment: Moment) -> Finding | None:
        self.due_at = NEVER
        losses = runtime[_FirstLosses].pop(moment.guard.adapter, [])
        if len(losses) < 2 or not moment.is_reporter:
            return None
        weights = {each.full_weight() for each in losses}
        if len(weights) > 1 or (weight := weights.pop()) is None:
            return None
        text = (
            f"Trainer sums the mean losses of the {len(losses)} micro-batches of a step, so the "
            f"loss and the gradients are {len(losses) * weight} times too large. It expects a loss "
            "that is divided by num_items_in_batch, and this one is not.\n  Sum the loss and "
            "divide it by num_items_in_batch. Or, if you pass no compute_loss_func, set "
            "trainer.model_accepts_loss_kwargs = False, and Trainer averages."
        )
        return Finding(notices.SUMMED_LOSS, text)
