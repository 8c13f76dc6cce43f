"""Decides whose checkpoints a start goes on from. It goes by their records alone."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

from safestep.checkpoints.flaws import flaw_of
from safestep.recovery.resuming.identity import (
    ATTRIBUTES,
    CODE,
    DATA,
    ESSENTIAL,
    INCIDENTAL,
    MODEL,
    SCRIPT,
    SOURCE,
    UNSEEDED_DATA,
    Identity,
)
from safestep.recovery.resuming.job_record import JobRecord, has_finished
from safestep.recovery.resuming.restart_record import is_announced_restart
from safestep.recovery.resuming.search import Found


class Request(enum.Enum):
    """What the script has passed as ``resume_from_checkpoint`` or ``ckpt_path``."""

    NOTHING = enum.auto()
    FRESH_START = enum.auto()
    # True, or a name such as last.ckpt.
    LATEST = enum.auto()
    NAMED = enum.auto()


class NewestCheckpoints(NamedTuple):
    """Each is the newest checkpoint of a job."""

    own: Found | None = None
    # Without an own one: the job that the user should hear of.
    other: Found | None = None
    # The other is unfinished, and may be this job with a change. So this start must not train.
    is_in_doubt: bool = False


class _Likeness(NamedTuple):
    """Of another start to this one. The order of these tuples is that of closeness."""

    may_be_same_job: bool
    has_same_values: bool
    has_same_incidentals: bool


@dataclasses.dataclass
class Chooser:
    record: JobRecord
    identity: Identity
    # Newest first.
    found: list[Found]
    log_dir: str
    # Whether the fingerprint has read any of the data.
    has_seen_rows: bool

    def __post_init__(self) -> None:
        # The jobs that this process has already trained.
        self._trained = {name for name, _ in self.record.earlier_calls}
        newest: dict[str, Found] = {}
        for each in self.found:
            newest.setdefault(each.record.id, each)
        self._jobs = [job for name, job in newest.items() if name not in self._trained]

    def choose(self, request: Request, may_refuse: bool) -> NewestCheckpoints:
        jobs = [job for job in self._jobs if self._fits(request, job.record)]
        if own := self._with_this_name(jobs) or self._with_this_identity(jobs):
            return NewestCheckpoints(own)
        if may_refuse and (doubted := next(filter(self._is_in_doubt, self.at_risk()), None)):
            return NewestCheckpoints(None, doubted, is_in_doubt=True)
        at_home = [job for job in self._jobs if job.is_at_home]
        return NewestCheckpoints(
            None, next(filter(None, map(self._complete, at_home or self._jobs)), None)
        )

    def at_risk(self) -> list[Found]:
        """The newest complete checkpoint of each unfinished job, if this start saves beside it."""
        jobs = (job for job in self._jobs if job.is_at_home and not self._has_finished(job))
        return [each for each in map(self._complete, jobs) if each and each.is_at_home]

    def _complete(self, job: Found) -> Found | None:
        """A job that was killed in a save still has its earlier checkpoints."""
        its = (each for each in self.found if each.record.id == job.record.id)
        return next((each for each in its if flaw_of(each.path) is None), None)

    def _has_finished(self, job: Found) -> bool:
        return has_finished(job.path, job.record, self.log_dir)

    def _fits(self, request: Request, record: JobRecord) -> bool:
        """What the script passes wins, unless the job has since gone on from it."""
        if request is Request.FRESH_START or self._has_another_name(record):
            return False
        if self.record.origin is None:
            return True
        path, named = self.record.origin
        if request is Request.LATEST and (not record.identity or (named and named[0] == record.id)):
            return True
        # Rotation may have deleted the named checkpoint by now.
        return record.origin in ([path, named], [path, None]) or (
            named is None and record.origin is not None and record.origin[0] == path
        )

    def _has_another_name(self, record: JobRecord) -> bool:
        return bool(self.record.name and record.name and not self._has_this_name(record))

    def _has_this_name(self, record: JobRecord) -> bool:
        return self.record.name is not None and self.record.name in (record.name, record.id)

    def _with_this_name(self, jobs: list[Found]) -> Found | None:
        """One name covers all calls of a script, so they are still told apart."""
        named = [job for job in jobs if self._has_this_name(job.record)]
        same_call = (job for job in named if job.record.call == self.record.call)
        return self._most_alike(named) or next(same_call, None)

    def _with_this_identity(self, jobs: list[Found]) -> Found | None:
        # A new name starts a new job, unless that would overwrite this same one.
        may_move = self.record.name is None
        near = [j for j in jobs if j.is_at_home or (may_move and not j.record.is_running())]
        by_call = (j for j in jobs if j.goes_by_call and j.record.call == self.record.call)
        job = self._most_alike(near) or next(by_call, None)
        return job if job and (not self._has_finished(job) or self._repeats(job)) else None

    def _most_alike(self, jobs: list[Found]) -> Found | None:
        """Trials of a sweep may have one identity. Of equals, ``max`` takes the newest."""

        def closeness(job: Found) -> tuple[bool, bool]:
            likeness = self._likeness(job.record.digests)
            is_same_call = job.record.call == self.record.call
            return likeness.has_same_values, likeness.has_same_incidentals or is_same_call

        alike = (job for job in jobs if self._likeness(job.record.digests).may_be_same_job)
        own_call = (job for job in alike if not self._is_another_call(job.record))
        return max(own_call, key=closeness, default=None)

    def _likeness(self, digests: dict[str, str]) -> _Likeness:
        def same(*groups: str) -> bool:
            return all(self.identity.digests.get(each) == digests.get(each) for each in groups)

        is_edited = not same(ATTRIBUTES) and not same(SOURCE)
        has_other_data = not same(UNSEEDED_DATA) and not same(CODE)
        may_be_same_job = same(ESSENTIAL) and not is_edited and not has_other_data
        return _Likeness(may_be_same_job, same(ATTRIBUTES, UNSEEDED_DATA), same(INCIDENTAL))

    def _is_another_call(self, record: JobRecord) -> bool:
        """Whether the lists of calls show that this call and that one both belong to the script."""
        own = self.record
        if own.call == record.call:
            return False
        if own.call < record.call:  # this one is at least as like a call that came before that
            before = (self._likeness(digests) for _, digests in record.earlier_calls[own.call :])
            its = self._likeness(record.digests)
            return any(each.may_be_same_job and each >= its for each in before)
        return any(  # this process has already made that call
            all(
                digests.get(each) == record.digests.get(each) for each in (ESSENTIAL, UNSEEDED_DATA)
            )
            for _, digests in own.earlier_calls
        )

    def _repeats(self, job: Found) -> bool:
        """Whether a finished job is still this one. If it is, this start takes no step.

        So here any known change counts, unless the script as a whole has yet to finish.
        """
        earlier = job.record.identity
        if earlier is not None and not self._likeness(earlier.digests).has_same_values:
            return False
        later = (j for j in self._jobs if job.record.id in dict(j.record.earlier_calls))
        if not all(map(self._has_finished, later)):
            return True
        if earlier is None or not self.identity.matches(earlier, CODE):
            return False
        is_unchanged = self.identity.matches(earlier, INCIDENTAL) or not job.record.is_final
        return is_announced_restart() or (job.is_at_home and self.has_seen_rows and is_unchanged)

    def _is_in_doubt(self, job: Found) -> bool:
        """Given an unfinished job that is not known to be this one."""
        record, earlier = job.record, job.record.identity
        if self._has_another_name(record) or self._is_another_call(record):
            return False
        trained = (each.record for each in self.found if each.record.id in self._trained)
        if any(each.call >= record.call and each.order > record.order for each in trained):
            return False  # this process has already taken the folder over
        if earlier is None:
            return record.call == self.record.call
        changes = set(self.identity.changes_since(earlier, ESSENTIAL, UNSEEDED_DATA, SOURCE))
        # A script that leaves out the folds that are done makes the next one an earlier call.
        is_other_fold = changes == {DATA} and self.record.call < record.call
        return not (is_other_fold or {SCRIPT, MODEL} <= changes)
