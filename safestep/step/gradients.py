"""One rank's gradients at the moment of the vote, wherever a back end keeps them."""

from __future__ import annotations

import abc
import operator
from typing import Any, Protocol

import torch
from torch import Tensor

# Each gradient's norm and that norm's order, by the gradient's id.
Measured = dict[int, tuple[Tensor, float]]
_gradient_of_pair = operator.itemgetter(1)
_kind_of = operator.attrgetter("__class__", "layout", "requires_grad")
_PLAIN = {(Tensor, torch.strided, False)}


class Skipped(BaseException):
    """Leaves an optimizer's step from a vote within it, before the update."""


class Trial(Protocol):
    """A run of the optimizer's step on non-finite gradients, which can be undone."""

    has_updated: bool

    def is_possible(self) -> bool: ...

    def run(self) -> bool:
        """Returns whether the weights and the optimizer's state have stayed finite."""

    def undo(self) -> None: ...


class Gradients(abc.ABC):
    """What the guard needs from a back end. One object serves one vote."""

    # Under a loss scaler, each optimizer's overflow is its own affair.
    is_scaled = False
    # Set once the update has used them, when their values no longer matter.
    is_spent = False
    # Set where the optimizer may deal with non-finite gradients itself.
    trial: Trial | None = None

    @abc.abstractmethod
    def by_parameter(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter, with a tensor whose norm is that of this rank's part of its gradient."""

    @abc.abstractmethod
    def discard(self) -> None:
        """End the step without an update, and leave nothing behind for the next one."""

    def norm(self) -> Tensor | None:
        """A scalar on the device: not finite if a gradient is not. It is free of loss scaling."""
        return total_norm(list(map(_gradient_of_pair, self.by_parameter())))

    def can_overflow(self) -> bool:
        """Whether a loss scaler explains non-finite gradients, and can mend them by backing off."""
        return False

    def is_skipped_by_stock(self) -> bool:
        """For non-finite gradients: whether the back end would leave the step out by itself."""
        return False

    def has_finite_elements(self) -> bool:
        """A norm may overflow where no element does. It reads from the device."""
        gradients = [local_values(gradient) for _, gradient in self.by_parameter()]
        return all(each.isfinite().all() for each in gradients)

    def loss_scale(self) -> float | None:
        """``None`` outside float16. It may read from the device."""
        return None

    def norm_before_clipping(self, measured: Measured) -> Tensor | None:
        """The norm from what clipping measured, if that was the 2-norm of every gradient."""
        found = [measured.get(id(gradient)) for _, gradient in self.by_parameter()]
        norms = [local_values(each[0]) for each in found if each is not None and each[1] == 2]
        return combined_norm(norms) if len(norms) == len(found) else None

    def non_finite_parameters(self, measured: Measured) -> tuple[list[Tensor], list[Tensor]]:
        """All of them, and those that were so before clipping. It reads from the device."""
        pairs = [pair for pair in self.by_parameter() if not local_values(pair[1]).isfinite().all()]
        # Clipping spreads one NaN to every gradient, but its norms still show where that arose.
        sources = [p for p, g in pairs if id(g) in measured and not _is_finite(measured[id(g)][0])]
        return [parameter for parameter, _ in pairs], sources


def total_norm(gradients: list[Tensor]) -> Tensor | None:
    """The 2-norm of this rank's part of ``gradients``, in one fused pass."""
    if not gradients:
        return None
    if set(map(_kind_of, gradients)) != _PLAIN:
        gradients = [local_values(each).detach() for each in gradients]
    groups = torch._C._group_tensors_by_device_and_dtype([gradients], False)  # type: ignore[list-item]
    if len(groups) == 1:
        return _norm_of_group(gradients)
    return combined_norm([_norm_of_group(tensors) for (tensors,), _ in groups.values()])


def combined_norm(norms: list[Tensor]) -> Tensor | None:
    if len(norms) <= 1:
        return norms[0] if norms else None
    return torch.linalg.vector_norm(torch.stack([n.to(norms[0].device).float() for n in norms]))


def local_values(tensor: Tensor) -> Tensor:
    """The dense values that this rank holds of a DTensor or a sparse one. No communication."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.layout is torch.strided:
        return tensor
    if tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor._values() if tensor.is_sparse else tensor.values()


def _is_finite(norm: Tensor) -> bool:
    return bool(local_values(norm).isfinite())


def _norm_of_group(tensors: Any) -> Tensor:
    norms: Any
    if tensors[0].dtype != torch.float16:
        norms = torch._foreach_norm(tensors)
    else:  # the norm of finite float16 values can pass 65504
        try:
            norms = torch._foreach_norm(tensors, 2, dtype=torch.float32)
        except TypeError:  # no dtype before torch 2.4
            norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in tensors]
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
