"""Which hooks there are, and how long anybody waits for them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import signal
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from safestep import exits, log
from safestep.errors import PolicyError
from safestep.events import records
from safestep.events.alerts.bursts import BURST, BurstLimit, Incident, with_suppressed
from safestep.events.alerts.command import run_command
from safestep.events.alerts.worker import Worker
from safestep.policy import is_switched_off

Function = Callable[[dict[str, Any]], object]
_F = TypeVar("_F", bound=Function)

# How long hooks get before the process ends. Fatal errors that a script catches share one such.
PATIENCE_S = 10.0
# The watchdog's peers, and its own last resort, do not wait much longer.
_HANG_PATIENCE_S = 3.0
_ENDS_THE_JOB = ("hang", "failure")

functions: list[Function] = []


def on_incident(function: _F) -> _F:
    """Have `function(incident)` called for each incident, on one rank of the job.

    Call this on every rank. Called on rank 0 alone, it misses what only other ranks see.

    The function runs in a background thread, so it must not use collectives. If it raises, there
    is one warning. Of a burst of incidents it gets only some, but always the one that ends the job.

    Args:
        function: Takes a dict, as in `incidents.jsonl`. Adding it again changes nothing.

    Returns:
        `function`, so that this can be a decorator.

    Raises:
        PolicyError: If `function` is not callable, or is `async`.
    """
    if is_switched_off():
        return function
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise PolicyError(
            "safestep: on_incident needs a plain function that takes the incident, and got "
            f"{'an async one' if callable(function) else f'a {type(function).__name__}'}."
        )
    if function not in functions:
        # Now, because no thread can start when an error has already ended the script.
        _dispatcher.worker(len(functions))
        functions.append(function)
    return function


def alert(incident: Incident, run_dir: Path, is_own: bool = True) -> None:
    """Returns at once, unless the incident is fatal. Only the rank that recorded it owns it."""
    _dispatcher.alert(incident, run_dir, is_own)


def has_listeners() -> bool:
    """Whether this process has hooks that other ranks may lack."""
    return bool(functions) or any(log.handlers_beyond_stderr())


def alert_by_command(
    words: Sequence[str], incident: Incident, run_dir: Path, patience_s: float | None = None
) -> str:
    """Returns a warning if the command failed."""
    # One job's end can show as several deaths and a hang, each in a process of its own.
    if incident.get("kind") in _ENDS_THE_JOB and not records.claim(run_dir, "alert"):
        return ""
    problem = run_command(words, json.dumps(incident), patience_s)
    return problem and f"alert_command {problem}. Try it by hand, with a line of JSON as its input."


class _Dispatcher:
    def __init__(self) -> None:
        self._workers: dict[int | str, Worker] = {}
        self._limits: dict[str, BurstLimit] = defaultdict(
            lambda: BurstLimit(lambda incident: self._send(incident, functions))
        )
        self._command: Sequence[str] | None = None
        self._run_dir = Path()
        self._sent_at = 0.0
        self._raised = 0
        self._patience_left_s = PATIENCE_S

    def worker(self, hook: int | str) -> Worker:
        if hook not in self._workers:
            self._workers[hook] = Worker()
        return self._workers[hook]

    def alert(self, incident: Incident, run_dir: Path, is_own: bool) -> None:
        from safestep.runtime import job_options  # which imports this module

        self._command = job_options().alert_command if is_own else None
        self._run_dir = run_dir
        kind, is_raised = str(incident.get("kind")), incident.get("action") == "raise"
        message = str(incident.get("message", "")).removeprefix("safestep: ")
        self._raised += is_raised
        if kind == "hang":
            self._alert_hang(incident, message)
        elif kind == "failure" or is_raised:
            log.log_fatal(message)
            # A script that catches our errors and goes on has turned them into skips.
            if is_raised and self._raised > BURST:
                self._limits[kind].offer(incident)
            else:
                self._send_fatal(incident, functions, self._patience_left_s)
        elif functions or self._command:
            self._limits[kind].offer(incident)
        if self._workers:
            exits.at_exit(self._finish)

    def _alert_hang(self, incident: Incident, message: str) -> None:
        """Every rank hears of a hang. Of those with a kind of hook, the first serves it."""
        if any(log.handlers_beyond_stderr()) and records.claim(self._run_dir, "logger"):
            # In a thread, since the stuck one may hold a handler's lock.
            self.worker("logger").submit(functools.partial(log.log_fatal, message), is_fatal=True)
        is_first = bool(functions) and records.claim(self._run_dir, "functions")
        self._send_fatal(incident, functions if is_first else [], _HANG_PATIENCE_S)

    def _send_fatal(self, incident: Incident, to: list[Function], patience_s: float) -> None:
        held = sum(limit.discard() for limit in list(self._limits.values()))
        self._send(with_suppressed(incident, held), to, is_fatal=True)
        if not self._workers:
            return
        started = time.monotonic()
        # Once the first rank has exited, the launcher stops the others.
        with _sigterm_deferred():
            self._wait(started + patience_s)
        self._patience_left_s -= time.monotonic() - started

    def _send(self, incident: Incident, to: list[Function], is_fatal: bool = False) -> None:
        self._sent_at = time.monotonic()
        if self._command:
            run = functools.partial(_run, self._command, incident, self._run_dir)
            self.worker("command").submit(run, is_fatal)
        for index, function in enumerate(to):
            own_copy = json.loads(json.dumps(incident))
            self.worker(index).submit(functools.partial(_call, function, own_copy), is_fatal)

    def _finish(self) -> None:
        for limit in list(self._limits.values()):
            limit.release()
        self._wait(self._sent_at + PATIENCE_S)

    def _wait(self, deadline: float) -> None:
        for worker in list(self._workers.values()):
            worker.wait(deadline)


def _run(words: Sequence[str], incident: Incident, run_dir: Path) -> None:
    if warning := alert_by_command(words, incident, run_dir):
        log.warn_once(warning)


def _call(function: Function, incident: Incident) -> None:
    try:
        function(incident)
    except BaseException as error:
        # Not the error's text, which often quotes a webhook's secret address.
        frames = list(traceback.walk_tb(error.__traceback__))[1:2]
        place = "".join(f" at {frame.f_code.co_filename}:{line}" for frame, line in frames)
        name = getattr(function, "__name__", type(function).__name__)
        log.warn_once(
            f"the on_incident function {name} raised {type(error).__name__}{place}. "
            "It will be called again for later incidents."
        )


@contextlib.contextmanager
def _sigterm_deferred() -> Iterator[None]:
    before = signal.getsignal(signal.SIGTERM)
    if before is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        if received:
            signal.raise_signal(signal.SIGTERM)


_dispatcher = _Dispatcher()


def _after_fork() -> None:
    """A child keeps the functions, but has neither the threads nor its parent's incidents."""
    global _dispatcher
    _dispatcher = _Dispatcher()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
