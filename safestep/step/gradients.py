"""One rank's gradients at the moment of the vote, wherever a back end keeps them."""

from __future__ import annotations

import abc
from typing import Any

import torch
from torch import Tensor


class Gradients(abc.ABC):
    """What the guard needs from a back end. One object serves one vote."""

    @abc.abstractmethod
    def by_parameter(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter, with a tensor whose norm is that of this rank's part of its gradient."""

    @abc.abstractmethod
    def discard(self, cause: str) -> None:
        """End the step without an update, and leave nothing behind for the next one."""

    def norm(self) -> Tensor | None:
        """A scalar on the device: not finite if a gradient is not. It is free of loss scaling."""
        return total_norm([gradient for _, gradient in self.by_parameter()])

    def can_overflow(self) -> bool:
        """Whether a loss scaler explains non-finite gradients, and can mend them by backing off."""
        return False

    def non_finite_parameters(self) -> list[Tensor]:
        """Reads from the device, so only for after a bad vote."""
        pairs = self.by_parameter()
        return [p for p, gradient in pairs if not local_values(gradient).isfinite().all()]


def total_norm(gradients: list[Tensor]) -> Tensor | None:
    """The 2-norm of this rank's part of ``gradients``, in one fused pass."""
    if not gradients:
        return None
    if not all(type(g) is Tensor and not (g.is_sparse or g.requires_grad) for g in gradients):
        gradients = [local_values(gradient).detach() for gradient in gradients]
    groups = torch._C._group_tensors_by_device_and_dtype([gradients], False)  # type: ignore[list-item]
    return combined_norm([_norm_of_group(tensors) for (tensors,), _ in groups.values()])


def combined_norm(norms: list[Tensor]) -> Tensor | None:
    if len(norms) <= 1:
        return norms[0] if norms else None
    return torch.linalg.vector_norm(torch.stack([n.to(norms[0].device).float() for n in norms]))


def local_values(tensor: Tensor) -> Tensor:
    """The dense values that this rank holds of a DTensor or a sparse one. No communication."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor._values() if tensor.is_sparse else tensor


def _norm_of_group(tensors: Any) -> Tensor:
    norms: Any
    if tensors[0].dtype != torch.float16:
        norms = torch._foreach_norm(tensors)
    else:  # the norm of finite float16 values can pass 65504
        try:
            norms = torch._foreach_norm(tensors, 2, dtype=torch.float32)
        except TypeError:  # no dtype before torch 2.4
            norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in tensors]
    return torch.linalg.vector_norm(torch.stack(norms))
