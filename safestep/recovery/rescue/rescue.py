"""With ``recover``: saves the last completed step of a job that is about to fail."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safestep import job
from safestep.backends.wrappers import wrapper_chain
from safestep.comm import process_groups
from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.errors import BadIndexError, SafeStepError
from safestep.events import Event, Show, emit, incidents, records
from safestep.recovery.loop import Boundary, Loop, Mark
from safestep.recovery.rescue.last_step import CannotSave, LastStep
from safestep.recovery.rescue.survivor import (
    Survivor,
    on_a_free_stream,
    remove_drafts,
    sharding_of,
    why_ranks_differ,
)
from safestep.recovery.resuming.data_position import checksums_of_streams
from safestep.recovery.resuming.resume import Resume
from safestep.recovery.saving import hosts
from safestep.recovery.saving.latest import is_remote, newest_complete_checkpoint
from safestep.recovery.saving.save import why_not_saved
from safestep.runtime import log_dir_for, runtime
from safestep.step.guard import Adapter
from safestep.text import printable
from safestep.watch.endings import ending_at_destroy
from safestep.watch.hosts import on_lost_host
from safestep.watch.snapshot import CUT_OFF, TIMED_OUT
from safestep.watch.termination import add_last_work

# A save that hangs must not keep a dead job on its GPUs.
_LONGEST_SAVE_S = 600.0


class Rescue:
    """One rank's, for one call of ``train()`` or ``fit()``."""

    def __init__(self, loop: Loop, adapter: Adapter, voters: Voters, resume: Resume) -> None:
        self._loop, self._adapter, self._voters, self._resume = loop, adapter, voters, resume
        self._attempts = resume.attempts()
        self._folder = None if is_remote(loop.folder()) else Path(loop.folder())
        model, optimizers, _ = loop.trained()
        chain = wrapper_chain(model)
        # Why no rank can save alone, if none can.
        self._obstacle = sharding_of(chain)
        device = adapter.models[0].device()
        self._last_step = LastStep(None if self._obstacle else chain[-1], device, self._schedule)
        if self._obstacle is None and voters.size > 1:
            self._obstacle = why_ranks_differ(chain, optimizers, voters)
        if self._obstacle is None and self._folder is None:
            self._obstacle = "the folder is not a mounted one"
        self._survivor = Survivor(loop)
        self._has_compared_streams = False
        self._own_streams: list[str] | None = None
        self._log_dir = log_dir_for(adapter.policy)
        self._lock, self._one_save_at_a_time = threading.Lock(), threading.Lock()
        self._lost_hosts = 0
        self._worker: threading.Thread | None = None
        self._deadline = 0.0
        self._abort_hooks = AbortHooks(self.save_alone)

    def start(self) -> None:
        """A collective. Raises if the job keeps failing at one step."""
        refusal = None
        if self._voters.is_first and self._folder is not None:
            with quietly(), contextlib.suppress(OSError):
                run_dir = incidents.run_dir(self._log_dir).absolute()
                refusal = self._attempts.begin(run_dir, self._loop.step())
                remove_drafts(self._folder)
        if refusal := self._gather(refusal)[0]:
            if self._voters.is_first:
                self._tell("repeated_failure", refusal, Show.NOWHERE, step=None, action="raise")
            raise SafeStepError(f"safestep: {printable(refusal)}")
        undo = self._adapter.undo
        undo.callback(add_last_work(self.save_alone))
        undo.callback(on_lost_host(self._save_and_go_on))
        undo.callback(self._abort_hooks.remove)
        undo.callback(self._await_worker)  # the framework is about to take the model apart
        self._abort_hooks.cover_new_groups()

    def update_begins(self) -> None:
        """An aborted collective ends with whatever its buffer held, and the host goes on."""
        self._abort_hooks.cover_new_groups()
        doubt = None
        if self._nccl_has_failed():
            self.save_alone(can_go_on=False)
            doubt = "an update has followed an error in NCCL"
        self._last_step.update_begins(doubt)

    def mark(self, kind: Boundary) -> None:
        """Note the step to save if the next one fails. The first ``BATCH`` has a collective."""
        if kind is Boundary.BATCH and not self._has_compared_streams and self._obstacle is None:
            self._has_compared_streams = True
            by_rank = self._gather(checksums_of_streams(self._last_step.device))
            # Ranks that draw the same numbers may rely on it, so a dead one must not start anew.
            own = [name for name in by_rank[0] if len({each[name] for each in by_rank}) > 1]
            self._own_streams = own if len(by_rank) > 1 and len(own) < len(by_rank[0]) else None
        with quietly():
            if (counters := self._loop.counters(kind)) is not None:
                state = self._adapter.state_dict()
                mark = Mark(self._loop.step(), counters, state, self._own_streams)
                self._last_step.step_is_complete(mark)

    def forget_failures(self) -> None:
        if self._voters.is_first and self._folder is not None:
            self._attempts.forget()

    def save_after(self, error: Exception) -> None:
        """Save with all ranks if all have raised this error, or else alone, if that is safe."""
        ending = ending_at_destroy(error)
        has_lost_a_process = ending.kind in (CUT_OFF, TIMED_OUT) or ending.worker is not None
        # An evaluation changes nothing that is saved, and the next save may come only after it.
        in_evaluation = runtime.status.phase == "evaluation" and not isinstance(
            error, SafeStepError
        )
        is_harmless = isinstance(error, BadIndexError) or in_evaluation
        self._note_failure()
        is_on_all_ranks = isinstance(error, SafeStepError) and error._voters == self._voters.size
        if is_on_all_ranks and not self._nccl_has_failed():
            self._save_together()
        elif has_lost_a_process or is_harmless or self._nccl_has_failed():
            self.save_alone(can_go_on=False)

    def save_alone(self, can_go_on: bool = True) -> None:
        """Any thread may call this, and waits for the one save. It has no collective."""
        with self._lock:
            if self._worker is None:
                self._deadline = time.monotonic() + _LONGEST_SAVE_S
                worker = threading.Thread(
                    target=self._survive, args=[can_go_on], name="safestep-rescue", daemon=True
                )
                worker.start()
                self._worker = worker
        self._await_worker()

    def _schedule(self) -> object:
        return [getattr(each, "last_epoch", None) for each in self._loop.trained().schedulers]

    def _nccl_has_failed(self) -> bool:
        groups = self._voters.process_groups() if self._last_step.device.type == "cuda" else []
        return any(each.has_failed() for on in groups for each in process_groups.backends_of(on))

    def _await_worker(self) -> None:
        if self._worker is None:
            return
        while self._worker.is_alive() and time.monotonic() < self._deadline:
            # A loader's handler of SIGCHLD raises here when the launcher ends its workers.
            with contextlib.suppress(RuntimeError):
                time.sleep(0.02)
        if self._worker.is_alive():
            self._tell_of_failure(f"the save has not finished in {_LONGEST_SAVE_S:.0f} s")

    def _survive(self, can_go_on: bool) -> None:
        self._note_failure()
        with self._one_save_at_a_time:
            self._save_marked_step(can_go_on)

    def _save_and_go_on(self, _: str) -> None:
        """A silent host may answer again. So this is no failure, and leaves a later save free."""
        with self._one_save_at_a_time:
            self._lost_hosts += 1
            self._save_marked_step(True, occasion=f"-for-lost-host-{self._lost_hosts}")

    def _save_marked_step(self, can_go_on: bool, occasion: str = "") -> None:
        """Ranks that share ``log_dir`` give up together, and say so once, for each ``occasion``."""
        if self._obstacle is not None:
            self._tell_of_failure(self._obstacle, "no rank can save alone", occasion)
            return
        started, run_dir = time.monotonic(), incidents.run_dir(self._log_dir)
        has_failed = f"rescue-failed{occasion}"
        try:
            with on_a_free_stream(self._last_step.device), self._last_step.held(can_go_on) as mark:
                self._adapter.before_save()
                try:
                    path = self._survivor.save(
                        mark,
                        verify=self._last_step.require_unchanged,
                        is_hopeless=lambda: records.is_claimed(run_dir, has_failed),
                    )
                except Exception:
                    records.claim(run_dir, has_failed)  # the others would fail as well
                    raise
        except Exception as error:
            self._tell_of_failure(_reason(error), occasion=occasion)
            return
        if path is not None:
            self._tell_of_save(f"rank {job.rank()}", mark, str(path), started, [job.rank()])

    def _save_together(self) -> None:
        """Every rank has just raised the same error, in a step that has left no trace."""
        started = time.monotonic()
        try:
            with contextlib.ExitStack() as undo:
                problem = None
                try:
                    mark = undo.enter_context(self._last_step.held(can_go_on=False))
                    self._adapter.before_save()
                except Exception as error:
                    problem = _reason(error)
                if problem := next(filter(None, self._gather(problem)), None):
                    self._tell_of_failure(problem, "nothing was saved")
                    return
                path: Path | str | None = self._survivor.saved(mark.step)
                if not all(self._gather(path is not None)):
                    path = self._loop.save_together(mark)
            self._gather(None)  # every rank has written its part
            flaw = why_not_saved(str(path) if path else None) if self._voters.is_first else None
            # The first rank to exit would bring the launcher down on the rest.
            if flaw := self._gather(flaw)[0]:
                self._tell_of_failure(f"the save has failed: {flaw}", "nothing was saved")
                return
        except Exception as error:
            self._tell_of_failure(_reason(error))
            return
        if self._voters.is_first:
            who = "all ranks" if self._voters.size > 1 else "this process"
            self._tell_of_save(who, mark, str(path), started, [])

    def _note_failure(self) -> None:
        if self._folder is not None:
            with quietly():
                self._attempts.note_failure(runtime.status.step)

    def _gather(self, value: Any) -> list[Any]:
        return self._voters.all_gather_json(value, self._last_step.device)

    def _tell_of_save(
        self, who: str, mark: Mark, path: str, started: float, ranks: list[int]
    ) -> None:
        # This rank cannot ask the others what their disks hold.
        has_own_disk = self._folder is not None and hosts.may_have_own_disks(self._folder)
        advice = self._resume.how_to_resume(
            "any whose disk lacks it" if has_own_disk else None,
            is_found=self._folder is None or Path(path).parent == self._folder,
        )
        message = (
            f"{who} saved step {mark.step}, the last that was completed, to {path} in "
            f"{time.monotonic() - started:.0f} s. {advice}"
        )
        self._tell("saved", message, Show.STDERR, step=mark.step, checkpoint=path, ranks=ranks)

    def _tell_of_failure(self, reason: str, outcome: str | None = None, occasion: str = "") -> None:
        """Once for the job. Without ``outcome`` it speaks of this rank alone."""
        if not records.claim(incidents.run_dir(self._log_dir), f"not-saved{occasion}"):
            return
        newest = None if self._folder is None else newest_complete_checkpoint(self._folder)
        message = f"{outcome or f'rank {job.rank()} saved nothing'}, as {reason}."
        unless = "" if outcome or self._voters.size == 1 else ", unless another rank saves one"
        if newest is not None:
            message += f"\n  The newest complete checkpoint is {newest}{unless}."
        elif self._folder is not None:
            message += f"\n  {self._folder} has no complete checkpoint{unless}."
        self._tell("not_saved", message, Show.STDERR, checkpoint=newest)

    def _tell(self, cause: str, message: str, show: Show, **details: Any) -> None:
        incident = {"kind": "rescue", "cause": cause, "ranks": [], **details}
        emit(Event(message, show=show, incident=incident, log_dir=self._log_dir))


def _reason(error: Exception) -> str:
    """Of the script's own errors it gives the type only, since their text may hold a secret."""
    if isinstance(error, CannotSave):
        return str(error)
    if isinstance(error, SafeStepError):
        return str(error).removeprefix("safestep: ").partition("\n")[0].rstrip(".")
    detail = f" ({error.strerror})" if isinstance(error, OSError) and error.strerror else ""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    place = f"{Path(frame.f_code.co_filename).name}:{line}"
    return f"the save raised {type(error).__name__}{detail} at {place}"


class AbortHooks:
    """torch calls ``save`` on the thread that meets the error, and aborts once it has returned."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def cover_new_groups(self) -> None:
        """An error in any group ends the process, and the script may make one at any time."""
        for group in process_groups.all_groups():
            if group not in self._seen:
                self._seen.add(group)
                for backend in _with_hooks(group):
                    backend.impl.register_abort_hook(id(self), self._hook)

    def remove(self) -> None:
        for group in list(self._seen):
            for backend in _with_hooks(group):
                if not backend.has_failed():  # else torch's thread may be walking its hooks
                    backend.impl.unregister_abort_hook(id(self))
        self._seen.clear()

    def _hook(self) -> None:
        if self._seen:
            with quietly():
                self._save()


def _with_hooks(group: Any) -> list[process_groups.GroupBackend]:
    return [backend for backend in process_groups.backends_of(group) if backend.has_abort_hooks]
