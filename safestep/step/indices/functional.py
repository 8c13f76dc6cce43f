"""Checks indices where the lookup happens: in the built-ins under ``torch.nn.functional``.

Hooks on ``nn.Embedding`` would not do: many subclasses are called with something other than
their indices, and adapters look the same indices up in tables of their own. Nor would replacing
``F.cross_entropy`` itself: models keep references to it, which would then fail to pickle.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import CompileContext
from torch.jit._builtins import _find_builtin, _register_builtin

from safestep.patches import Patch
from safestep.step.indices import lookups
from safestep.step.indices.lookups import WatchedModel, clamp_indices, clamp_labels

_PLUMBING = ("safestep.patches", "wrapt", "torch.nn.functional")


def check_lookups(model: nn.Module) -> WatchedModel:
    """Check the indices and labels that ``model`` uses, for as long as it lives."""
    for lookup_patch in _PATCHES:
        if not lookup_patch.active:
            _apply_to_builtin(lookup_patch)
    # Compile caches key on the graph above our patches, and must not mix up the two programs.
    config = getattr(torch.compiler, "config", None)
    if config is not None and "safestep" not in getattr(config, "cache_key_tag", "safestep"):
        config.cache_key_tag += "safestep"
    return lookups.watch(model)


def _apply_to_builtin(builtin_patch: Patch) -> None:
    """TorchScript knows built-ins by identity, so it must be told of the wrapper."""
    owner, name = sys.modules[builtin_patch.module], builtin_patch.attribute
    operator = _find_builtin(getattr(owner, name))
    builtin_patch.apply()
    _register_builtin(getattr(owner, name), operator)
    _registered.append(getattr(owner, name))


_registered: list[Any] = []  # kept alive, so that no other object gets their ids


def _calling_module() -> nn.Module | None:
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")


# Opaque operators carry the checks through torch.compile, with no graph break. They run the same
# Python as eager mode, which a CUDA graph would not replay: hence the tag.
_library = torch.library.Library("safestep", "DEF")


def _define_operator(schema: str, function: Any) -> None:
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    name = _library.define(schema, tags=() if unsafe is None else (unsafe,))

    def run(ids: Tensor, *args: Any) -> Tensor:
        safe = function(ids, *args)
        # An operator may not return its input.
        return (safe.clone() if safe is ids else safe).contiguous()

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, lambda ids, *_: ids.new_empty(ids.shape), "Meta")


_define_operator("clamp_indices(Tensor ids, Tensor weight, bool grad) -> Tensor", clamp_indices)
_define_operator("clamp_labels(Tensor ids, SymInt classes, int ignore) -> Tensor", clamp_labels)


def _is_compiling(*tensors: Tensor) -> bool:
    return (
        type(tensors[0]) is not Tensor
        and CompileContext.try_get() is not None
        # An exported program must run without safestep.
        and not getattr(torch.compiler, "is_exporting", bool)()
        # Subclasses such as DTensor have no rule for our operators.
        and not any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors)
    )


def _is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32)


# torch.nn.functional passes all of these by position. Other calls are left as they are.
def _checked_lookup(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if len(args) < 2 or not _is_integer(args[1]) or args[0].dim() != 2 or not args[0].shape[0]:
        return wrapped(*args, **kwargs)
    weight, ids, *rest = args
    if _is_compiling(ids, weight):
        ids = torch.ops.safestep.clamp_indices(ids, weight.detach(), torch.is_grad_enabled())
    else:
        ids = clamp_indices(ids, weight, torch.is_grad_enabled(), _calling_module())
    return wrapped(weight, ids, *rest, **kwargs)


def _checked_loss(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if len(args) < 5 or not _is_integer(args[1]) or not args[0].dim():
        return wrapped(*args, **kwargs)
    scores, labels, *rest = args
    clamp = torch.ops.safestep.clamp_labels if _is_compiling(labels, scores) else clamp_labels
    classes, ignore_index = scores.shape[1 if scores.dim() > 1 else 0], args[4]
    return wrapped(scores, clamp(labels, classes, ignore_index), *rest, **kwargs)


_REASON = "On CUDA a bad index destroys the context, so the kernel must never see one."
_PATCHES = [
    Patch("torch", "embedding", _checked_lookup, _REASON),
    Patch("torch", "embedding_bag", _checked_lookup, _REASON),
    Patch("torch", "embedding_renorm_", _checked_lookup, _REASON),
    Patch("torch._C._nn", "cross_entropy_loss", _checked_loss, _REASON),
    Patch("torch._C._nn", "nll_loss_nd", _checked_loss, _REASON),
]
