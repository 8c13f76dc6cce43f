"""Checks the labels of a loss that picks each position's score with ``gather``.

Other uses of ``gather`` are left to torch: their indices are computed, and can be huge.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from safestep.patches import Patch, keep_out_of_dynamo
from safestep.step.indices.lookups import clamp_labels

_PARAMETERS = ("input", "dim", "index")


class _GatherPatch(Patch):
    """Scripts name ``gather`` themselves, so the wrapper must compile, copy and pickle."""

    def _wrap(self, owner: Any, original: Any) -> Any:
        def gather(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self.active:
                args, kwargs = _checked(args, kwargs)
            return original(*args, **kwargs)

        functools.update_wrapper(gather, original, assigned=("__name__", "__doc__"), updated=())
        gather.__module__, gather.__qualname__ = self.module, self.attribute
        return keep_out_of_dynamo(gather)


@torch._disable_dynamo
def _checked(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    scores, dim, labels = map(given.get, _PARAMETERS)
    if not _picks_one_class(scores, dim, labels):
        return args, kwargs
    assert scores is not None and labels is not None
    safe = clamp_labels(labels, scores.shape[-1], None, torch.is_grad_enabled(), scores)
    if "index" in kwargs:
        return args, kwargs | {"index": safe}
    return (*args[:2], safe, *args[3:]), kwargs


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
FUNCTION_PATCH = _GatherPatch("torch", "gather", _checked, _REASON)  # type: ignore[arg-type]
METHOD_PATCH = _GatherPatch("torch", "Tensor.gather", _checked, _REASON)  # type: ignore[arg-type]
