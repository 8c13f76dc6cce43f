"""A loss for a rank that has none, so that it can still take part in the backward pass."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_MARKS_OF_SHARDING = ("ds_id", "_fsdp_flattened", "_local_tensor")  # ZeRO-3, FSDP1, FSDP2


def zero_loss(model: nn.Module, device: torch.device, order: list[Tensor] | None = None) -> Tensor:
    """Zero, with a zero gradient for each parameter that DDP or ZeRO would wait for.

    With ``order``, just those parameters get one, and in that order.
    """
    _forget_unreduced_gradients(model)
    sparse = {id(module.weight) for module in model.modules() if _has_sparse_gradient(module)}
    loss = torch.zeros((), device=device, requires_grad=True) * 0
    for parameter in model.parameters() if order is None else reversed(order):
        # A sharded parameter is awaited only if it was gathered for this pass.
        is_sharded = any(hasattr(parameter, mark) for mark in _MARKS_OF_SHARDING)
        if parameter.requires_grad and not is_sharded:
            # Selecting nothing reaches the parameter in the graph, and reads none of its values.
            if id(parameter) in sparse:
                nothing = parameter.new_empty(0, dtype=torch.long)
                selected = nn.functional.embedding(nothing, parameter, sparse=True)
            else:
                selected = parameter.flatten()[:0]
            loss = loss + selected.sum().to(device)
    return loss


def _forget_unreduced_gradients(model: nn.Module) -> None:
    """FSDP1 fails if the last backward pass misses what it accumulated under ``no_sync``."""
    for module in model.modules():
        if (flat := vars(module).get("_handle")) and hasattr(flat, "flat_param"):
            for parameter in (flat.flat_param, *(getattr(flat.flat_param, "_params", None) or ())):
                parameter.grad = None
            flat.flat_param._post_backward_called = False


def _has_sparse_gradient(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
