"""One run as its folder and its status record show it together, and the runs of one job."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections import defaultdict
from pathlib import Path

from safestep.cli.runs.record import StatusRecord, read_status
from safestep.events import records, state_folder
from safestep.events.run_log import (
    LONGEST_STOP_S,
    End,
    LoggedRun,
    as_integer,
    read_folder,
    run_folders,
)
from safestep.watch.restarts import Restarts, join_restarts

RUNNING, STALLED, STOPPED, FAILED, FINISHED = "running", "stalled", "stopped", "failed", "finished"
# Only for a folder without a status record, as release 0.2.0 left them.
UNKNOWN = "unknown"
# The cause of a failure where the process is gone, and nothing says how.
VANISHED = "vanished"

# A record that is this old belongs to a job that is stalled or, if it is out of sight, gone.
_SILENT_S, _GONE_S = 60, 600


class _Logs(dict[Path, LoggedRun]):
    """Reads each folder once."""

    def __missing__(self, folder: Path) -> LoggedRun:
        return self.setdefault(folder, read_folder(folder, state_folder.path()))


class RunView:
    def __init__(self, folder: Path, record: StatusRecord | None, logs: _Logs) -> None:
        self.folder, self.record, self._logs = folder, record, logs
        self.name = folder.resolve().name

    @functools.cached_property
    def log(self) -> LoggedRun:
        log = self._logs[self.folder]
        if self.record is not None:
            log.learn_from(self.record.identity)
        return log

    @functools.cached_property
    def is_over(self) -> bool:
        record = self.record
        if record is None or record.ending is not None:
            return True
        if (is_alive := record.is_alive()) is not None:
            return not is_alive
        if time.time() - record.time > _GONE_S:
            return True
        # The script may have caught the error that the log ends with.
        return self.log.end.time is not None and record.moved < self.log.end.time + 1

    @functools.cached_property
    def end(self) -> End:
        """Its step is the run's own."""
        end, record = self.log.end, self.record
        if record is None:
            return end
        if not self.is_over:
            return End(step=record.step)
        if end.how == "unknown":
            end = record.ending or End("failed", VANISHED, record.step, record.time)
            is_open = end.how == "exited" or record.ending is None
            for signal in self.log.signals[:1] if is_open else ():
                if record.time - signal.time < LONGEST_STOP_S:
                    end = End("stopped", signal.cause, signal.step, max(signal.time, record.time))
        return end if end.step is not None else dataclasses.replace(end, step=record.step)

    @property
    def state(self) -> str:
        if not self.is_over:
            return STALLED if self.stalled_now_s else RUNNING
        if self.end.how == "raised":
            return STOPPED if self.end.cause == "KeyboardInterrupt" else FAILED
        return {"exited": FINISHED, "stopped": STOPPED, "failed": FAILED}.get(self.end.how, UNKNOWN)

    @property
    def stalled_now_s(self) -> float:
        """For how long it has stood still, or stood at its end, if that is unusually long."""
        record = self.record
        if record is None or record.stall_s is None:
            return 0.0
        until = record.time
        if not self.is_over and time.time() - record.time > _SILENT_S:
            until = time.time()
        return until - record.moved if until - record.moved > record.stall_s else 0.0

    @property
    def last_time(self) -> float:
        last_incident = self.log.incidents[-1].get("time") if self.log.incidents else None
        times = [self.end.time, self.record and self.record.time, last_incident]
        return max(filter(records.is_time, times), default=0.0)

    @functools.cached_property
    def step_offset(self) -> int | None:
        """What turns this run's step numbers into the job's. ``None`` if nothing counts those."""
        restart, record = self.log.restart, self.record
        if restart is not None:
            done = restart.resumed_from
            return None if done is None else done + self._earlier_skips() + 1 - restart.first_step
        return 0 if record is None or record.first_step is None else record.step_offset

    def _earlier_skips(self) -> int:
        """Those before the checkpoint, where the optimizer's count has left them out."""
        skips, restart, most_updates = 0, self.log.restart, math.inf
        folders = {path.name: path for path in self.folder.resolve().parent.glob("*")}
        while restart and restart.counts_updates and restart.resumed_from is not None:
            if (folder := folders.pop(restart.previous, None)) is None:
                break
            most_updates, earlier = min(most_updates, restart.resumed_from), self._logs[folder]
            restart = earlier.restart
            offset = (restart.resumed_from or 0) - restart.first_step if restart else -1
            steps = sorted(set(skipped_steps(earlier)))
            skips += sum(offset + step - n < most_updates for n, step in enumerate(steps))
        return skips

    @property
    def steps_before(self) -> int | None:
        """How many steps the job had behind it when this run began."""
        start = self.log.restart or self.record
        if start is None or start.first_step is None or self.step_offset is None:
            return None
        return start.first_step - 1 + self.step_offset

    def job_step(self, step: int | None) -> int | None:
        return None if step is None else step + (self.step_offset or 0)

    def tell_step(self, step: int | None) -> str:
        mark = " (counted from this start)" if self.step_offset is None else ""
        return "" if step is None else f"step {self.job_step(step)}{mark}"

    @property
    def skipped(self) -> int:
        logged = sum(steps.count for steps in self.log.steps if steps.action == "skip")
        return max(logged, self.record.skipped if self.record else 0)  # the log may be full


@dataclasses.dataclass
class Job:
    # The oldest comes first.
    runs: list[RunView]
    history: Restarts | None = None
    # The same script's runs before these. One of them may have saved what this job went on from.
    earlier: list[RunView] = dataclasses.field(default_factory=list)


def skipped_steps(log: LoggedRun) -> list[int]:
    skips = (e for e in log.incidents if (e.get("kind"), e.get("action")) == ("step", "skip"))
    return [step for each in skips if (step := as_integer(each.get("step"))) is not None]


def recorded_runs() -> list[RunView]:
    """All that are in the user's state folder, the oldest first."""
    found = filter(None, map(read_status, state_folder.record_paths()))
    logs = _Logs()
    return [RunView(each.folder, each, logs) for each in sorted(found, key=lambda each: each.began)]


def runs_in(folder: Path) -> tuple[list[RunView], list[RunView]]:
    """The runs that have a folder in this ``log_dir``, and those that would have had one there."""
    place = os.path.realpath(folder)
    recorded = defaultdict(list)
    for run in recorded_runs():
        recorded[run.name].append(run)
    logged, logs = [], _Logs()
    for each in run_folders(folder) if os.path.lexists(folder) else []:
        copies = [run.record for run in recorded.pop(each.resolve().name, [])[:1]]
        copies.append(read_status(each / records.PROGRESS_FILE))
        newest = max(filter(None, copies), key=lambda copy: copy.time, default=None)
        logged.append(RunView(each, newest, logs))
    others = [
        run
        for run, *_ in recorded.values()
        if place in map(os.path.realpath, (run.folder, run.folder.parent))
    ]
    return logged, others


def jobs_of(logged: list[RunView], others: list[RunView]) -> list[Job]:
    """The one that ran last comes first. A run without a folder is left out, unless it is that."""
    by_name = {run.name: run for run in logged + others[-1:]}
    jobs = [
        Job([by_name.pop(attempt.run) for attempt in history.attempts], history)
        for history in join_restarts([run.log for run in by_name.values()])
    ]
    jobs += [Job([run]) for run in by_name.values()]
    jobs.sort(key=lambda job: (job.runs[-1].last_time, job.runs[-1].name), reverse=True)
    for job in (job for job in jobs if job.runs[0].steps_before):
        first = job.runs[0]
        job.earlier = [
            run
            for run in logged + others
            if run.log.script == first.log.script and run.last_time < first.last_time
        ]
    return jobs[:1] + [job for job in jobs[1:] if job.runs[-1] not in others]
