"""Checks indices where the lookup happens: in the built-ins under ``torch.nn.functional``.

Hooks on ``nn.Embedding`` would not do: many subclasses are called with something other than
their indices, and adapters look the same indices up in tables of their own. Nor would replacing
``F.cross_entropy`` itself: models keep references to it, which would then fail to pickle.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from typing import Any

import torch
from torch import Tensor, nn

from safestep.indices import gathers
from safestep.indices.builtin_patches import apply_to_builtin, picklable
from safestep.indices.lookups import (
    checked_at_the_end,
    clamp_indices,
    clamp_labels,
    explain_indices,
    explain_labels,
)
from safestep.parts.table import INDICES
from safestep.patches import Patch, disable_dynamo, keep_out_of_dynamo, on_removal
from safestep.runtime import runtime
from safestep.step.graphs import RECORDED, current_mode
from safestep.step.model import Models, ThisThread

# Change it whenever an operator below changes.
_CACHE_TAG = "safestep-2"
_CUDA_GRAPHS = "torch._inductor.cudagraph_trees"
_DEEPEST_GRAPH_CALL = 24
_INDEX_TYPES = (torch.int64, torch.int32)
_PLAIN = (nn.Parameter, Tensor)


def check_lookups() -> None:
    """From now on, check the indices and labels that guarded models use."""
    if _PATCHES[0].active or not INDICES.check():
        return
    for lookup_patch in _PATCHES:
        apply_to_builtin(lookup_patch)
    apply_to_builtin(gathers.FUNCTION_PATCH)
    gathers.METHOD_PATCH.apply()
    _GENERATE_PATCH.apply()
    # Compile caches key on the graph above our patches, and must not mix up the two programs.
    config: Any = getattr(torch.compiler, "config", None)
    if hasattr(config, "cache_key_tag"):
        config.cache_key_tag += _CACHE_TAG
        on_removal(
            lambda: setattr(config, "cache_key_tag", config.cache_key_tag.replace(_CACHE_TAG, ""))
        )


# Opaque operators carry the checks through torch.compile, with no graph break.
_library = torch.library.Library("safestep", "DEF")


def _define_operator(schema: str, function: Any) -> None:
    name = _library.define(schema)

    def run(ids: Tensor, *args: Any) -> Tensor:
        safe = function(ids, *args, in_graph=ids.is_cuda and _is_in_cuda_graph())
        # An operator may not return its input.
        return (safe.clone() if safe is ids else safe).contiguous()

    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, lambda ids, *_: ids.new_empty(ids.shape), "Meta")


_define_operator("clamp_indices(Tensor ids, Tensor weight, bool grad) -> Tensor", clamp_indices)
_define_operator(
    "clamp_labels(Tensor ids, SymInt classes, int ignore, bool grad) -> Tensor", clamp_labels
)


def _is_in_cuda_graph() -> bool:
    """Whether ``mode="reduce-overhead"`` is warming up or capturing. torch has no flag for it."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _DEEPEST_GRAPH_CALL)
    return any(frame.f_globals.get("__name__") == _CUDA_GRAPHS for frame, _ in frames)


def _is_compiling(*tensors: Tensor) -> bool:
    """For indices that are no plain tensor."""
    return (
        torch._guards.CompileContext.try_get() is not None
        # An exported program must run without safestep.
        and not getattr(torch.compiler, "is_exporting", bool)()
        # Subclasses such as DTensor have no rule for our operators.
        and not any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors)
    )


# torch.nn.functional passes all of these by position. Other calls are left as they are.
def _checked_lookup(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if len(args) < 2 or not isinstance(args[1], Tensor) or args[1].dtype not in _INDEX_TYPES:
        return wrapped(*args, **kwargs)
    weight, ids, *rest = args
    if weight.dim() != 2 or not weight.shape[0]:
        return wrapped(*args, **kwargs)
    kernel_raises = type(ids) is Tensor and type(weight) in _PLAIN and weight.is_cpu
    grad_enabled = torch.is_grad_enabled()
    if type(ids) is not Tensor and _is_compiling(ids, weight):
        ids = torch.ops.safestep.clamp_indices(ids, weight.detach(), grad_enabled)
    else:
        ids = clamp_indices(ids, weight, grad_enabled, sys._getframe(1), False, kernel_raises)
    try:
        return wrapped(weight, ids, *rest, **kwargs)
    except (IndexError, RuntimeError) as error:
        if kernel_raises:
            explain_indices(error, ids, weight, sys._getframe(1))
        raise


def _checked_loss(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    are_classes = len(args) >= 5 and isinstance(args[1], Tensor) and args[1].dtype in _INDEX_TYPES
    if not (are_classes and args[0].dim()):
        return wrapped(*args, **kwargs)
    scores, labels, *rest = args
    classes, ignore_index = scores.shape[1 if scores.dim() > 1 else 0], args[4]
    facts = classes, ignore_index, torch.is_grad_enabled()
    kernel_raises = type(labels) is Tensor and labels.is_cpu
    if type(labels) is not Tensor and _is_compiling(labels, scores):
        labels = torch.ops.safestep.clamp_labels(labels, *facts)
    else:
        labels = clamp_labels(labels, *facts, scores, kernel_raises=kernel_raises)
    try:
        return wrapped(scores, labels, *rest, **kwargs)
    except IndexError as error:
        if kernel_raises:
            explain_labels(error, labels, classes, ignore_index, scores)
        raise


@keep_out_of_dynamo
def _generate(wrapped: Any, module: Any, args: Any, kwargs: Any) -> Any:
    """Spares transformers' ``generate()`` a wait for the GPU at each lookup of each token."""
    if torch.compiler.is_compiling():
        return wrapped(*args, **kwargs)
    with _checks_for(module):
        return wrapped(*args, **kwargs)


@disable_dynamo
def _checks_for(module: Any) -> contextlib.AbstractContextManager[None]:
    here = runtime[ThisThread]
    is_taken = here.model is not None or here.records is not None  # by a step, or an evaluation
    found = runtime[Models].place_of(module) if isinstance(module, nn.Module) else None
    if is_taken or found is None or current_mode() is RECORDED:
        return contextlib.nullcontext()
    device = found[0].device()
    # A CPU's kernels raise at once, at no cost.
    is_cpu = device.type == "cpu"
    return contextlib.nullcontext() if is_cpu else checked_at_the_end(found[0], device)


_REASON = "On CUDA a bad index destroys the context, so the kernel must never see one."
_PATCHES = [
    Patch("torch", "embedding", _checked_lookup, _REASON, build=picklable),
    Patch("torch", "embedding_bag", _checked_lookup, _REASON, build=picklable),
    Patch("torch", "embedding_renorm_", _checked_lookup, _REASON, build=picklable),
    Patch("torch._C._nn", "cross_entropy_loss", _checked_loss, _REASON, build=picklable),
    Patch("torch._C._nn", "nll_loss_nd", _checked_loss, _REASON, build=picklable),
]
_GENERATE_PATCH = Patch(
    "transformers.generation.utils",
    "GenerationMixin.generate",
    _generate,
    "On a GPU, all tokens' indices are read once, at the end.",
    optional=True,
)
