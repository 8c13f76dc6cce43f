"""Names each bad sample, and bounds those that are left out. This runs in the training process."""

from __future__ import annotations

from typing import Any

from safestep import job
from safestep.diagnostics import quietly
from safestep.errors import SkipBudgetError
from safestep.events import Event, Show, emit
from safestep.events.notices import BAD_SAMPLE
from safestep.policy import Policy
from safestep.runtime import job_options, runtime
from safestep.samples import datasets
from safestep.samples.fetching import Culprit, Failure
from safestep.samples.repairs import RepairReport, with_stand_ins
from safestep.step.batch_messages import tell_rows, tell_sample
from safestep.step.evidence import ForwardPass
from safestep.step.faults import Cause
from safestep.step.guard import Guards
from safestep.step.history import RATE_WINDOW_STEPS, Budget
from safestep.step.index_records import IndexRecords

_MOST_REMEMBERED = 100_000
# A script that catches its loader's errors may meet any number of them.
_MOST_ERRORS_TOLD = 8
_OPTION = 'on_bad_sample="skip" (SAFESTEP_ON_BAD_SAMPLE=skip)'


class BadSamples:
    """One process's, over all its loaders. Its budget counts batches where a guard's has steps."""

    def __init__(self) -> None:
        self._budget = Budget()
        # Hashes of the samples that have been reported. A key may be a long text.
        self._named: set[int] = set()
        self._batches_over_budget = self._errors = 0
        # Why the last sample was lost: its error, or its flaws.
        self._last: Failure | list[str] = []

    def count_good_batch(self) -> None:
        self._budget.count_update()

    def record(
        self, report: RepairReport, has_batch: bool, dataset: Any, keys: list[Any] | None
    ) -> list[Any] | None:
        """Returns the keys that the batch now has, if they are known."""
        lost = {place: Failure(*error) for place, error in report.errors} | dict(report.left_out)
        for place, self._last in lost.items():
            with quietly():
                self._name_lost(dataset, None if keys is None else keys[place])
        if report.passing and not report.errors:
            with quietly():
                self._tell_of_retry(dataset, Failure(*report.passing))
        size = len(keys or lost) or 1
        if len(lost) >= size:
            self._budget.count_skip()
        else:
            self._budget.count_update(len(lost), size)
        if lost:
            self._enforce_budget(can_go_on=has_batch)
        if keys is None or len(lost) >= size:
            return None
        return with_stand_ins(keys, set(lost), [k for n, k in enumerate(keys) if n not in lost])

    def name_culprit(self, culprit: Culprit, dataset: Any, keys: list[Any], can_skip: bool) -> None:
        """For an error that goes on to the script."""
        self._errors += 1
        if self._errors > _MOST_ERRORS_TOLD:
            return
        where, failure = f"on rank {job.rank()}", culprit.failure
        if culprit.place is None:
            rows = [datasets.own_row(dataset, key)[1] for key in keys]
            advice = f" {_OPTION} names a sample that raises, and leaves it out." * can_skip
            if None not in rows:
                text = f"the batch of {tell_rows(rows, len(rows))} raised {failure.kind} {where}."
                emit(Event(text + advice, BAD_SAMPLE, once=True))
        elif sample := self._new_sample(dataset, keys[culprit.place], "raised"):
            error, advice = failure.without_text(), f"\n  {_OPTION} would leave it out." * can_skip
            text = f"loading {_which(sample)} {where} raised {error}.{advice}"
            emit(Event(text, BAD_SAMPLE))
            _record(text, error=error, **sample)

    def why_last_was_lost(self, in_full: bool) -> str:
        if not isinstance(self._last, Failure):
            return f"was not finite ({', '.join(self._last)})"
        return f"raised {self._last.in_full() if in_full else self._last.without_text()}"

    def _name_lost(self, dataset: Any, key: Any) -> None:
        if not (sample := self._new_sample(dataset, key, "lost")):
            return
        lead, why = f"skipped {_which(sample)} on rank {job.rank()}, as", self._last
        if isinstance(why, Failure):
            emit(Event(f"{lead} loading it raised {why.in_full()}.", BAD_SAMPLE))
            error = why.without_text()
            _record(f"{lead} loading it raised {error}.", action="skip", error=error, **sample)
        else:
            flaws = ", ".join(why)
            text = f"{lead} it has cost a step and is still not finite: {flaws}."
            emit(Event(text, BAD_SAMPLE))
            _record(text, action="skip", error=flaws, non_finite=why, **sample)

    def _tell_of_retry(self, dataset: Any, error: Failure) -> None:
        if sample := self._new_sample(dataset, None, "retried"):
            lead = f"loaded a batch again on rank {job.rank()}, as the first try raised"
            emit(Event(f"{lead} {error.in_full()}.", BAD_SAMPLE))
            short = error.without_text()
            _record(f"{lead} {short}.", action="retry", error=short, **sample)

    def _new_sample(self, dataset: Any, key: Any, what_happened: str) -> dict[str, Any] | None:
        """Its part of an incident, unless this has been told of it already."""
        dataset, row = datasets.own_row(dataset, key)
        if (digest := hash((id(dataset), row, what_happened))) in self._named:
            return None
        if len(self._named) < _MOST_REMEMBERED:
            self._named.add(digest)
        sample: dict[str, Any] = {"fields": datasets.fields_of(dataset, row)}
        return sample | ({} if row is None else {"dataset_row": row})

    def _enforce_budget(self, can_go_on: bool) -> None:
        """All ranks stop at the next vote. Where none may come, this one stops as it would have."""
        guards = runtime[Guards].here()
        overrun = _overrun(self._budget, guards[0].policy if guards else job_options())
        if overrun is None:
            return
        what = "could not be loaded" if isinstance(self._last, Failure) else "were left out"
        text = f"too many samples {what} ({overrun}; the last"
        self._batches_over_budget += 1
        heard = [guard for guard in guards if guard.will_vote()]
        if not (heard and can_go_on) or self._batches_over_budget > RATE_WINDOW_STEPS:
            why = self.why_last_was_lost(in_full=True)
            raise SkipBudgetError(f"safestep: {text} {why}) on rank {job.rank()}.")
        for guard in heard:
            notes = [(Cause.BAD_SAMPLES, f"{text} {self.why_last_was_lost(in_full=False)})")]
            guard.step.forwards.append(ForwardPass(IndexRecords(), votes_before=0, notes=notes))


def _which(sample: dict[str, Any]) -> str:
    return tell_sample(sample) if "dataset_row" in sample else "a sample whose row is not known"


def _record(message: str, **fields: Any) -> None:
    """Apart from the log line, which ``silence`` leaves out and which may quote the sample."""
    incident = {"kind": "sample", "cause": BAD_SAMPLE, **fields}
    emit(Event(message, show=Show.NOWHERE, incident=incident))


def _overrun(budget: Budget, policy: Policy) -> str | None:
    overrun = budget.overrun(policy)
    return overrun and overrun.replace("steps", "batches").replace("skipped", "lost")
