"""Finds parts of a micro-batch that fit, with their shares in its loss, and checks those shares."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safestep.integrations.splitting.loss_terms import (
    HasCollective,
    Kind,
    LossRecorder,
    Term,
    kinds_of,
    shares_of,
)
from safestep.integrations.splitting.rows import CannotSplit, Rows, has_rows, map_batch
from safestep.step import random_states
from safestep.step.buffers import BufferSnapshot
from safestep.step.memory_errors import is_out_of_memory
from safestep.step.names import plain_name

ONE_ROW = "one row alone does not fit"


class MicroBatchPass(NamedTuple):
    """A micro-batch, as its framework describes it before the forward pass."""

    rows: Rows
    # For any rows: the loss, and by name whatever else the framework needs of that pass.
    compute: Callable[[Any], tuple[Any, dict[Any, Any]]]
    # The count of the whole step's items that the framework passes to the loss, if it does.
    step_count: object
    device: torch.device
    random_state: random_states.State


@dataclass
class BatchPart:
    rows: Rows
    # From before its forward pass, which is run once to be measured and once more to train.
    random_state: random_states.State
    loss: Tensor
    extras: dict[Any, Any]
    terms: list[Term]
    tolerance: float
    share: float = 1.0


class _NeedsActivations(BaseException):
    """The forward pass takes a gradient itself."""


class Splitter:
    """Raises :class:`CannotSplit` wherever the parts might not add up to the whole."""

    def __init__(self, module: nn.Module, micro_batch: MicroBatchPass) -> None:
        self.micro_batch = micro_batch
        self.kinds: list[Kind] | None = None
        self._module = module
        self._keeps_activations = False

    def plan(self, earlier: Rows | None, known_kinds: list[Kind] | None) -> list[BatchPart]:
        """``earlier``, a batch that has fitted, and ``known_kinds`` serve if no two rows fit."""
        rows = self.micro_batch.rows
        if why := rows.why_not_divisible() or _batch_norm_in(self._module):
            raise CannotSplit(why)
        if len(rows) < 2:
            raise CannotSplit(ONE_ROW)
        buffers = BufferSnapshot(self._module)
        buffers.save()
        self.kinds = self._compare(rows) or self._compare(earlier) or known_kinds
        random_states.restore(self.micro_batch.random_state, device=self.micro_batch.device)
        parts = self._fitting(rows.halves())
        if name := _changed_buffer(self._module, buffers):
            raise CannotSplit(f"each forward pass changes the buffer {name}")
        # Such a loss is written to be added up over micro-batches.
        if self.kinds is None and all(t.has_step_count for part in parts for t in part.terms):
            self.kinds = [Kind.SUM] * len(parts[0].terms)
        return self._with_shares(parts, 1.0)

    def split_further(self, part: BatchPart) -> list[BatchPart]:
        if len(part.rows) < 2:
            raise CannotSplit(ONE_ROW)
        return self._with_shares(self._fitting(part.rows.halves()), part.share)

    def look_for_collectives(self, rows: Rows) -> None:
        """Raises ``HasCollective`` if the forward pass of the first rows has one."""
        try:
            if not rows.why_not_divisible() and len(rows):
                self._measure(rows.cut(min(2, len(rows)))[0]) or self._measure(rows.cut(1)[0])
        except HasCollective:
            raise
        except CannotSplit:
            pass  # plan() finds the better reason

    def _with_shares(self, parts: list[BatchPart], total: float) -> list[BatchPart]:
        if self.kinds is None:
            raise CannotSplit(
                "no two rows have fitted together yet, so it is not known how their losses add up"
            )
        terms, rows = [part.terms for part in parts], [len(part.rows) for part in parts]
        for part, share in zip(parts, shares_of(self.kinds, terms, rows), strict=True):
            part.share = share * total
        return parts

    def _fitting(self, stretches: list[Rows]) -> list[BatchPart]:
        parts = []
        for rows in stretches:
            if (part := self._measure(rows)) is not None:
                parts.append(part)
            elif len(rows) > 1:
                parts += self._fitting(rows.halves())
            else:
                raise CannotSplit(ONE_ROW)
        return parts

    def _compare(self, rows: Rows | None) -> list[Kind] | None:
        """Compute the loss of as many rows as fit, and of those in parts, down to a single row."""
        if rows is None or len(rows) < 2 or rows.why_not_divisible():
            return None
        if (whole := self._measure(rows, without_noise=True)) is None:
            return next(filter(None, map(self._compare, reversed(rows.halves()))), None)
        pieces = [self._measure(each, without_noise=True) for each in rows.cut(1, len(rows) // 2)]
        if None in pieces:
            return None
        return kinds_of(whole.terms, [each.terms for each in pieces if each], whole.tolerance)

    def _measure(self, rows: Rows, without_noise: bool = False) -> BatchPart | None:
        """A forward pass that keeps nothing for a backward pass. None if even that does not fit."""
        micro_batch = self.micro_batch
        # What Python and NumPy draw once for a batch, such as a scale, stays the batch's.
        state = {} if without_noise else random_states.capture(device=micro_batch.device)
        state = micro_batch.random_state | {
            k: v for k, v in state.items() if k not in ("python", "numpy")
        }
        random_states.restore(state, device=micro_batch.device)
        recorder = LossRecorder(micro_batch.step_count, without_noise)
        try:
            with contextlib.ExitStack() as modes:
                if not self._keeps_activations:
                    modes.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _miss))
                batch = rows.copy()
                modes.enter_context(recorder)
                loss, extras = micro_batch.compute(batch)
        except _NeedsActivations:
            self._keeps_activations = True
            return self._measure(rows, without_noise)
        except Exception as error:
            if not is_out_of_memory(error):
                why = f"the forward pass of {len(rows)} of its rows raised {type(error).__name__}"
                raise CannotSplit(why) from None
        else:
            if not (terms := recorder.terms_of(loss)):
                raise CannotSplit("the loss of a part is not one number with a gradient")
            extras = map_batch(extras, lambda x: x.detach() if isinstance(x, Tensor) else x)
            return BatchPart(rows, state, loss.detach(), extras, terms, recorder.tolerance)
        del recorder, batch
        free_memory()
        return None


def free_memory() -> None:
    """Call it once the error is gone. Cycles and autocast's copies then hold all that is left."""
    torch.clear_autocast_cache()
    gc.collect()


def joined_loss(parts: list[BatchPart]) -> Tensor:
    """A part with no share has no labels, and its mean is NaN."""
    return torch.stack([part.loss * part.share for part in parts if part.share]).sum(0)


def joined_extras(parts: list[BatchPart]) -> dict[Any, Any]:
    """As near as can be to what one pass would have given. No update depends on them."""
    names = [name for name in parts[0].extras if all(name in part.extras for part in parts)]
    return {name: _joined(parts, [part.extras[name] for part in parts]) for name in names}


def _joined(parts: list[BatchPart], values: list[Any]) -> Any:
    rows, first = [len(part.rows) for part in parts], values[0]
    if all(map(has_rows, values, rows)):
        if not isinstance(first, Tensor):
            return type(first)(item for value in values for item in value)
        return torch.cat(values) if len({value.shape[1:] for value in values}) == 1 else first
    if not all(type(x) is float or (isinstance(x, Tensor) and x.dim() == 0) for x in values):
        return first
    counted = [(part, value) for part, value in zip(parts, values, strict=True) if part.share]
    if all(float(value) == float(part.loss) for part, value in counted):
        return sum(value * part.share for part, value in counted)
    total = sum(len(part.rows) for part, _ in counted)
    return sum(value * (len(part.rows) / total) for part, value in counted)


def _drop(activation: Tensor) -> None:
    return None


def _miss(_: None) -> Tensor:
    raise _NeedsActivations


def _batch_norm_in(module: nn.Module) -> str | None:
    for name, each in module.named_modules():
        if isinstance(each, nn.modules.batchnorm._BatchNorm) and each.training:
            return f"{plain_name(name)} is a BatchNorm, whose output depends on all rows"
    return None


def _changed_buffer(module: nn.Module, before: BufferSnapshot) -> str | None:
    """Caches, such as a rotary table, are not persistent."""
    names = {each: plain_name(path) for path, each in module.named_modules()}
    for (owner, name), copy in before.copies().items():
        is_state = name not in owner._non_persistent_buffers_set
        if is_state and not torch.equal(owner.get_buffer(name), copy):
            return f"{names[owner]}.{name}".lstrip(".")
    return None
