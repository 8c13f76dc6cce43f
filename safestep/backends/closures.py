"""An optimizer's step that is given a closure, which makes the gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safestep.backends.optimizers import OptimizerBackend
from safestep.patches import disable_dynamo
from safestep.runtime import runtime
from safestep.step.buffers import BufferSnapshot
from safestep.step.decision import Action
from safestep.step.ending import vote_on_step
from safestep.step.faults import Cause
from safestep.step.gradients import Skipped, total_norm
from safestep.step.guard import Guard
from safestep.step.model import GuardedModel, ThisThread

# Up to this size, weights are copied on suspicion, until a step has shown how the closure is used.
_MOST_COPIED_BYTES = 64 * 2**20


class ClosureStep:
    """The vote follows the closure's first call.

    LBFGS and SAM move the weights between calls, and a line search may probe where it likes. So
    their steps run to the end, and are undone if the weights are then not finite.
    """

    def __init__(
        self, guard: Guard, backend: OptimizerBackend, closure: Callable[..., Any]
    ) -> None:
        self._guard = guard
        self._backend = backend
        self._closure = closure
        self._parameters = backend.parameters()
        self._version = self._parameters[0]._version if self._parameters else 0
        self._results: list[Any] = []
        self._is_counted = False
        self._undo: Callable[[], None] | None = None
        early = backend.moves_weights_early
        if early or (early is None and _size_of(self._parameters) <= _MOST_COPIED_BYTES):
            self._undo = _saved(backend.optimizer, self._parameters, guard.models)

    def run(self, step: Callable[[Callable[..., Any]], Any]) -> Any:
        try:
            result = step(self._call)
            if len(self._results) > 1 or (self._results and self._backend.moves_weights_early):
                self._vote_on_weights()
        except Skipped:
            return self._results[0]
        self._backend.moves_weights_early = bool(self._backend.moves_weights_early)
        return result

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        is_known = bool(self._backend.moves_weights_early)
        has_moved = bool(self._parameters) and self._parameters[0]._version != self._version
        if self._results or has_moved:
            self._backend.moves_weights_early = True
        if self._results:
            self._guard.abandon()  # the previous call's loss was only a probe
        with runtime[ThisThread].updating(False):  # the closure may step optimizers of its own
            self._results.append(self._closure(*args, **kwargs))
        if len(self._results) == 1:
            self._is_counted = not (is_known or has_moved)
            self._vote(is_final=self._is_counted)
        return self._results[-1]

    @disable_dynamo
    def _vote_on_weights(self) -> None:
        guard = self._guard
        guard.step.losses, guard.step.checked = [], []
        norm = total_norm([parameter.detach() for parameter in self._parameters])
        if norm is not None and not norm.isfinite():
            what = "a later call of the closure made the weights non-finite"
            cause = Cause.RUINED_WEIGHTS if self._undo is None else Cause.GRADIENT
            guard.models[0].open_forward().notes.append((cause, what))
        self._vote(is_final=not self._is_counted, looks_at_gradients=False)

    @disable_dynamo
    def _vote(self, is_final: bool, looks_at_gradients: bool = True) -> None:
        self._guard.update_plan()
        gradients = self._backend.gradients()
        gradients.is_spent = not looks_at_gradients
        is_kept = False
        try:
            is_kept = vote_on_step(self._guard, gradients, is_final) is not Action.SKIP
        finally:
            if not is_kept and self._undo is not None and self._backend.moves_weights_early:
                self._undo()
        if not is_kept:
            raise Skipped


def _size_of(parameters: list[Tensor]) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in parameters)


def _saved(
    optimizer: Any, parameters: list[Tensor], models: list[GuardedModel]
) -> Callable[[], None]:
    buffers = [BufferSnapshot(each.module) for each in models if each.module is not None]
    for snapshot in buffers:
        snapshot.save()
    weights = [parameter.detach().clone() for parameter in parameters]
    state = getattr(optimizer, "state", {})
    # LBFGS edits its lists, but never the many large tensors in them.
    saved = {
        key: {n: v.clone() if isinstance(v, Tensor) else copy.copy(v) for n, v in each.items()}
        for key, each in state.items()
        if isinstance(each, dict)
    }

    def undo() -> None:
        with torch.no_grad():
            for parameter, weight in zip(parameters, weights, strict=True):
                parameter.copy_(weight)
        for key in [key for key, each in state.items() if isinstance(each, dict)]:
            del state[key]
        state.update(saved)
        for snapshot in buffers:
            snapshot.restore()

    return undo
