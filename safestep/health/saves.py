"""Keeps a script's own saves from writing ruined weights over a good checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep.diagnostics import quietly
from safestep.health.tensors import local_part, weights_of
from safestep.step.owners import owners
from safestep.trees import has_type, leaves_of

_MOST_NODES = 2**16


@torch._disable_dynamo
def check_saved_weights(saved: Any) -> bool:
    """Whether ``saved`` holds a guarded model's weights. Raises if they must not be saved."""
    guards, concerned = owners.guards_here(), []
    with quietly():
        addresses = set(_addresses_in(saved)) if guards else set()
        for guard in guards if addresses else ():
            if any(each.data_ptr() in addresses for each in weights_of(guard).values()):
                concerned.append(guard)
    for guard in concerned:
        guard.observer.before_save(guard)
    return bool(concerned)


def _addresses_in(saved: Any) -> Iterator[int]:
    for leaf in leaves_of(saved, _MOST_NODES):
        for each in leaf.value.parameters() if has_type(leaf.value, nn.Module) else [leaf.value]:
            is_dense = has_type(each, Tensor) and not each.is_nested
            if is_dense and (values := local_part(each)) is not None:
                yield values.data_ptr()
