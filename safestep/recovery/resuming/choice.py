"""Decides whose checkpoints a start goes on from. It goes by records alone, and opens no file."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

from safestep.recovery.resuming.identity import (
    ATTRIBUTES,
    CODE,
    DATA,
    ESSENTIAL,
    INCIDENTAL,
    MODEL,
    SCRIPT,
    UNSEEDED_DATA,
    Identity,
)
from safestep.recovery.resuming.job_record import JobRecord
from safestep.recovery.resuming.search import Found


class Request(enum.Enum):
    """What the script has passed as ``resume_from_checkpoint`` or ``ckpt_path``."""

    NOTHING = enum.auto()
    FRESH_START = enum.auto()
    # True, or a name such as last.ckpt.
    LATEST = enum.auto()
    NAMED = enum.auto()


class Verdict(NamedTuple):
    """Each is the newest checkpoint of a job."""

    own: Found | None = None
    other: Found | None = None
    # The other may be this job with a change, and this start could overwrite it.
    is_in_doubt: bool = False


@dataclasses.dataclass
class Chooser:
    record: JobRecord
    identity: Identity
    # Newest first.
    found: list[Found]
    # The ids of the jobs that this process has already trained.
    claimed: set[str]
    has_finished: Callable[[Found], bool]
    # Whether the job's process is alive, and whether the checkpoint is complete.
    is_running: Callable[[Found], bool]
    is_complete: Callable[[Found], bool]
    has_seen_rows: bool
    # The launcher or the scheduler says that it has started this job again.
    is_restart: bool
    overwrites: bool

    def __post_init__(self) -> None:
        newest: dict[str, Found] = {}
        for each in self.found:
            newest.setdefault(each.record.id, each)
        self._jobs = [job for name, job in newest.items() if name not in self.claimed]

    def choose(self, request: Request) -> Verdict:
        jobs = [job for job in self._jobs if self._fits(request, job.record)]
        if own := self._with_this_name(jobs) or self._with_this_identity(jobs):
            return Verdict(own)
        at_home = [job for job in self._jobs if job.is_at_home]
        other = next(filter(self.is_complete, at_home or self._jobs), None)
        is_at_risk = request is Request.NOTHING and self.overwrites and bool(at_home)
        return Verdict(None, other, bool(is_at_risk and other and self._is_in_doubt(other)))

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
        near = [job for job in jobs if job.is_at_home or (may_move and not self.is_running(job))]
        job = self._most_alike(near)
        by_call = (j for j in jobs if j.goes_by_call and j.record.call == self.record.call)
        job = job or next(by_call, None)
        return job if job and (not self.has_finished(job) or self._repeats(job)) else None

    def _most_alike(self, jobs: list[Found]) -> Found | None:
        """Trials of a sweep may have one identity. Of equals, ``max`` takes the newest."""

        def likeness(job: Found) -> tuple[bool, bool]:
            _, attributes, incidental = self._likeness(_digests_of(job.record))
            return attributes, incidental or job.record.call == self.record.call

        alike = (job for job in jobs if self._likeness(_digests_of(job.record))[0])
        return max(
            (j for j in alike if not self._is_another_call(j.record)), key=likeness, default=None
        )

    def _likeness(self, digests: dict[str, str]) -> tuple[bool, bool, bool]:
        """Whether it can be the same job, and two ever closer signs that it is."""

        def same(group: str) -> bool:
            return self.identity.digests.get(group) == digests.get(group)

        can_be = same(ESSENTIAL) and (same(UNSEEDED_DATA) or same(CODE))
        return can_be, same(ATTRIBUTES) and same(UNSEEDED_DATA), same(INCIDENTAL)

    def _is_another_call(self, record: JobRecord) -> bool:
        """Whether the lists of calls show that this call and that one both belong to the script."""
        own = self.record
        if own.call == record.call:
            return False
        if own.call < record.call:
            before = [self._likeness(digests) for _, digests in record.earlier_calls[own.call :]]
            return any(each[0] and each >= self._likeness(_digests_of(record)) for each in before)
        theirs = _digests_of(record)
        return any(
            all(digests.get(group) == theirs.get(group) for group in (ESSENTIAL, UNSEEDED_DATA))
            for _, digests in own.earlier_calls
        )

    def _repeats(self, job: Found) -> bool:
        """Whether a finished job is still this one. If it is, this start takes no step.

        So here any known change counts, unless the script as a whole has yet to finish.
        """
        earlier = job.record.identity
        if earlier is not None and not self._likeness(earlier.digests)[1]:
            return False
        later = (
            j for j in self._jobs if any(job.record.id == c[0] for c in j.record.earlier_calls)
        )
        if not all(map(self.has_finished, later)):
            return True
        if earlier is None or not self.identity.matches(earlier, CODE):
            return False
        is_unchanged = self.identity.matches(earlier, INCIDENTAL) or not job.record.is_final
        return self.is_restart or (job.is_at_home and self.has_seen_rows and is_unchanged)

    def _is_in_doubt(self, job: Found) -> bool:
        record, earlier = job.record, job.record.identity
        if self.has_finished(job) or self._has_another_name(record):
            return False
        if self._is_another_call(record):
            return False
        trained = (each.record for each in self.found if each.record.id in self.claimed)
        if any(each.call >= record.call and each.order > record.order for each in trained):
            return False  # this process has already taken the folder over
        if earlier is None:
            return record.call == self.record.call
        differs = {fact: self.identity.differs_in(earlier, fact) for fact in (SCRIPT, MODEL, DATA)}
        is_other_fold = differs[DATA] and record.call != self.record.call
        return not (is_other_fold or (differs[SCRIPT] and differs[MODEL]))


def _digests_of(record: JobRecord) -> dict[str, str]:
    return record.identity.digests if record.identity else {}
