"""What one rank has seen since the last vote: an accumulation window."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safestep.step import batches
from safestep.step.batches import RowFlags
from safestep.step.gradients import local_values

# Batches are kept so that a bad one can be described. Past this, only their rows' flags are.
_MOST_KEPT_BYTES = 32 * 2**20
_MOST_LOSSES_DESCRIBED = 4


@dataclass
class MicroBatch:
    batch: Any = None
    # Computes the loss again, with the random state that it had. Only where that was asked for.
    replay: Callable[[], Tensor] | None = None
    _flags: RowFlags | None = None

    def flags(self) -> RowFlags:
        return self._flags or RowFlags.of(self.batch)

    def has_labels(self) -> bool:
        if self._flags is not None:
            return self._flags.unsupervised is not None
        return batches.labels_of(self.batch) is not None

    def let_go(self) -> None:
        self._flags, self.batch = self.flags(), None


@dataclass
class _Loss:
    size: Tensor  # its absolute value, on the device
    source: MicroBatch
    dropped: bool = False


class Window:
    def __init__(self) -> None:
        self.losses: list[_Loss] = []
        self.micro_batches: list[MicroBatch] = []
        # Faults that the host saw for itself, as (cause, what happened).
        self.notes: list[tuple[str, str]] = []
        self.current = MicroBatch()
        self._last_loss: Callable[[], Tensor | None] = lambda: None
        self._kept_bytes = 0

    def begin(self, micro_batch: MicroBatch, keep_batches: bool) -> None:
        if self.losses and self.losses[-1].source is self.current and not keep_batches:
            self._kept_bytes += sum(t.nbytes for _, t in batches.tensors_in(self.current.batch))
            if self._kept_bytes > _MOST_KEPT_BYTES:
                self.current.let_go()
        self.current = micro_batch
        if micro_batch.replay is not None:
            self.micro_batches.append(micro_batch)

    def record(self, loss: Tensor) -> _Loss | None:
        """Note a loss, unless another way in has just noted the same tensor."""
        if loss is self._last_loss():
            return None
        self._last_loss = weakref.ref(loss)
        size = local_values(loss).detach().abs()
        if size.dim():
            size = size.max() if size.numel() else size.sum()
        self.losses.append(_Loss(size, self.current))
        return self.losses[-1]

    def withdraw(self, loss: Any) -> None:
        """Forget ``loss`` if it was the last one noted: the loop will do without it."""
        if loss is self._last_loss() and self.losses:
            self.losses.pop()

    def loss_size(self, device: torch.device) -> Tensor | None:
        """The losses' total size, as a float32 on the device."""
        sizes = [loss.size.to(device, torch.float32) for loss in self.losses]
        if not sizes:
            return None
        return sizes[0] if len(sizes) == 1 else torch.stack(sizes).sum()

    def has_labels(self) -> bool:
        return self.losses[0].source.has_labels()

    def bad_micro_batches(self) -> list[tuple[int, MicroBatch]]:
        bad = [(n, loss) for n, loss in enumerate(self.losses, 1) if not loss.size.isfinite()]
        return [(number, loss.source) for number, loss in bad]

    def report(self) -> dict[str, Any]:
        """Read the window back from the device, as JSON."""
        values = [float(loss.size) for loss in self.losses]
        bad = [(n, value) for n, value in enumerate(values, 1) if not math.isfinite(value)]
        return {
            "micro_batches": len(values),
            "dropped": sum(loss.dropped for loss in self.losses),
            "bad_losses": len(bad),
            "losses": [
                {
                    "micro_batch": number,
                    "value": "NaN" if math.isnan(value) else "infinite",
                    **self.losses[number - 1].source.flags().read(),
                }
                for number, value in bad[:_MOST_LOSSES_DESCRIBED]
            ],
            "unsupervised": bool(values)
            and not any(value > 0 for value in values)
            and all(loss.source.flags().has_no_supervision() for loss in self.losses),
            "notes": self.notes,
        }
