"""Keeps a script's own saves from writing ruined weights over a good checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep.diagnostics import quietly
from safestep.health.tensors import local_part, weights_of
from safestep.patches import Patch
from safestep.recovery.saving.torch_save import saving_file
from safestep.step.owners import owners
from safestep.trees import has_type, leaves_of

_MOST_NODES = 2**16


class _ExportedPatch(Patch):
    def _wrap(self, owner: Any, original: Any) -> Any:
        wrapper = super()._wrap(owner, original)
        wrapper.__module__ = self.module  # where pickle finds it, as for a saving process
        return wrapper


@torch._disable_dynamo
def _save(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    saved, file = args[0] if args else kwargs.get("obj"), args[1] if args[1:] else kwargs.get("f")
    with saving_file(saved, file, has_weights=_check(saved)):
        return wrapped(*args, **kwargs)


def _save_pretrained(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    _check(model)
    return wrapped(*args, **kwargs)


@torch._disable_dynamo
def _check(saved: Any) -> bool:
    """Returns whether it holds a guarded model's weights."""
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


_REASON = "Non-finite weights must not replace a checkpoint."
PATCHES = [
    _ExportedPatch("torch", "save", _save, _REASON),
    # Before it deletes the shards of an earlier save.
    Patch(
        "transformers.modeling_utils",
        "PreTrainedModel.save_pretrained",
        _save_pretrained,
        _REASON,
        optional=True,
    ),
    # Its public functions are imported by name. They all call one of these, by release.
    *(
        Patch("safetensors.torch", name, _save, _REASON, optional=True)
        for name in ("_flatten", "_flatten_as_ptr")
    ),
]
