"""Gradients under a ``GradScaler``, which looks for non-finite values itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safestep.backends.optimizers import OptimizerGradients, parameters_of
from safestep.patches import wrap_method

# Below this the scale's inverse is infinite, and the scaler itself makes every gradient so.
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class ScaledGradients(OptimizerGradients):
    is_scaled = True

    def __init__(self, optimizer: Any, scaler: Any, needs_norm: bool) -> None:
        super().__init__(parameters_of(optimizer))
        self._scaler = scaler
        self._state = scaler._per_optimizer_states[id(optimizer)]
        # The script may have edited gradients that it unscaled itself.
        self._needs_norm = needs_norm or self._state["stage"].name != "READY"
        if self._state["stage"].name == "READY":
            # What scaler.step() does first. A fused optimizer unscales within its kernel.
            if getattr(optimizer, "_step_supports_amp_scaling", False):
                scaler._check_inf_per_device(optimizer)
            else:
                scaler.unscale_(optimizer)

    def norm(self) -> Tensor | None:
        scale = self._scaler._scale
        norm = super().norm() if self._needs_norm else None
        norm = torch.zeros_like(scale) if norm is None else norm.to(scale.device)
        if self._state["stage"].name == "READY":
            norm = norm / scale
        for found_inf in self._flags():
            norm = torch.where(found_inf.to(scale.device).reshape(()) > 0, torch.inf, norm)
        return norm.reshape(())

    def can_overflow(self) -> bool:
        return self.is_skipped_by_stock() and self._scaler.get_scale() > SMALLEST_SCALE

    def is_skipped_by_stock(self) -> bool:
        return any(map(bool, self._flags()))

    def has_finite_elements(self) -> bool:
        return not self.is_skipped_by_stock() and super().has_finite_elements()

    def loss_scale(self) -> float:
        return self._scaler.get_scale()

    def report_overflow(self) -> None:
        """The overflow may have been on another rank only."""
        for found_inf in self._flags():
            found_inf.fill_(1.0)

    def discard(self) -> None:
        super().discard()
        hold_scale_once(self._scaler)

    def _flags(self) -> list[Tensor]:
        return list(self._state["found_inf_per_device"].values())


def hold_scale_once(scaler: Any) -> None:
    """Make the next ``update()`` keep the scale, and its count of good steps."""

    def held_update(update: Any, new_scale: Any = None) -> None:
        undo()
        update(scaler.get_scale() if new_scale is None else new_scale)

    undo = wrap_method(scaler, "update", held_update)
