"""One call of ``train()`` or ``fit()``: it resumes, stops, rolls back, and saves when it fails."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from safestep import job
from safestep.comm.voters import Voters
from safestep.errors import SafeStepError
from safestep.policy import Policy
from safestep.recovery.healing.healing import Healing
from safestep.recovery.loop import Boundary, Loop
from safestep.recovery.rescue.rescue import Rescue
from safestep.recovery.resuming.choice import Request
from safestep.recovery.resuming.identity import JobFacts
from safestep.recovery.resuming.resume import Resume
from safestep.recovery.resuming.search import Search
from safestep.recovery.saving import hosts
from safestep.recovery.saving.latest import is_remote
from safestep.recovery.saving.save import why_not_saved
from safestep.recovery.stopping.evaluation_stop import EvaluationStop
from safestep.recovery.stopping.signals import Listener
from safestep.recovery.stopping.stops import FrameworkStops
from safestep.runtime import runtime
from safestep.step.guard import Adapter
from safestep.step.stop_requests import StopRequests
from safestep.text import list_some, printable


class Run:
    """Every rank makes one. Its methods are in the order in which an adapter calls them.

    Without ``recover`` it only has votes carry the signals that the framework itself handles.
    ``healing`` answers a divergence, with or without it.
    """

    # From listen() on.
    _stops: FrameworkStops

    def __init__(self, policy: Policy, voters: Voters) -> None:
        self.policy, self.voters = policy, voters
        self.healing = Healing(policy, voters, state_is_lost=self.update_begins)
        self._resume: Resume | None = None
        self._loop: Loop | None = None
        self._rescue: Rescue | None = None
        # These three name an evaluation in the job's store, which may outlive a restart.
        self._id = ""
        self._boundaries = self._evaluations = 0

    def choose_checkpoint(
        self, search: Search, facts: JobFacts, request: Request | None, named: str | None
    ) -> str | None:
        """With ``recover``: what the framework must load. A collective.

        It raises if that is in doubt. Only the first rank's ``facts`` count. Without a
        ``request``, checkpoints record their job, and the choice is left to the script.
        """
        self._resume = Resume(search, facts, self.policy, self.voters)
        path = named if request is None else self._resume.choose(request, named)
        self.healing.resumes_own_job = self.resumes_own_job
        return path

    @property
    def resumes_own_job(self) -> bool:
        return self._resume is not None and self._resume.resumed is not None

    def listen(self, undo: contextlib.ExitStack) -> None:
        """Until ``undo`` closes, a signal or the deadline is a request to stop."""
        self._stops = FrameworkStops(self.policy, self.voters.size)
        undo.callback(self._stops.close)

    def begin(
        self, loop: Loop | None, adapter: Adapter | None, late: JobFacts | None = None
    ) -> None:
        """Call it once the checkpoint is loaded. A collective.

        ``loop`` is None without ``recover``, and ``adapter`` if nothing trains under guard.
        ``late`` has the facts that were not known before the load.
        """
        self._id = self.voters.all_gather_json(os.urandom(6).hex())[0]
        self._loop, self._rescue = loop, None
        if loop is None or self._resume is None:
            return
        self._resume.begin(loop.step(), late)
        if adapter is not None:
            rescue = Rescue(loop, adapter, self.voters, self._resume)
            rescue.start()
            self._rescue = rescue

    def update_begins(self) -> None:
        """Call it after each vote. The state is then of no completed step until a boundary."""
        if self._rescue is not None:
            self._rescue.update_begins()

    def boundary(self, kind: Boundary) -> None:
        """Every rank must report each boundary but ``STEP``. A stop raises ``SystemExit``."""
        requests = runtime[StopRequests]
        if kind is not Boundary.STEP:
            self._boundaries, self._evaluations = self._boundaries + 1, 0
            if kind is Boundary.END:
                requests.agree(self.voters.all_gather_json([job.rank(), sorted(requests.own)]))
            if self._loop is not None and self._must_stop(self._loop, kind):
                self._save_and_exit(self._loop, kind)
        if self._rescue is not None:
            self._rescue.mark(kind)

    def causes_due(self) -> Collection[str]:
        """Without ``recover``: what the framework's own handlers must act on after this batch."""
        requests = runtime[StopRequests]
        return requests.own if self._stops.is_unheard() else requests.agreed

    def evaluation(self, batches: float, only: str | None = None) -> EvaluationStop:
        """For an evaluation that all ranks begin, and may leave after any batch."""
        self._evaluations += 1
        name = f"{self._id}/{self._boundaries}/{self._evaluations}"
        return EvaluationStop(name, batches, self.voters.size, only)

    def job_record(self, step: int, is_last_step: bool) -> str | None:
        """The text that each checkpoint must hold, to tell whose it is. Free of collectives."""
        is_final = is_last_step and not runtime[StopRequests].agreed
        return None if self._resume is None else self._resume.record_of(step, is_final)

    def fail(self, error: Exception) -> None:
        """Call it with an error that ends the loop, before the framework cleans up."""
        if self._rescue is not None:
            self._rescue.save_after(error)

    def rescue(self) -> None:
        """Call it, on any thread, before the framework kills this rank for another's failure."""
        if self._rescue is not None:
            self._rescue.save_alone()

    def finish(self) -> None:
        """Call it once training has ended well."""
        if self._rescue is not None:
            self._rescue.forget_failures()
        if self._resume is not None:
            self._resume.training_has_ended()

    def _must_stop(self, loop: Loop, kind: Boundary) -> bool:
        if kind is Boundary.BATCH and not self.healing.is_leaving_out:
            self._stops.is_unheard()
        if not runtime[StopRequests].agreed:
            return False
        return not any(self.voters.all_gather_json(bool(loop.defers_stop(kind))))

    def _hosts_without(self, loop: Loop, path: str) -> str | None:
        """Those whose own disk lacks what a resume loads. A collective."""
        host = None
        if job.rank() == hosts.own_host()[0] and not self.voters.is_first and not is_remote(path):
            with contextlib.suppress(OSError):
                is_own = hosts.may_have_own_disks(Path(loop.folder()))
                if is_own and not (os.path.exists(path) and loop.is_resumable(Path(path))):
                    host = job.identity()["host"]
        names = dict.fromkeys(filter(None, self.voters.all_gather_json(host)))
        return list_some(list(names), 4) if names else None

    def _save_and_exit(self, loop: Loop, kind: Boundary) -> NoReturn:
        requests = runtime[StopRequests]
        voters, step = self.voters, loop.step()
        with requests.saving():
            path = loop.save_at(kind)
            voters.all_gather_json(None)  # every rank has written its part
            if why := voters.all_gather_json(why_not_saved(path) if voters.is_first else None)[0]:
                raise SafeStepError(
                    printable(
                        f"safestep: {requests.describe()}, but step {step} was not saved to "
                        f"{path}: {why}. Check that the folder can be written and has room."
                    )
                )
            runtime[Listener].stay_until_exit()
            copy_to = self._hosts_without(loop, path)
            if voters.is_first and self._resume is not None:
                who = "All ranks saved" if voters.size > 1 else "Saved"
                message = f"{requests.describe()}. {who} step {step} to {printable(path)}."
                self._stops.announce(f"{message} {self._resume.how_to_resume(copy_to)}", step, path)
            voters.all_gather_json(None)  # a launcher ends all ranks as soon as one has exited
        loop.after_stop()
        with contextlib.suppress(SystemExit):
            runtime[Listener].call_earlier_handlers()
        raise SystemExit(self.policy.stop_exit_code)
