"""Which checkpoint a call of ``train()`` or ``fit()`` goes on from, and what it says about it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import os
import time
import zlib
from pathlib import Path
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.checkpoints.flaws import flaw_of
from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.errors import SetupError
from safestep.events import Event, Show, emit
from safestep.events.notices import (
    INEXACT_RESUME,
    OTHER_JOB,
    UNGUARDED,
)
from safestep.policy import Policy
from safestep.recovery.resuming import job_record
from safestep.recovery.resuming.attempts import ATTEMPT_FILE, Attempts, checksum_of_program
from safestep.recovery.resuming.choice import Chooser, NewestCheckpoints, Request
from safestep.recovery.resuming.identity import (
    ATTRIBUTES,
    CODE,
    ESSENTIAL,
    INCIDENTAL,
    LATE,
    LATE_UNSEEDED_DATA,
    SOURCE,
    UNSEEDED_DATA,
    Identity,
    JobFacts,
)
from safestep.recovery.resuming.job_record import JobRecord
from safestep.recovery.resuming.search import Found, Search, checksum_of_path
from safestep.recovery.saving import hosts, latest
from safestep.runtime import log_dir_for, runtime
from safestep.text import list_some, printable

_DECISIVE = ESSENTIAL, UNSEEDED_DATA


class _Calls(list[list[Any]]):
    """The id and the digests of each call that this process has made."""

    outlasts_reset = True

    def after_fork(self) -> None:
        self.clear()


class Resume:
    """One call of ``train()`` or ``fit()``. Every rank makes one, and the first rank decides."""

    def __init__(self, search: Search, facts: JobFacts, policy: Policy, voters: Voters) -> None:
        """A collective. Only the first rank's ``facts`` count."""
        self._search, self._policy, self._voters = search, policy, voters
        self._keyword = search.keyword
        # Whether the next start of the same command will look for this job's checkpoints.
        self._resumes_itself = False
        self._log_dir = os.path.abspath(log_dir_for(policy))
        self._has_seen_rows = facts.has_seen_rows
        self._home = search.homes[0]
        self._is_remote = latest.is_remote(self._home)
        own = JobRecord(f"job-{os.urandom(4).hex()}", facts.identity(), policy.job_name)
        own.earlier_calls, own.process = list(runtime[_Calls]), job_record.describe_process()
        own.call = len(own.earlier_calls)
        own.place = checksum_of_path(search.pattern())
        self._record = self._of_first_rank(own)
        assert self._record.identity is not None
        self._identity = self._record.identity
        # The checkpoint of this same job that is loaded, if any.
        self.resumed: Found | None = None

    def choose(self, request: Request, named: str | None = None) -> str | None:
        """Every rank must ask. Returns what to load, or raises if that is in doubt."""
        if self._is_remote:
            emit(Event(f"recover cannot resume by itself from {printable(self._home)}.", UNGUARDED))
            return named
        self._resumes_itself = request is not Request.FRESH_START
        record, origin = self._record, None
        if named is not None:
            read = self._search.read(Path(named)) if os.path.exists(named) else None
            origin = read if isinstance(read, JobRecord) else None
            record.origin = [checksum_of_path(named), origin and [origin.id, origin.step]]
        found, verdict = self._agree(request, origin)
        runtime[_Calls].append([record.id, self._identity.digests])
        own = [each for each in found if each.record.id == verdict["own"]]
        if request is Request.NAMED:  # not those from before a rollback
            own = [each for each in own if each.record.origin == record.origin]
        if verdict["own"] is not None or request is Request.NOTHING:
            path = self._newest_complete(own)
            self.resumed = next((each for each in own if each.path == path), None)
        elif request is Request.LATEST and named is None:
            path = self._newest_complete([each for each in found if each.is_at_home])
        else:
            path = None
        return named if path is None else str(path)

    def begin(self, step: int, late: JobFacts | None = None) -> None:
        """Every rank must call this, once it has loaded. ``late``: what was not known before."""
        identity = late.identity() if late else None
        steps, identities = zip(*self._gather([step, identity and vars(identity)]), strict=True)
        if len(set(steps)) > 1:
            by_rank = zip(self._voters.ranks, steps, strict=True)
            behind = [rank for rank, its in by_rank if its < max(steps)]
            raise SetupError(
                f"safestep: {job.describe_ranks(behind)} found no checkpoint of step {max(steps)} "
                f"in {printable(self._home)}, as others did. Give all ranks the same files."
            )
        if identities[0]:
            self._add_late_facts(Identity(**identities[0]))

    def how_to_resume(self, copy_to: str | None = None, is_found: bool = True) -> str:
        """A sentence to follow the path of a checkpoint that was just saved.

        ``copy_to`` names the hosts that lack it. ``is_found``: whether it lies where a start looks.
        """
        is_automatic = self._resumes_itself and is_found
        action = "run the same command" if is_automatic else f"pass that as {self._keyword}"
        if copy_to is not None:
            return f"A restart needs it on every host: copy it to {copy_to} before you {action}."
        return "Run the same command to go on." if is_automatic else f"To go on, {action}."

    def attempts(self) -> Attempts:
        """The count of this job's failures."""
        groups, own = (ESSENTIAL, ATTRIBUTES, CODE, LATE), self.resumed
        digests = [self._identity.digests.get(group) for group in groups]
        place = ascii([self._record.place, self._record.call, digests[0]])
        key = f"{zlib.crc32(place.encode()):08x}"
        earlier = own.record.identity if own else None
        is_unchanged = earlier and all(self._identity.matches(earlier, each) for each in groups)
        return Attempts(
            job_record.note_in_log_dir(self._log_dir, key, ATTEMPT_FILE),
            own.path if own else None,
            checksum_of_program(self._policy, digests),
            own.record.failed_step if own and is_unchanged else None,
            self._record,
        )

    def record_of(self, step: int, is_final: bool) -> str:
        """For a checkpoint to hold. Free of collectives."""
        changes: dict[str, Any] = {"step": step, "is_final": is_final, "time": time.time()}
        return dataclasses.replace(self._record, **changes).dumps()

    def training_has_ended(self) -> None:
        if self._is_remote or not self._voters.is_first:
            return
        with quietly(), contextlib.suppress(OSError):
            self._search.forget_old_attempt()
            own = (each for each in self._search.find() if each.record.id == self._record.id)
            newest = next(own, None)
            if newest and newest.record.identity and not newest.record.is_final:
                job_record.note_finished(newest.path, newest.record, self._log_dir)

    def _agree(self, request: Request, origin: JobRecord | None) -> tuple[list[Found], Any]:
        """The checkpoints on this rank's disk, and the verdict that holds for all ranks."""
        found: list[Found] = []
        verdict = None
        if self._voters.is_first:
            found, verdict = self._look(request, origin, may_look_up=True)
        verdict = self._gather(verdict)[0]
        # The first rank may have a new host, with an empty disk.
        own_verdict = None
        if not self._voters.is_first:
            found, own_verdict = self._look(request, origin, may_look_up=verdict["has_found"])
        if not verdict["has_found"]:
            verdicts = self._gather(own_verdict if found else None)
            verdict = next(filter(None, verdicts), verdict)
        if verdict["error"]:
            raise SetupError(printable(verdict["error"]))
        if verdict["notice"] and self._voters.is_first:
            emit(Event(verdict["notice"], OTHER_JOB))
        if self._voters.is_first or job.rank() == hosts.own_host()[0]:
            for path, job_id in verdict["in_the_way"]:
                self._set_aside(Path(path), job_id)
        vars(self._record).update(verdict["record"])
        return found, verdict

    def _look(
        self, request: Request, origin: JobRecord | None, may_look_up: bool
    ) -> tuple[list[Found], dict[str, Any]]:
        try:
            found = self._search.find(may_look_up)
        except SetupError as error:
            return [], {"has_found": True, "error": str(error)}
        chooser = Chooser(self._record, self._identity, found, self._log_dir, self._has_seen_rows)
        is_unasked = request is Request.NOTHING
        verdict = chooser.choose(request, may_refuse=is_unasked and self._search.saves_often)
        generation = 1 + max((each.record.generation for each in found), default=0)
        record = {"id": self._record.id, "generation": generation, "origin": self._record.origin}
        if verdict.own:
            record |= {"id": verdict.own.record.id, "origin": verdict.own.record.origin}
        elif origin and origin.id not in dict(self._record.earlier_calls) and self._is_like(origin):
            # The script has chosen one of this job's own checkpoints.
            record["id"], verdict = origin.id, NewestCheckpoints()
        will_save = not (verdict.own and verdict.own.record.is_final)
        at_risk = chooser.at_risk() if is_unasked and will_save and self._search.overwrites else []
        in_the_way = [
            [str(each.path), each.record.id]
            for each in at_risk
            if each.record.identity
            and each.record.id != record["id"]
            and not each.record.is_running()
        ]
        message = self._explain(request, verdict)
        return found, {
            "has_found": bool(found),
            "own": verdict.own and verdict.own.record.id,
            "record": record,
            "error": message if verdict.is_in_doubt else None,
            "notice": message,
            "in_the_way": in_the_way,
        }

    def _set_aside(self, checkpoint: Path, job_id: str) -> None:
        """Another job's unfinished work must outlive this one's saves and rotation."""
        target = self._search.set_aside(checkpoint, job_id)
        if not self._voters.is_first:
            return
        if target is None:
            outcome = "This job may write over it, so copy it now to keep it."
        else:
            outcome = f"It was moved to {target}, where that job's next start finds it."
        emit(Event(f"{checkpoint} is the newest checkpoint of another, unfinished job. {outcome}"))

    def _is_like(self, record: JobRecord) -> bool:
        earlier = record.identity
        return earlier is not None and all(self._identity.matches(earlier, g) for g in _DECISIVE)

    def _has_finished(self, found: Found) -> bool:
        return job_record.has_finished(found.path, found.record, self._log_dir)

    def _newest_complete(self, found: list[Found]) -> Path | None:
        """Every rank must call this."""
        paths = [each.path for each in found]
        folder = paths[0].parent if paths else Path(self._home)
        if paths or self._voters.is_first:
            # A save that was cut short has no record, and the user should hear of it.
            newer = itertools.takewhile(lambda path: path not in paths, self._search.listed(folder))
            incomplete = (
                p for p in itertools.islice(newer, 4) if (flaw := flaw_of(p)) and flaw.is_proven
            )
            paths = [*incomplete, *paths]
        return latest.choose(folder, paths, all_ranks_ask=True).or_unproven().announce()

    def _explain(self, request: Request, verdict: NewestCheckpoints) -> str | None:
        if verdict.own is not None:
            return self._explain_resume(verdict.own)
        if (other := verdict.other) is None:
            return None
        groups: tuple[str, ...]
        if verdict.is_in_doubt:
            groups = (ATTRIBUTES, SOURCE) if self._is_like(other.record) else _DECISIVE
            return self._doubt(other, self._difference_to(other, *groups))
        if request is Request.FRESH_START:
            return f"starting afresh, as {self._keyword} is False, though there is {other.path}."
        groups = (ATTRIBUTES, CODE, INCIDENTAL) if self._is_like(other.record) else _DECISIVE
        has_finished, is_known = self._has_finished(other), other.record.identity is not None
        state = ("a finished" if has_finished else "an unfinished") if is_known else "an earlier"
        seen = f"{other.path} is from {state} job. {self._difference_to(other, *groups)}"
        if request is not Request.NOTHING:
            is_news = is_known and (request is Request.LATEST or not has_finished)
            return f"loading what {self._keyword} asks for. {seen}" if is_news else None
        return (
            f"starting afresh, as without safestep. {seen}\n"
            f"  To go on from it instead, {self._how_to_go_on(other)}."
        )

    def _explain_resume(self, own: Found) -> str | None:
        earlier = own.record.identity
        if earlier is None:
            return f"{own.path} does not record its job, and is taken for this one's."
        groups = [
            g
            for g in (ESSENTIAL, UNSEEDED_DATA, ATTRIBUTES, CODE)
            if not self._identity.matches(earlier, g)
        ]
        if groups:
            return (
                f"taking {own.path} for this job's. {self._difference_to(own, *groups)}\n"
                f"  To start afresh instead, {self._how_to_start_afresh(own)}."
            )
        if self._has_finished(own):
            return (
                f"this job has finished before. To train again, {self._how_to_start_afresh(own)}."
            )
        return None

    def _difference_to(self, found: Found, *groups: str) -> str:
        earlier = found.record.identity
        if earlier is None:
            return "It does not record which."
        if all(self._identity.matches(earlier, group) for group in groups):
            return "Its command and settings were the same."
        return f"What differs: {list_some(self._identity.changes_since(earlier, *groups), 6)}."

    def _doubt(self, other: Found, difference: str) -> str:
        return (
            f"safestep: {other.path} is from an unfinished job that may not be this one. "
            f"{difference}\n  Nothing was trained or overwritten.\n"
            f"  To go on from it, {self._how_to_go_on(other)}.\n"
            f"  To start afresh, {self._how_to_start_afresh(other)}."
        )

    def _how_to_go_on(self, found: Found) -> str:
        return f"set SAFESTEP_JOB_NAME={found.record.id}, or pass it as {self._keyword}"

    def _how_to_start_afresh(self, found: Found) -> str:
        if not found.is_at_home:
            return "set SAFESTEP_JOB_NAME to a new name"
        can_refuse = self._keyword == "resume_from_checkpoint"
        return "use an empty folder" + f", or pass {self._keyword}=False" * can_refuse

    def _add_late_facts(self, late: Identity) -> None:
        """The weights are loaded by now, so a difference can only stop the job."""
        for group, source in ((LATE, LATE), (LATE_UNSEEDED_DATA, UNSEEDED_DATA)):
            self._identity.digests[group] = late.digests.get(source, "")
            self._identity.hints[group] = late.hints.get(source, {})
        error, own, name = None, self.resumed, self._record.name
        is_named = own is not None and name is not None and name in (own.record.name, own.record.id)
        if own and (earlier := own.record.identity) and not is_named:
            is_same_run = (
                self._identity.matches(earlier, CODE) and own.record.call == self._record.call
            )
            groups = [LATE] if is_same_run else [LATE, LATE_UNSEEDED_DATA]
            if not all(self._identity.matches(earlier, group) for group in groups):
                error = self._doubt(own, self._difference_to(own, *groups))
        if error := self._gather(error)[0]:
            raise SetupError(printable(error))

    def _of_first_rank(self, own: JobRecord) -> JobRecord:
        record = JobRecord.loads(self._gather(own.dumps() if self._voters.is_first else None)[0])
        return record or own

    def _gather(self, value: Any) -> list[Any]:
        return self._voters.all_gather_json(value)


def say_resuming(voters: Voters, step: int | None, path: Any, earlier_ranks: int | None) -> None:
    """``earlier_ranks`` wrote the checkpoint, if it says so."""
    if not voters.is_first:
        return
    emit(Event(f"resuming after step {step}, from {path}.", show=Show.INFO))
    if earlier_ranks and earlier_ranks != voters.size:
        message = (
            f"the number of ranks was {earlier_ranks}, and is {voters.size}. With the same batch "
            f"size and accumulation, a step now has {voters.size / earlier_ranks:.3g} times the "
            f"samples, and an epoch {earlier_ranks / voters.size:.3g} times the steps.\n"
            "  The learning rate is not scaled. In this epoch, some samples may come twice or not "
            "at all."
        )
        emit(Event(message))


def rounding_differences(model: Any) -> list[str]:
    """DDP lays out its buckets anew after a process's first step. Two ranks' sum has no order."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, DistributedDataParallel) or model.process_group.size() <= 2:
        return []
    if model.find_unused_parameters and not model.static_graph:
        return []
    return ["rounding, as DDP may add up the first step's gradients in another order"]


def say_what_differs(voters: Voters, differences: list[str]) -> None:
    """Every rank must call this, with what it could not bring back."""
    ranks_of = collections.defaultdict(list)
    for rank, theirs in voters.all_gather_json([job.rank(), differences]):
        for difference in theirs:
            ranks_of[difference].append(rank)
    if ranks_of and voters.is_first:
        lines = [f"  On {job.describe_ranks(ranks)}: {what}." for what, ranks in ranks_of.items()]
        headline = "from here on, this differs from a run that was never stopped."
        emit(Event("\n".join([headline, *lines]), INEXACT_RESUME))
