"""Finds the loss of each validation or test batch, which most steps log and do not return."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safestep.diagnostics import quietly
from safestep.samples.evaluation import Evaluation, loss_in
from safestep.step.batches import RowFlags


class Validation:
    def __init__(self) -> None:
        self.evaluation = Evaluation()
        self._spoiled: set[str] = set()

    def batch_ends(self, trainer: Any, output: Any, batch: Any) -> None:
        with quietly():
            loss = loss_in(output)
            self.evaluation.add(batch, self._logged_loss(trainer, batch) if loss is None else loss)

    def _logged_loss(self, trainer: Any, batch: Any) -> Tensor | None:
        """Lightning keeps only this rank's running sums, so one bad batch hides the later ones."""
        sums = {
            key: metric.value
            for key, metric in (trainer._results or {}).items()
            if metric.is_tensor
            and metric.meta.on_epoch
            and metric.meta.is_mean_reduction
            and "loss" in metric.meta.name.lower()
        }
        if not sums:
            return None
        spoiled = {key for key, value in sums.items() if not value.isfinite().all()}
        is_bad = bool(spoiled - self._spoiled)
        if spoiled and not is_bad:
            flags = RowFlags.of(batch)
            is_bad = flags.has_no_supervision() or bool(flags.read()["non_finite_rows"])
        self._spoiled = spoiled
        return torch.tensor(torch.nan if is_bad else 0.0, device="cpu")
