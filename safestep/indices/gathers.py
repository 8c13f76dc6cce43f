"""Checks the labels of a loss that picks each position's score with ``gather``.

Other uses of ``gather`` are left to torch: their indices are computed, and can be huge.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from safestep.indices.builtin_patches import picklable
from safestep.indices.lookups import clamp_labels, explain_labels
from safestep.patches import Patch, disable_dynamo, keep_out_of_dynamo

_PARAMETERS = ("input", "dim", "index")


class _OnInstancesOnly:
    """``torch.Tensor.gather`` stays the built-in, which dynamo and handlers know by identity."""

    # Dynamo would guard on a dictionary, and look for it in the built-in.
    __slots__ = ("_checked", "_original")

    def __init__(self, original: Any, checked: Any) -> None:
        self._original, self._checked = original, checked

    def __get__(self, tensor: Tensor | None, kind: type | None = None) -> Any:
        return self._original if tensor is None else MethodType(self._checked, tensor)

    def __call__(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Only dynamo gets here, as it reads the class's dictionary."""
        return tensor.gather(*args, **kwargs)


def _on_instances_only(patch: Patch, owner: Any, original: Any) -> Any:
    @keep_out_of_dynamo
    def gather(*args: Any, **kwargs: Any) -> Any:
        if patch.switch.is_on:
            return patch.wrapper(original, None, args, kwargs)
        return original(*args, **kwargs)

    return _OnInstancesOnly(original, gather)


@keep_out_of_dynamo
def _gather(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = _checked(args, kwargs)
    try:
        return wrapped(*args, **kwargs)
    except RuntimeError as error:
        _explain(error, args, kwargs)
        raise


@disable_dynamo
def _explain(error: RuntimeError, args: Any, kwargs: dict[str, Any]) -> None:
    if (found := _scores_and_labels(args, kwargs)) is not None and found[1].is_cpu:
        scores, labels = found
        explain_labels(error, labels, scores.shape[-1], None, scores)


@disable_dynamo
def _checked(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if (found := _scores_and_labels(args, kwargs)) is None:
        return args, kwargs
    scores, labels = found
    facts = scores.shape[-1], None, torch.is_grad_enabled()
    safe = clamp_labels(labels, *facts, scores, kernel_raises=labels.is_cpu)
    if "index" in kwargs:
        return args, kwargs | {"index": safe}
    return (*args[:2], safe, *args[3:]), kwargs


def _scores_and_labels(args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    scores, dim, labels = map(given.get, _PARAMETERS)
    return (scores, labels) if _picks_one_class(scores, dim, labels) else None


def _picks_one_class(scores: Any, dim: Any, labels: Any) -> bool:
    return (
        type(scores) is Tensor
        and type(labels) is Tensor
        and type(dim) is int
        and not (scores.is_nested or labels.is_nested or torch.jit.is_tracing())
        and scores.is_floating_point()
        and labels.dtype in (torch.int64, torch.int32)
        and scores.dim() > 1
        and dim in (-1, scores.dim() - 1)
        and labels.shape == (*scores.shape[:-1], 1)
    )


_REASON = "A custom loss may gather with a label of -100, which destroys the CUDA context."
FUNCTION_PATCH = Patch("torch", "gather", _gather, _REASON, build=picklable)
METHOD_PATCH = Patch("torch", "Tensor.gather", _gather, _REASON, build=_on_instances_only)
