"""When a job goes on after a run that is on record, notes which one, for ``safestep report``."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from safestep import job
from safestep.diagnostics import quietly
from safestep.events import incidents, progress, records
from safestep.events.run_log import LoggedRun, Restart, read_run
from safestep.runtime import log_dir_for, runtime
from safestep.step.guard import Guard
from safestep.watch.restarts import steps_ahead

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
_MOST_RUNS_SEARCHED = 50


def is_announced_restart() -> bool:
    """Whether the launcher or the scheduler says that it has started this job again."""
    return any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)


def note_restart(guard: Guard, framework_counts: bool) -> None:
    """Call it when the first step begins. It writes nothing after a healthy run."""
    if job.rank() != 0:
        return
    with quietly(), contextlib.suppress(OSError):
        folder = incidents.run_dir(log_dir_for(guard.policy)).absolute()
        # A later model of the same process is no restart.
        may_be_restart = folder.parent.is_dir() and not (folder / records.RESTART_FILE).exists()
        first_step = guard.step_number()
        counts_updates = not framework_counts and first_step == 1
        done = _updates_of(guard, may_be_restart) if counts_updates else first_step - 1
        if framework_counts or runtime[progress.Progress].first_step is None:
            progress.note_first_step(first_step, done)
        if not may_be_restart:
            return
        previous = _previous_run(folder) if done or is_announced_restart() else None
        if previous is None:
            return
        restart = Restart(previous.name, first_step, done, counts_updates)
        if (steps_ahead(previous, restart) or 0) < -1:
            return  # a run that left no record has come between
        folder.mkdir(exist_ok=True)
        facts = {"run": folder.name, **job.identity(), "world_size": job.world_size()}
        records.write_record(folder / records.RESTART_FILE, facts | dataclasses.asdict(restart))
        incidents.record_ending_in(folder)


def _updates_of(guard: Guard, may_read_device: bool) -> int | None:
    """A hand-written loop need not load the guard's counters. Most optimizers have their own."""
    optimizer: Any = getattr(guard.backend, "optimizer", None)
    states = [each for each in getattr(optimizer, "state", {}).values() if isinstance(each, dict)]
    if steps := [state["step"] for state in states if "step" in state]:
        is_on_host = all(getattr(step, "is_cpu", True) for step in steps)
        return max(map(int, steps)) if is_on_host or may_read_device else None
    is_like_adam = "betas" in getattr(optimizer, "defaults", ())
    return 0 if is_like_adam and not states else None


def _previous_run(own: Path) -> LoggedRun | None:
    """The newest of this script with this scheduler's id or, failing that, these arguments."""
    identity, same_command = job.identity(), None
    # Names tell the time to the second only.
    folders = sorted(own.parent.iterdir(), key=lambda path: path.name, reverse=True)
    others = [folder for folder in folders[:_MOST_RUNS_SEARCHED] if folder != own]
    runs = [run for run in map(read_run, others) if run and run.script == identity["script"]]
    continued = {run.restart.previous for run in runs if run.restart}
    for run in (run for run in runs if run.name not in continued):
        if run.job_id is not None and run.job_id == identity["job_id"]:
            return run
        if same_command is None and run.command == identity["command"]:
            same_command = run
    return same_command
