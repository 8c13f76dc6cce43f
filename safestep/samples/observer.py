"""Answers what a step asks about its batches."""

from __future__ import annotations

from typing import Any

from safestep.diagnostics import quietly
from safestep.runtime import runtime
from safestep.samples.evaluation import Evaluation
from safestep.samples.origin import origin_of
from safestep.samples.sketch import Sketch
from safestep.step.evidence import BatchObserver


class _SampleObserver(BatchObserver):
    def sketch(self, batch: Any) -> Sketch:
        with quietly():
            return Sketch.of(batch)
        return Sketch({}, {})

    def origin(self, sketch: Any, suspects: dict[str, list[int]]) -> dict[str, Any]:
        return origin_of(sketch, suspects)

    def check_evaluation(self, batch: Any, loss: Any) -> None:
        evaluation = Evaluation()
        evaluation.add(batch, loss)
        evaluation.announce(is_whole=False)


def observe_batches() -> None:
    runtime[BatchObserver] = _SampleObserver()
