"""Reports the rows that spoil an evaluation. Each rank tells of its own, with no collective."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from safestep import job
from safestep.diagnostics import quietly
from safestep.events import Event, emit, is_due
from safestep.events.notices import (
    EVALUATION_LABELS,
    EVALUATION_LOSS,
)
from safestep.samples.origin import origin_of
from safestep.samples.sketch import Sketch
from safestep.step.batch_messages import clues, tell_origin
from safestep.step.batches import RowFlags, labels_of, suspects_in
from safestep.trees import value_in

_MOST_BATCHES_DESCRIBED = 4
_NO_LOADER = "The dataset row is not known, as no DataLoader gave that batch."
_HEADLINES = {
    EVALUATION_LOSS: (
        "the evaluation loss was not finite",
        "A mean that includes it cannot pick the best checkpoint.",
    ),
    EVALUATION_LABELS: (
        "evaluation rows had no supervised token",
        "They add nothing to the loss, which is NaN for a batch that has only such rows.",
    ),
}
_FILTERED = "Trainer left those batches out, so the loss that it reports is that of the others."


class Evaluation:
    """One pass over evaluation data."""

    def __init__(self) -> None:
        self._batches = 0
        self._counts = dict.fromkeys(_HEADLINES, 0)
        self._described: dict[str, list[dict[str, Any]]] = {name: [] for name in _HEADLINES}

    def add(self, batch: Any, loss: Any) -> None:
        """Reads from the device. A batch with no loss is a prediction, and needs no labels."""
        self._batches += 1
        with quietly():
            if _is_loss(loss) and (name := _finding(batch, loss)):
                self._counts[name] += 1
                if self._counts[name] <= _MOST_BATCHES_DESCRIBED:
                    rows = RowFlags.of(batch).read()
                    origin = origin_of(Sketch.of(batch), suspects_in(rows))
                    self._described[name].append({"batch": self._batches, **rows, **origin})

    def announce(self, is_whole: bool = True, metrics: Any = None) -> None:
        """Unless ``is_whole``, this was one batch of a loop whose bounds we do not see.

        ``metrics`` are those that Trainer's loop returns.
        """
        for name, count in self._counts.items():
            if count and is_due(name):
                with quietly():
                    self._announce(name, is_whole, metrics)

    def _announce(self, name: str, is_whole: bool, metrics: Any) -> None:
        headline, consequence = _HEADLINES[name]
        if name == EVALUATION_LOSS and _has_finite_losses(metrics):
            consequence = _FILTERED
        share = f", in {self._counts[name]} of {self._batches} batches" if is_whole else ""
        lines = [f"{headline} on rank {job.rank()}{share}. {consequence}"]
        for each in self._described[name]:
            label = f"Batch {each['batch']}" if is_whole else "The first such batch"
            facts = ", ".join(clues(each)) or "no input stood out"
            origin = tell_origin(each) or _NO_LOADER
            lines.append(f"{label}: {facts}. {origin}")
        incident = {"kind": "evaluation", "cause": name, "batches": self._described[name]}
        emit(Event("\n  ".join(lines), name, incident=incident))


def loss_in(output: Any) -> Any:
    """The loss in a model's or a step's output, where it is called so."""
    return value_in(output, "loss")


def _has_finite_losses(metrics: Any) -> bool:
    losses = [value for name, value in (metrics or {}).items() if name.endswith("_loss")]
    return bool(losses) and all(type(each) is float and math.isfinite(each) for each in losses)


def _is_loss(loss: Any) -> bool:
    return (
        type(loss) is Tensor and loss.numel() == 1 and loss.is_floating_point() and not loss.is_meta
    )


def _finding(batch: Any, loss: Tensor) -> str | None:
    wanted = list(filter(is_due, _HEADLINES))
    if wanted and not math.isfinite(loss.item()):
        return EVALUATION_LOSS if EVALUATION_LOSS in wanted else None
    labels = labels_of(batch) if EVALUATION_LABELS in wanted else None
    # With one label for each row, -100 leaves that row out on purpose.
    if labels is not None and labels.dim() > 1 and (labels == -100).flatten(1).all(1).any():
        return EVALUATION_LABELS
    return None
