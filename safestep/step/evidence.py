"""What forward and backward passes leave for the vote. Several optimizers' steps may share it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.runtime import runtime
from safestep.step import batches
from safestep.step.batches import RowFlags
from safestep.step.faults import Cause
from safestep.step.gradients import Measured, local_values
from safestep.step.index_records import IndexRecords
from safestep.trees import value_in


class NonFiniteRow(NamedTuple):
    """A sample in which a loader has found a NaN or an infinity."""

    # The name of its dataset's class.
    dataset: str
    row: int | str
    # Such as "audio is NaN".
    flaws: list[str]


class BatchObserver:
    """What a step asks about its batches. ``samples/`` replaces ``runtime[BatchObserver]``."""

    def sketch(self, batch: Any, is_kept: bool) -> Any:
        """What ``origin`` recognizes the batch by. If ``is_kept``, it must be small."""

    def origin(self, sketch: Any, suspects: dict[str, list[int]]) -> dict[str, Any]:
        """The batch's samples, as JSON. ``suspects`` has the rows at fault, by the input's name."""
        return {}

    def non_finite_rows(self, sketch: Any, non_finite: dict[str, list[int]]) -> list[NonFiniteRow]:
        """Those that its loader has found. ``non_finite`` has such rows of the model's inputs."""
        return []

    def check_evaluation(self, batch: Any, loss: Any) -> None:
        """Called with each batch of a hand-written evaluation loop."""


@dataclass(eq=False)
class Batch:
    """What a model was called with. ``value`` is None if nobody saw the call."""

    value: Any = None
    _flags: RowFlags | None = None
    _sketch: Any = None
    _size: int | None = None

    def size(self) -> int:
        """In bytes. Each optimizer's step asks."""
        if self._size is None:
            self._size = batches.size_of(self.value)
        return self._size

    def flags(self) -> RowFlags:
        return self._flags or RowFlags.of(self.value)

    def has_labels(self) -> bool:
        if self._flags is not None:
            return self._flags.unsupervised is not None
        labels = value_in(self.value, "labels")
        return type(labels) is Tensor and labels.dtype is torch.int64 and labels.dim() > 0

    def keep_only_flags(self) -> None:
        flags, sketch = self.flags(), self._sketched(is_kept=True)
        self._flags, self._sketch, self.value = flags, sketch, None
        self._size = batches.size_of([flags.non_finite, flags.unsupervised])
        self._size += 0 if sketch is None else sketch.nbytes()

    def report(self) -> dict[str, Any]:
        """The rows at fault and where they came from, as JSON. Reads from the device."""
        rows = self.flags().read()
        return rows | self.origin(batches.suspects_in(rows))

    def origin(self, suspects: dict[str, list[int]]) -> dict[str, Any]:
        return runtime[BatchObserver].origin(self._sketched(), suspects)

    def non_finite_rows(self) -> list[NonFiniteRow]:
        """Reads from the device."""
        with quietly():
            in_inputs = self.flags().read()["non_finite_rows"]
            return runtime[BatchObserver].non_finite_rows(self._sketched(), in_inputs)
        return []

    def _sketched(self, is_kept: bool = False) -> Any:
        return self._sketch or runtime[BatchObserver].sketch(self.value, is_kept)


@dataclass(eq=False)
class ForwardPass:
    """One model's calls, from one backward pass to the next."""

    indices: IndexRecords
    # How many votes this thread had held when the pass began.
    votes_before: int
    batch: Batch = field(default_factory=Batch)
    # Computes the loss again, with the random state that it had. Only where that was asked for.
    replay: Callable[[], Tensor] | None = None
    # Faults that the host saw for itself, with what happened.
    notes: list[tuple[Cause, str]] = field(default_factory=list)
    # The DDP wrapper that the call went through, unless that was under no_sync.
    reducing_wrapper: weakref.ref[Any] | None = None
    calls: int = 0
    has_stand_in_loss: bool = False
    # The tensors behind a zero loss that was taken for a wish to skip.
    behind_zero: Sequence[Tensor] = ()
    backward_has_begun: bool = False
    has_backward: bool = False


@dataclass
class MicroBatch:
    """What became of a micro-batch that a framework runs."""

    batch: Batch
    was_dropped: bool = False
    # Whether should_skip() has returned True in it, and no vote has followed yet.
    skip_was_agreed: bool = False


class Loss:
    # A later backward pass went without it, as after the script's own check for a NaN.
    passed_over = False
    dropped = False
    # Whether it went to several optimizers' steps.
    is_shared = False

    def __init__(self, loss: Tensor, batch: Batch) -> None:
        self.batch = batch
        # Autograd's number for the node that made it. Keeping the node would keep the activations.
        self.node = None if (node := loss.grad_fn) is None else node._sequence_nr()
        values = loss.detach()
        if type(values) is not Tensor or values.layout is not torch.strided:
            values = local_values(values)
        # On the device, if the loss is one number. A copy, since the script may write to its own.
        self.value: Tensor | None = None
        # The same tensor, or else the loss's greatest absolute value.
        self.scalar: Tensor
        if values.numel() == 1 and values.is_floating_point():
            self.scalar = self.value = values.sum()
        else:
            self.scalar = values.abs().max() if values.numel() else values.abs().sum()

    def is_bad(self) -> bool:
        """Reads from the device. A mean over no rows is NaN, and leaves the gradients sound."""
        number = float(self.scalar)
        return math.isinf(number) or (math.isnan(number) and not self.batch.flags().is_empty)


@dataclass(eq=False)
class BackwardPass:
    # Whether it changed several optimizers' gradients.
    is_shared: bool = False
    # The ranks with which it reduced the gradients of the last optimizer that it reached.
    reduced_over: Voters | None = None
    norms_before_clipping: Measured = field(default_factory=dict)
    # The total that the first clipping after it found.
    norm_before_clipping: Tensor | None = None
