"""Answers what a step asks about its batches."""

from __future__ import annotations

from typing import Any

from safestep.diagnostics import quietly
from safestep.runtime import runtime
from safestep.samples.evaluation import Evaluation
from safestep.samples.origin import non_finite_rows_in, origin_of
from safestep.samples.sketch import Sketch
from safestep.step.evidence import BatchObserver, NonFiniteRow


class _SampleObserver(BatchObserver):
    def sketch(self, batch: Any, is_kept: bool) -> Sketch:
        with quietly():
            return Sketch.of(batch)._replace(tensors={}) if is_kept else Sketch.of(batch)
        return Sketch({}, {}, {})

    def origin(self, sketch: Any, suspects: dict[str, list[int]]) -> dict[str, Any]:
        return origin_of(sketch, suspects)

    def non_finite_rows(self, sketch: Any, non_finite: dict[str, list[int]]) -> list[NonFiniteRow]:
        return non_finite_rows_in(sketch, non_finite)

    def check_evaluation(self, batch: Any, loss: Any) -> None:
        evaluation = Evaluation()
        evaluation.add(batch, loss)
        evaluation.announce(is_whole=False)


def observe_batches() -> None:
    runtime[BatchObserver] = _SampleObserver()
