"""Spares transformers' ``generate()`` a wait for the GPU at each lookup of each token."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from safestep.indices.lookups import checked_at_the_end
from safestep.patches import Patch, keep_out_of_dynamo
from safestep.step.graphs import is_recorded_for_later
from safestep.step.owners import owners


@keep_out_of_dynamo
def _generate(wrapped: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return wrapped(*args, **kwargs)
    with _checks_for(module):
        return wrapped(*args, **kwargs)


@torch._disable_dynamo
def _checks_for(module: Any) -> contextlib.AbstractContextManager[None]:
    here = owners.here
    is_taken = here.model is not None or here.records is not None  # by a step, or an evaluation
    found = owners.place_of(module) if isinstance(module, nn.Module) else None
    if is_taken or found is None or is_recorded_for_later():
        return contextlib.nullcontext()
    device = found[0].device()
    # A CPU's kernels raise at once, at no cost.
    is_cpu = device.type == "cpu"
    return contextlib.nullcontext() if is_cpu else checked_at_the_end(found[0], device)


PATCH = Patch(
    "transformers.generation.utils",
    "GenerationMixin.generate",
    _generate,
    "On a GPU, all tokens' indices are read once, at the end.",
    optional=True,
)
