"""Finds the line at which a data loader's worker is stuck.

A thread in each worker keeps the line in an unnamed file, which the rank opens through /proc. A
signal for a stack dump would need no thread, but it could interrupt a worker that is only slow.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from safestep.diagnostics import quietly
from safestep.patches import patch
from safestep.runtime import runtime
from safestep.samples.workers import before_worker_init, start_method_of
from safestep.watch import source
from safestep.watch.sidecar.client import Sidecar, unnamed_file
from safestep.watch.snapshot import Worker
from safestep.watch.threads import stacks_without_variables

_FILE_NAME = "safestep-worker"
_NOTE_BYTES, _LONGEST_LINE = 4096, 256
_TICKS_PER_NOTE = 4
# A worker's thread that has not written for so long cannot get the GIL, or is stopped.
_SILENT_S = 20


@patch(
    "torch.utils.data.dataloader",
    "_MultiProcessingDataLoaderIter.__init__",
    "A stall's report gives the line of a stuck worker.",
    optional=True,
)
def follow_workers(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    if not args or sys.platform != "linux" or not runtime[Sidecar].is_reporting:
        return wrapped(*args, **kwargs)
    is_forked = start_method_of(args[0]) == "fork"
    period_s = _TICKS_PER_NOTE * runtime.timing.tick_s
    with before_worker_init(args[0], functools.partial(_begin_worker, is_forked, period_s)):
        return wrapped(*args, **kwargs)


def _begin_worker(is_forked: bool, period_s: float, number: int) -> None:
    arguments = Worker(number, os.getpid(), "", is_forked), threading.get_ident(), period_s
    with contextlib.suppress(RuntimeError):  # the host allows no more threads
        threading.Thread(target=_note_lines, args=arguments, name=_FILE_NAME, daemon=True).start()


def _note_lines(worker: Worker, thread: int, period_s: float) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with quietly(), contextlib.suppress(OSError):
        file = unnamed_file(_FILE_NAME)
        while True:
            note = json.dumps([time.monotonic(), worker]).encode()
            os.pwrite(file, note.ljust(_NOTE_BYTES), 0)
            time.sleep(period_s)
            worker = worker._replace(line=_line_of(thread)[:_LONGEST_LINE])


def _line_of(thread: int) -> str:
    """Empty while the worker waits for its next task."""
    stack = [
        source.Line(frame.f_code.co_filename, number or 0, frame.f_code.co_name)
        for frame, number in stacks_without_variables().get(thread, ())
    ]
    # A forked worker still has its rank's frames below its own.
    for depth, line in enumerate(stack):
        if source.is_line(line, *source.WORKER_LOOP):
            is_at_work = any(not source.in_standard_library(each.file) for each in stack[:depth])
            return source.user_line(stack[:depth]) if is_at_work else ""
    return ""


def workers_at_work() -> list[Worker]:
    """This rank's. Once it has waited long for a batch, the others have run out of tasks."""
    found: list[Worker] = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            found += _notes_of(child.pid)
    return sorted(found)


def _notes_of(pid: int) -> Iterator[Worker]:
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError, ValueError):
                if Path(os.readlink(link)).name.removeprefix("memfd:").startswith(_FILE_NAME):
                    when, fields = json.loads(link.read_bytes())
                    worker, is_silent = Worker(*fields), time.monotonic() - when > _SILENT_S
                    # A worker's own children inherit the file.
                    if worker.pid == pid and (worker.line or is_silent):
                        yield worker._replace(line="") if is_silent else worker
