"""Puts the vote before the update of a torch optimizer, with or without a ``GradScaler``."""

from __future__ import annotations

import functools
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from safestep.job import progress
from safestep.patches import patch, wrap_method
from safestep.step import clipping
from safestep.step.gradients import Gradients, total_norm
from safestep.step.outcome import Outcome, Skipped
from safestep.step.roll_call import StepAbandoned

if TYPE_CHECKING:
    from safestep.step.guard import Guard


class OptimizerGradients(Gradients):
    """The ``.grad`` of several optimizers' parameters: one bad part must stop all updates."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._parameters = [
            p for each in optimizers for g in each.param_groups for p in g["params"]
        ]
        self._gradients = [grad for p in self._parameters if (grad := p.grad) is not None]

    def by_parameter(self) -> list[tuple[Tensor, Tensor]]:
        return [(p, p.grad) for p in self._parameters if p.grad is not None]

    def norm(self) -> Tensor | None:
        known = clipping.known_norm(self._gradients)
        return total_norm(self._gradients) if known is None else known

    def discard(self, cause: str) -> None:
        # Zeros, not None: the loop's own zero_grad() decides which of the two it wants.
        for gradient in self._gradients:
            gradient.detach().zero_()


class _ScaledGradients(OptimizerGradients):
    """Under a ``GradScaler``, which looks for non-finite values itself."""

    def __init__(self, optimizer: Any, scaler: Any, needs_norm: bool) -> None:
        super().__init__([optimizer])
        self._scaler = scaler
        self._needs_norm = needs_norm
        self._state = scaler._per_optimizer_states[id(optimizer)]
        if self._state["stage"].name == "READY":
            # What scaler.step() does first. A fused optimizer unscales within its kernel.
            if getattr(optimizer, "_step_supports_amp_scaling", False):
                scaler._check_inf_per_device(optimizer)
            else:
                scaler.unscale_(optimizer)

    def norm(self) -> Tensor | None:
        scale = self._scaler._scale
        norm = super().norm() if self._needs_norm else clipping.known_norm(self._gradients)
        norm = torch.zeros_like(scale) if norm is None else norm.to(scale.device)
        if self._state["stage"].name == "READY":
            norm = norm / scale
        for found_inf in self._state["found_inf_per_device"].values():
            norm = torch.where(found_inf.to(scale.device).reshape(()) > 0, torch.inf, norm)
        return norm.reshape(())

    def can_overflow(self) -> bool:
        return self._scaler.get_scale() > 1

    def report_overflow(self) -> None:
        """The overflow may have been on another rank only."""
        for found_inf in self._state["found_inf_per_device"].values():
            found_inf.fill_(1.0)

    def discard(self, cause: str) -> None:
        super().discard(cause)
        if cause == "gradient":
            self.report_overflow()  # even below 1, a lower scale may be what it takes
        else:
            hold_scale_once(self._scaler)


def hold_scale_once(scaler: Any) -> None:
    """Make the next ``update()`` keep the scale, and its count of good steps."""

    def held_update(update: Any, new_scale: Any = None) -> None:
        undo()
        update(scaler.get_scale() if new_scale is None else new_scale)

    undo = wrap_method(scaler, "update", held_update)


class OptimizerGate:
    """Makes ``optimizer.step()`` vote. The optimizer keeps its gate, and so the guard, alive."""

    def __init__(self, guard: Guard, optimizer: Any) -> None:
        self.guard = guard
        self.optimizer = optimizer
        self._has_voted = False
        self._is_open = True
        self._shadowed = vars(optimizer).get("step")
        step = optimizer.step

        @functools.wraps(getattr(step, "__func__", step))
        def guarded_step(_: Any, *args: Any, **kwargs: Any) -> Any:
            result = self._step(step, args, kwargs)
            progress.phase = "between steps"
            return result

        # A real method, since a scheduler made later takes it apart by __func__ and __self__.
        self._installed = optimizer.step = types.MethodType(guarded_step, optimizer)
        _gates[id(optimizer)] = self
        _scaler_step.apply()
        clipping.watch_clipping(optimizer)

    def remove(self) -> None:
        self._is_open = False
        _gates.pop(id(self.optimizer), None)
        clipping.unwatch_clipping(self.optimizer)
        if vars(self.optimizer).get("step") is self._installed:
            del self.optimizer.step
            if self._shadowed is not None:
                self.optimizer.step = self._shadowed

    def scaled_step(self, scaler: Any, stepped: Any, step: Any) -> Any:
        """The scaler does not call the optimizer after an overflow, so the vote comes first."""
        if self._skips_scaled(scaler, stepped):
            return None
        self._has_voted = True
        try:
            return step()
        finally:
            self._has_voted = False

    @torch._disable_dynamo
    def _skips_scaled(self, scaler: Any, stepped: Any) -> bool:
        needs_norm = self.guard.policy.spike_factor is not None
        gradients = _ScaledGradients(stepped, scaler, needs_norm)
        try:
            outcome = self.guard.decide(gradients, self.optimizer)
        except StepAbandoned:
            scaler.update(scaler.get_scale())  # or the next step would count as unscaled already
            raise
        if outcome is Outcome.OVERFLOW:
            gradients.report_overflow()
        return outcome is Outcome.SKIP

    def _step(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._has_voted or not self._is_open:
            return step(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        if not callable(closure):
            return None if self._skips() else step(*args, **kwargs)

        # The closure makes the gradients, so the vote follows its first call.
        losses: list[Any] = []

        def voting_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            losses.append(closure(*closure_args, **closure_kwargs))
            if len(losses) > 1:
                self.guard.end_window()  # a line search may probe where it likes
            elif self._skips():
                raise Skipped
            return losses[-1]

        try:
            if args:
                return step(voting_closure, *args[1:], **kwargs)
            return step(**{**kwargs, "closure": voting_closure})
        except Skipped:
            return losses[0]

    @torch._disable_dynamo
    def _skips(self) -> bool:
        gradients = OptimizerGradients(self.guard.optimizers)
        return self.guard.decide(gradients, self.optimizer) is Outcome.SKIP


_gates: weakref.WeakValueDictionary[int, OptimizerGate] = weakref.WeakValueDictionary()


@torch._disable_dynamo
def _gate_of(stepped: Any) -> OptimizerGate | None:
    """The gate of an optimizer, or of the one that it wraps and shares its groups with."""
    groups = getattr(stepped, "param_groups", None)
    inner = (gate for gate in _gates.values() if gate.optimizer.param_groups is groups)
    return _gates.get(id(stepped)) or next(inner, None)


@patch("torch.amp.grad_scaler", "GradScaler.step", "Votes also when the scaler skips a step.")
def _scaler_step(wrapped: Any, scaler: Any, args: Any, kwargs: Any) -> Any:
    stepped = args[0] if args else kwargs.get("optimizer")
    if not scaler.is_enabled() or scaler._scale is None or (gate := _gate_of(stepped)) is None:
        return wrapped(*args, **kwargs)
    return gate.scaled_step(scaler, stepped, lambda: wrapped(*args, **kwargs))
