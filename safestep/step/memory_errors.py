"""Adds to an out-of-memory error where it happened, on which batch, and what would have helped.

The error keeps its type and the start of its text, since scripts and frameworks catch it by those.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safestep import job
from safestep.diagnostics import quietly
from safestep.patches import disable_dynamo
from safestep.runtime import runtime
from safestep.step.batch_messages import tell_origin
from safestep.step.batches import named_arguments, tensors_in
from safestep.step.evidence import Batch
from safestep.step.model import GuardedModel
from safestep.step.weak import ByIdentity
from safestep.text import one_line

_MARK = "\nsafestep: memory ran out "
_PLACES = {
    "forward": "in the forward pass of",
    "backward": "in the backward pass of",
    "vote": "in the optimizer's part of",
    "optimizer": "in the optimizer's part of",
    "evaluation": "in an evaluation after",
}
_MOST_ELEMENTS_SEARCHED = 2**24


class Obstacles(ByIdentity[str]):
    """For each model whose training cannot survive the error: why."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a type for it. The CPU's and Apple's raise a RuntimeError."""
    if type(error) is RuntimeError and error.args and isinstance(text := error.args[0], str):
        return "DefaultCPUAllocator: " in text or text.startswith("MPS backend out of memory")
    return isinstance(error, torch.cuda.OutOfMemoryError)


@disable_dynamo
def explain_out_of_memory(
    error: BaseException,
    model: GuardedModel | None,
    call: tuple[Any, dict[str, Any]] | None = None,
    advice: str = "",
) -> None:
    """Does nothing for any other error. ``call`` has an evaluation's arguments for the model."""
    if model is None or not is_out_of_memory(error) or _MARK in str(error):
        return
    with quietly():
        status = runtime.status
        phase = status.phase
        if call is not None and phase not in ("forward", "backward"):
            phase = "evaluation"
        place = "in an evaluation" if phase == "evaluation" else "before the first step"
        if status.step is not None:
            place = f"{_PLACES.get(phase, 'after')} step {status.step}"
        status.out_of_memory = place
        seen = Batch(call and named_arguments(model.argument_names, *call))
        if model.current is not None and phase in ("forward", "backward"):
            seen = model.current.batch
        shape, origin = describe_batch(seen)
        add_line(error, f"{_MARK[1:]}on rank {job.rank()}, {place}{shape and f': {shape}'}.")
        for line in (origin, advice or _advice(model, phase, _largest_in(seen)[1])):
            if line:
                add_line(error, f"  {line}")


def add_line(error: BaseException, line: str) -> None:
    error.args = (f"{error}\n{line}",)


def describe_batch(batch: Batch) -> tuple[str, str]:
    """A clause about its shape, and sentences about its longest sample. Either may be empty."""
    name, largest = _largest_in(batch)
    if largest is None:
        return "", ""
    shape = f"{one_line(name)} had the shape {tuple(largest.shape)}"
    lengths = _lengths(batch, largest)
    if len(set(lengths)) < 2:
        return shape, tell_origin(batch.origin({}))
    row = lengths.index(longest := max(lengths))
    shape += f", and row {row} was the longest, at {longest}"
    return shape, tell_origin(batch.origin({name: [row]}))


def _largest_in(batch: Batch) -> tuple[str, Tensor | None]:
    tensors = [pair for pair in tensors_in(batch.value) if pair[1].dim() and pair[1].numel()]
    return max(tensors, key=lambda pair: pair[1].numel(), default=("", None))


def _lengths(batch: Batch, largest: Tensor) -> list[int]:
    """Of each row, without its padding. Nothing if the batch does not show that."""
    for name, mask in tensors_in(batch.value):
        if name.endswith("attention_mask") and mask.dim() == 2 and len(mask) == len(largest):
            return mask.cpu().count_nonzero(1).tolist()
    if largest.dim() not in (2, 3) or largest.numel() > _MOST_ELEMENTS_SEARCHED:
        return []
    values = largest.cpu().reshape(*largest.shape[:2], -1)
    # Padding repeats one value up to the end of a row, and chance does so for a few places only.
    tails = (values == values[:, -1:, :1]).all(2).flip(1).cumprod(1).sum(1).tolist()
    return [values.shape[1] - (tail if tail > 3 else 0) for tail in tails]


def _advice(model: GuardedModel, phase: str, largest: Tensor | None) -> str:
    if phase == "evaluation":
        return "Evaluate in smaller batches, and keep fewer of their outputs."
    if phase in ("vote", "optimizer"):
        return "Shard the optimizer's state, or use an optimizer that has less of it."
    if phase not in ("forward", "backward") or not model.guards:
        return ""
    in_training = "only Trainer and Lightning let safestep catch the error"
    obstacle = runtime[Obstacles].by_id.get(id(model), in_training)
    if phase == "backward" and any(each.facts().deepspeed_config for each in model.adapters):
        obstacle = obstacle or "DeepSpeed may have taken or sent some of the gradients already"
    if obstacle:
        return (
            f"on_out_of_memory cannot help here, as {obstacle}. "
            "Use smaller batches, or cap the length of samples."
        )
    if any(guard.policy.on_out_of_memory != "raise" for guard in model.guards):
        return ""  # whoever catches it for that option says why it goes on
    if largest is not None and len(largest) == 1:
        return 'With on_out_of_memory="skip" (SAFESTEP_ON_OUT_OF_MEMORY=skip), training goes on.'
    return (
        'With on_out_of_memory="split" (SAFESTEP_ON_OUT_OF_MEMORY=split), '
        "such a batch is done again in parts, or else skipped."
    )
