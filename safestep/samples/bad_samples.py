"""``on_bad_sample="skip"`` in the process that trains: names each such sample, and bounds them."""

from __future__ import annotations

import itertools
import json
from typing import Any

from safestep import job
from safestep.diagnostics import quietly
from safestep.errors import SkipBudgetError
from safestep.events import Event, Show, emit
from safestep.events.notices import BAD_SAMPLE
from safestep.policy import Policy
from safestep.runtime import job_options, runtime
from safestep.samples import datasets
from safestep.samples.fetching import Failure, Repaired
from safestep.step.batch_messages import tell_sample
from safestep.step.evidence import ForwardPass
from safestep.step.faults import Cause
from safestep.step.guard import Guards
from safestep.step.history import RATE_WINDOW_STEPS, Budget
from safestep.step.index_records import IndexRecords

_MOST_REMEMBERED = 100_000


class BadSamples:
    """One process's, over all its loaders. Its budget counts batches where a guard's has steps."""

    def __init__(self) -> None:
        self._budget = Budget()
        # Hashes of the samples that have been reported. A key may be a long text.
        self._named: set[int] = set()
        self._batches_over_budget = 0
        self.last_error = Failure("", "", "")

    def count_good_batch(self) -> None:
        self._budget.count_update()

    def record(self, answer: Repaired, dataset: Any, keys: list[Any] | None) -> list[Any] | None:
        """Returns the keys that the batch now has, if they are known."""
        report = json.loads(answer.report)
        errors = dict(report["errors"])
        for place, error in errors.items() or [(None, report["passing"])]:
            self.last_error = Failure(*error)
            with quietly():
                key = None if keys is None or place is None else keys[place]
                self._name(dataset, key, self.last_error, is_lost=place is not None)
        size = len(keys or errors) or 1
        if len(errors) >= size:
            self._budget.count_skip()
        else:
            self._budget.count_update(len(errors), size)
        self._enforce_budget(can_go_on=bool(answer.batch))
        if keys is None or len(errors) >= size:
            return None
        spares = itertools.cycle(key for place, key in enumerate(keys) if place not in errors)
        return [next(spares) if place in errors else key for place, key in enumerate(keys)]

    def _name(self, dataset: Any, key: Any, error: Failure, is_lost: bool) -> None:
        dataset, row = datasets.own_row(dataset, key)
        if (digest := hash((id(dataset), row))) in self._named:
            return
        if len(self._named) < _MOST_REMEMBERED:
            self._named.add(digest)
        sample: dict[str, Any] = {"fields": datasets.fields_of(dataset, row)}
        sample |= {} if row is None else {"dataset_row": row}
        where = f"on rank {job.rank()}"
        if is_lost:
            which = "a sample whose row is not known" if row is None else tell_sample(sample)
            message = f"skipped {which} {where}, as loading it raised"
        else:
            message = f"loaded a batch again {where}, as the first try raised"
        emit(Event(f"{message} {error.in_full()}.", BAD_SAMPLE))
        incident = {"kind": "sample", "cause": BAD_SAMPLE, "error": error.without_text(), **sample}
        emit(Event(f"{message} {error.without_text()}.", show=Show.NOWHERE, incident=incident))

    def _enforce_budget(self, can_go_on: bool) -> None:
        """All ranks stop at the next vote. Where none may come, this one stops as it would have."""
        guards = runtime[Guards].here()
        overrun = _overrun(self._budget, guards[0].policy if guards else job_options())
        if overrun is None:
            return
        text = f"too many samples could not be loaded ({overrun}; the last raised"
        self._batches_over_budget += 1
        heard = [guard for guard in guards if guard.will_vote()]
        if not (heard and can_go_on) or self._batches_over_budget > RATE_WINDOW_STEPS:
            error = self.last_error.in_full()
            raise SkipBudgetError(f"safestep: {text} {error}) on rank {job.rank()}.")
        for guard in heard:
            notes = [(Cause.BAD_SAMPLES, f"{text} {self.last_error.without_text()})")]
            guard.step.forwards.append(ForwardPass(IndexRecords(), votes_before=0, notes=notes))


def _overrun(budget: Budget, policy: Policy) -> str | None:
    overrun = budget.overrun(policy)
    return overrun and overrun.replace("steps", "batches").replace("skipped", "lost")
