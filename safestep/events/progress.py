"""Records how far this job has come. On rank 0, a thread writes that to the user's state folder.

``safestep status`` and ``safestep report`` read it. The training thread never writes it, and waits
for the writer only at exit, for ``Timing.last_status_s`` at most.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import re
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil

from safestep import exits, job
from safestep.diagnostics import quietly
from safestep.events import notices, records, state_folder
from safestep.runtime import job_options, runtime

LOSS, NORM = "loss", "gradient norm"

# These bound a record's size.
_MOST_POINTS, _MOST_CURVES, _MOST_SAVES, _MOST_LINES, _LONGEST_TEXT = 512, 4, 100, 8, 500
# The pace is the mean over so many looks that found a new step.
_PACE_LOOKS = 120
_LOGIN_AND_QUERY = re.compile(r"(://)(?:[^/\s]*@)?([^?\s]*)\S*")

# The last step, the mean, the highest value and the number of steps.
Point = tuple[int, float, float, int]


class Curve:
    """When it is full, neighbouring points are joined."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._width = 1

    def add(self, step: int, value: float) -> None:
        points, point = self.points, (step, value, value, 1)
        if points and points[-1][3] < self._width and points[-1][0] < step:
            points[-1] = _joined(points[-1], point)
            return
        if len(points) == _MOST_POINTS:
            points = self.points = list(map(_joined, points[::2], points[1::2]))
            self._width *= 2
        points.append(point)


def _joined(one: Point, other: Point) -> Point:
    if other[0] <= one[0]:  # the job has gone back, and what made it do so is worth seeing
        return one
    count = one[3] + other[3]
    mean = one[1] * (one[3] / count) + other[1] * (other[3] / count)
    return other[0], mean, max(one[2], other[2]), count


class Progress:
    """What the training thread has noted."""

    def __init__(self) -> None:
        self.rank, self.world_size = 0, 1
        self.guarded: dict[str, None] = {}
        self.unguarded: dict[str, None] = {}
        self.skipped = 0
        self.curves: dict[tuple[str, str], Curve] = {}
        self.saves: deque[dict[str, Any]] = deque(maxlen=_MOST_SAVES)
        self.saving_s = self.longest_save_s = 0.0
        self.first_step: int | None = None
        self.training_thread = threading.main_thread()
        # What to add to this run's step numbers to get the job's own, if that is known.
        self.step_offset: int | None = None
        # Where this run's folder is or would be, and whether this process has written there.
        self.log_dir: Path | None = None
        self.has_folder = False
        # For the paths in incidents, which may be relative.
        self.working_folder = ""
        self.ending: dict[str, str] | None = None
        self.stopped_for: str | None = None
        # Unlike an Event, this queue is safe for a signal handler that saves.
        self.news: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._writer: threading.Thread | None = None

    def start(self) -> None:
        """Call it whenever something new is guarded, or is found not to be."""
        if job.world_group() is not None:
            self.rank, self.world_size = job.rank(), job.world_size()
        if not self.has_folder:
            self.log_dir = Path(os.path.abspath(job_options().log_dir))
        self.working_folder = os.getcwd()
        job.run_name()  # or the two threads could each make one up
        if self._writer is None and self.rank == 0:
            run = _Writer(self, state_folder.path()).run
            self._writer = threading.Thread(target=run, name="safestep-status", daemon=True)
            self._writer.start()
            exits.at_exit(self.close)

    def wake_writer(self) -> None:
        if self.news.empty():
            self.news.put(True)

    def close(self) -> None:
        exits.cancel(self.close)
        if self._writer is not None and self.ending is None:
            ending = records.own_ending()
            is_stop = self.stopped_for is not None and ending["how"] == "exited"
            self.ending = {"how": "stopped", "cause": str(self.stopped_for)} if is_stop else ending
            self.wake_writer()
            if self._writer.is_alive():
                self._writer.join(runtime.timing.last_status_s)  # a home folder may hang

    def after_fork(self) -> None:
        del runtime[Progress]


class _Clock:
    """Samples ``Status`` for the pace, and for the time that went into other things than steps."""

    def __init__(self, progress: Progress) -> None:
        self.began = self.moved = self.looked = time.time()
        self.step: int | None = None
        self.evaluation_s = self.stalled_s = 0.0
        self._progress = progress
        self._counters: tuple[Any, ...] = (None, "")
        self._saving_s = 0.0
        self._steps: deque[tuple[float, int]] = deque(maxlen=_PACE_LOOKS)
        self.look()

    def look(self) -> None:
        status, saving_s, self.looked = runtime.status, self._progress.saving_s, time.time()
        step = status.step
        counters = step, status.phase, status.forward_passes, status.no_grad_passes, saving_s
        if counters != self._counters:
            still_s = max(0.0, self.looked - self.moved - (saving_s - self._saving_s))
            if still_s > self.stall_s():
                self.stalled_s += still_s
                self._steps.clear()
            elif self._counters[1] == "evaluation":
                self.evaluation_s += still_s
            self._counters, self._saving_s, self.moved = counters, saving_s, self.looked
        if type(step) is int and step != self.step:
            if self.step is not None and step < self.step:
                self._steps.clear()
            self.step = step
            self._steps.append((self.looked, step))

    def pace_s(self) -> float | None:
        if len(self._steps) < 2:
            return None
        (began, first), (ended, last) = self._steps[0], self._steps[-1]
        return (ended - began) / (last - first)

    def stall_s(self) -> float:
        """How long this job may stand still before that is unusual."""
        usual_s = max(5 * (self.pace_s() or 0), 2 * self._progress.longest_save_s)
        return max(runtime.timing.warn_s, usual_s)


class _Writer:
    def __init__(self, progress: Progress, state: Path | None) -> None:
        self._progress, self._state, self._clock = progress, state, _Clock(progress)
        self._path: Path | None = None

    def run(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # they are for the script's own threads
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        progress, clock, timing = self._progress, self._clock, runtime.timing
        with quietly():
            with contextlib.suppress(OSError):
                if self._state is not None:
                    state_folder.make_room(self._state)
            # A script may save or skip in every step, so news is written at once only in bursts.
            due_at, burst, has_news, is_last = 0.0, 0, False, False
            while not is_last:
                is_last = progress.ending is not None or progress.rank != 0
                clock.look()
                if (is_due := time.monotonic() >= due_at) or (has_news and burst < 8) or is_last:
                    self._write(is_last)
                    burst = 0 if is_due else burst + 1
                if is_due:  # often at first, for a job that soon dies
                    age_s = max(0.0, clock.looked - clock.began)
                    due_at = time.monotonic() + min(age_s / 2, timing.status_s)
                try:
                    has_news = is_last or progress.news.get(timeout=timing.tick_s)
                except queue.Empty:
                    has_news = False

    def _write(self, is_last: bool) -> None:
        # A world group that is made later gives the run another name, and this process a rank.
        progress, run = self._progress, job.run_name()
        path = self._state and state_folder.record_path(self._state, run, os.getpid())
        with contextlib.suppress(OSError):
            if self._path is not None and (self._path != path or progress.rank != 0):
                self._path.unlink()
        self._path = path
        if progress.rank != 0 or progress.log_dir is None:
            return
        folder = progress.log_dir / run
        record = {"run": run, "folder": str(folder), **self._record()}
        record["ending"] = progress.ending if is_last else None
        # The state folder may go with a container, and a colleague cannot read it. There is no
        # early look for the run's folder, since NFS would remember that it was missing.
        with contextlib.suppress(OSError):
            if progress.has_folder or (is_last and folder.is_dir()):
                records.FORMAT.write(folder / records.PROGRESS_FILE, record, _opener(0o666))
        with contextlib.suppress(OSError):
            if path is not None:
                records.FORMAT.write(path, record, _opener(0o600))

    @functools.cached_property
    def _process(self) -> dict[str, Any]:
        started = self._clock.began
        with contextlib.suppress(OSError, psutil.Error):
            started = psutil.Process().create_time()
        pid = os.getpid()
        facts = {"pid": pid, "process": state_folder.fingerprint(pid), "started": started}
        return {**job.identity(), **facts}

    def _record(self) -> dict[str, Any]:
        """The training thread goes on meanwhile, so each container is first copied in one call."""
        progress, clock = self._progress, self._clock
        curves = [
            {"name": name, "model": model, "points": list(map(_rounded, list(curve.points)))}
            for (name, model), curve in list(progress.curves.items())
        ]
        return {
            **self._process,
            "working_folder": progress.working_folder,
            "world_size": progress.world_size,
            "guarded": list(progress.guarded),
            "unguarded": list(progress.unguarded),
            "time": clock.looked,
            "began": clock.began,
            "moved": clock.moved,
            "stall_s": None if hasattr(sys, "ps1") else clock.stall_s(),  # a notebook may idle
            "step": clock.step,
            "first_step": progress.first_step,
            "step_offset": progress.step_offset,
            "pace_s": clock.pace_s(),
            "skipped": progress.skipped,
            "saving_s": progress.saving_s,
            "evaluation_s": clock.evaluation_s,
            "stalled_s": clock.stalled_s,
            "saves": list(progress.saves),
            "curves": curves,
        }


def _opener(mode: int) -> Any:
    # After SIGTERM, a file that is open to write counts as a save under way, unless it is a log.
    return lambda path, flags: os.open(path, flags | os.O_APPEND, mode)


def _rounded(point: Point) -> Point:
    step, mean, highest, count = point
    return step, float(f"{mean:.5g}"), float(f"{highest:.5g}"), count


def _without_secrets(text: str) -> str:
    return _LOGIN_AND_QUERY.sub(r"\1\2", text)


def note_notice(name: str, text: str) -> None:
    """The record begins with the first line about what is guarded, or what is not."""
    progress = runtime[Progress]
    lines = progress.guarded if name == notices.GUARDING else progress.unguarded
    line = _without_secrets(text.removeprefix("guarding "))[:_LONGEST_TEXT]
    if line not in lines and len(lines) < _MOST_LINES:
        lines[line] = None
        progress.wake_writer()
    # A part is also found to be off in processes that never train, such as a launcher.
    if name != notices.PART_OFF or runtime.status.step is not None:
        # The working folder may be gone, and no thread starts once Python is shutting down.
        with contextlib.suppress(OSError, RuntimeError):
            progress.start()


def note_incident(incident: Mapping[str, Any]) -> None:
    progress = runtime[Progress]
    progress.skipped += incident.get("kind") == "step" and incident.get("action") == "skip"
    if incident.get("kind") == "stop":
        progress.stopped_for = incident["cause"]
    progress.wake_writer()


def note_folder(folder: Path) -> None:
    """This process has written to the run's folder, so that may have a copy of the record."""
    progress = runtime[Progress]
    if not progress.has_folder:
        progress.log_dir, progress.has_folder = folder.parent, True
        progress.wake_writer()


def note_first_step(number: int, steps_before: int | None) -> None:
    """``number`` is the guard's. ``steps_before`` are those that the job had behind it."""
    progress = runtime[Progress]
    progress.first_step, progress.training_thread = number, threading.current_thread()
    progress.step_offset = None if steps_before is None else steps_before + 1 - number
    progress.wake_writer()


def note_save(path: str, began: float, is_usable: bool = True) -> None:
    """After a save that has returned. ``began`` is by ``time.monotonic()``."""
    progress, step = runtime[Progress], None
    # Training goes on during a save on another thread, so its step is not known.
    if threading.current_thread() in (threading.main_thread(), progress.training_thread):
        step, seconds = runtime.status.step, time.monotonic() - began
        progress.saving_s += seconds
        progress.longest_save_s = max(progress.longest_save_s, seconds)
    if is_usable:
        path, step = _without_secrets(path)[:1024], step if type(step) is int else None
        progress.saves.append({"time": time.time(), "step": step, "path": path})
        progress.wake_writer()


def note_curve(name: str, model: str, values: Iterable[tuple[int, float]]) -> None:
    """``values`` are pairs of a step and this rank's ``LOSS`` or ``NORM`` in it."""
    progress, key = runtime[Progress], (name, model[:_LONGEST_TEXT])
    if progress.rank == 0 and (key in progress.curves or len(progress.curves) < _MOST_CURVES):
        curve = progress.curves.setdefault(key, Curve())
        for step, value in values:
            if type(step) is int and math.isfinite(value):
                curve.add(step, float(value))
