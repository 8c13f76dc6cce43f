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

# The kinds of autograd nodes.
_UNSCALED = ("Neg", "ToCopy", "Clone", "View", "Squeeze")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", *_UNSCALED)
_ELEMENTWISE_LOSSES = ("Pow", "Abs", "LogSigmoid", "Softplus")
_MOST_TERMS = 16
# In at::Reduction, which the autograd nodes of torch's loss functions save.
_NO_REDUCTION, _MEAN = 0, 1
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
                counts = (int(each) for each in self._label_counts)
                means = (_whole(weight * count) for count in counts if count > job.world_size())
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
    """The nodes whose results the loss combines by plain arithmetic, or the mean of one number."""
    waiting, seen = [(root, 0)], set()
    while waiting:
        node, output = waiting.pop()
        if node is None or (node, output) in seen:
            continue
        seen.add((node, output))
        kind = _kind_of(node)
        if kind in _ARITHMETIC or (
            kind == "Mean" and not getattr(node, "_saved_self_sym_sizes", 1)
        ):
            waiting += node.next_functions
        elif kind == "_DDPSink":  # it passes each of the model's outputs through
            waiting += node.next_functions[output : output + 1]
        else:
            yield node


def _is_mean(node: Any) -> bool:
    """Not a ``mean()`` of any values, which the script may have scaled already."""
    if _kind_of(node) != "Mean":
        return getattr(node, "_saved_reduction", None) == _MEAN
    node = node.next_functions[0][0]
    while _kind_of(node) in _UNSCALED:
        node = node.next_functions[0][0]
    is_unreduced = getattr(node, "_saved_reduction", None) == _NO_REDUCTION
    return is_unreduced or _kind_of(node) in _ELEMENTWISE_LOSSES


def _kind_of(node: Any) -> str:
    return node.name().partition("Backward")[0]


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
