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
from safestep.comm import process_groups
from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.errors import BadIndexError, SafeStepError
from safestep.events import incidents, records
from safestep.policy import Policy
from safestep.recovery.rescue.last_step import CannotSave, LastStep, Mark
from safestep.recovery.rescue.survivor import Saver, Survivor, on_a_free_stream, remove_drafts
from safestep.recovery.saving.latest import is_remote, newest_whole_checkpoint
from safestep.recovery.saving.save import why_not_saved
from safestep.runtime import log_dir_for, runtime
from safestep.step import random_states
from safestep.text import printable
from safestep.watch.deaths.endings import ending_at_destroy
from safestep.watch.hangs.snapshot import CUT_OFF, TIMED_OUT
from safestep.watch.hangs.termination import add_last_work

# A save that hangs must not keep a dead job on its GPUs.
_LONGEST_SAVE_S = 600.0
_WRITER_FAILED = "rescue-failed"


class Rescue:
    """One rank's, for one call of ``train()`` or ``fit()``."""

    def __init__(
        self,
        saver: Saver,
        last_step: LastStep,
        voters: Voters,
        policy: Policy,
        before_save: Callable[[], None],
        obstacle: str | None,
    ) -> None:
        """``before_save`` raises for ruined weights. ``obstacle``: why no rank can save alone."""
        self._saver = saver
        self.last_step = last_step
        self._voters = voters
        self._before_save = before_save
        self._folder = None if is_remote(saver.folder) else Path(saver.folder)
        self._obstacle = obstacle or (None if self._folder else "the folder is not a mounted one")
        self._survivor = Survivor(saver)
        self._is_seeded_alike: bool | None = None
        self._log_dir = log_dir_for(policy)
        self._lock = threading.Lock()
        self._worker: threading.Thread | None = None
        self._deadline = 0.0
        self._abort_hooks = AbortHooks(self.save_alone)
        last_step.before_update = self._before_update

    def start(self, step: int, undo: contextlib.ExitStack) -> None:
        """A collective. Raises if the job keeps failing at one step."""
        refusal = None
        if self._voters.is_first and self._folder is not None:
            with quietly(), contextlib.suppress(OSError):
                run_dir = incidents.run_dir(self._log_dir).absolute()
                refusal = self._saver.attempts.begin(run_dir, step)
                remove_drafts(self._folder)
        if refusal := self._gather(refusal)[0]:
            if self._voters.is_first:
                self._record("repeated_failure", refusal, step=None, action="raise")
            raise SafeStepError(f"safestep: {printable(refusal)}")
        undo.callback(add_last_work(self.save_alone))
        undo.callback(self._abort_hooks.remove)
        undo.callback(self._await_worker)  # the framework is about to take the model apart
        self._abort_hooks.cover_new_groups()

    def compare_random_states(self) -> None:
        """Every rank must call this after a batch. Only the first call is a collective."""
        if self._is_seeded_alike is None and self._obstacle is None:
            mine = random_states.checksum(self.last_step.device)
            self._is_seeded_alike = len(set(self._gather(mine))) == 1

    def lends_random_state(self) -> bool:
        """Ranks that draw the same numbers may rely on it, so a dead one must not start anew."""
        return bool(self._is_seeded_alike) and self._voters.size > 1

    def training_has_ended(self) -> None:
        if self._voters.is_first and self._folder is not None:
            self._saver.attempts.forget()

    def meet(self, error: Exception) -> None:
        """Call it with an error that ends the framework's loop, before anything is cleaned up."""
        ending = ending_at_destroy(error)
        has_lost_a_process = ending.kind in (CUT_OFF, TIMED_OUT) or ending.worker is not None
        self._note_failure()
        is_on_all_ranks = isinstance(error, SafeStepError) and error._voters == self._voters.size
        if is_on_all_ranks and not self._nccl_has_failed():
            self._save_together()
        elif has_lost_a_process or isinstance(error, BadIndexError) or self._nccl_has_failed():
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

    def _before_update(self) -> str | None:
        """An aborted collective ends with whatever its buffer held, and the host goes on."""
        self._abort_hooks.cover_new_groups()
        if not self._nccl_has_failed():
            return None
        self.save_alone(can_go_on=False)
        return "an update has followed an error in NCCL"

    def _nccl_has_failed(self) -> bool:
        groups = self._voters.process_groups() if self.last_step.device.type == "cuda" else []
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
        if self._obstacle is not None:
            self._tell_of_failure(self._obstacle, "no rank can save alone")
            return
        started, run_dir = time.monotonic(), incidents.run_dir(self._log_dir)
        try:
            with on_a_free_stream(self.last_step.device), self.last_step.held(can_go_on) as mark:
                self._before_save()
                try:
                    path = self._survivor.save(
                        mark,
                        verify=self.last_step.require_unchanged,
                        is_hopeless=lambda: records.is_claimed(run_dir, _WRITER_FAILED),
                    )
                except Exception:
                    records.claim(run_dir, _WRITER_FAILED)  # the others would fail as well
                    raise
        except Exception as error:
            self._tell_of_failure(_reason(error))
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
                    mark = undo.enter_context(self.last_step.held(can_go_on=False))
                    self._before_save()
                except Exception as error:
                    problem = _reason(error)
                if problem := next(filter(None, self._gather(problem)), None):
                    self._tell_of_failure(problem, "nothing was saved")
                    return
                path: Path | str | None = self._survivor.saved(mark.step)
                if not all(self._gather(path is not None)):
                    path = self._saver.save_together(mark)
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
                self._saver.attempts.note_failure(runtime.status.step)

    def _gather(self, value: Any) -> list[Any]:
        return self._voters.all_gather_json(value, self.last_step.device)

    def _tell_of_save(
        self, who: str, mark: Mark, path: str, started: float, ranks: list[int]
    ) -> None:
        message = (
            f"{who} saved step {mark.step}, the last that was completed, to {path} in "
            f"{time.monotonic() - started:.0f} s. The same command goes on from there."
        )
        records.say(f"safestep: {message}")
        self._record("saved", message, mark.step, checkpoint=path, ranks=ranks)

    def _tell_of_failure(self, reason: str, outcome: str | None = None) -> None:
        """Once for the job. Without ``outcome`` it speaks of this rank alone."""
        if not records.claim(incidents.run_dir(self._log_dir), "not-saved"):
            return
        newest = None if self._folder is None else newest_whole_checkpoint(self._folder)
        message = f"{outcome or f'rank {job.rank()} saved nothing'}, as {reason}."
        unless = "" if outcome or self._voters.size == 1 else ", unless another rank saves one"
        if newest is not None:
            message += f"\n  The newest whole checkpoint is {newest}{unless}."
        elif self._folder is not None:
            message += f"\n  {self._folder} has no whole checkpoint{unless}."
        records.say(f"safestep: {message}")
        self._record("not_saved", message, runtime.status.step, checkpoint=newest)

    def _record(self, cause: str, message: str, step: int | None, **details: Any) -> None:
        incident: dict[str, Any] = {"kind": "rescue", "cause": cause, "step": step, "ranks": []}
        more = {"world_size": job.world_size(), "message": message, **details}
        incidents.record(self._log_dir, incident | more)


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


def _with_hooks(group: Any) -> list[process_groups.Backend]:
    return [backend for backend in process_groups.backends_of(group) if backend.has_abort_hooks]
