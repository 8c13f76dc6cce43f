"""Hands incidents to the user's hooks: ``on_incident`` functions, and ``alert_command``."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import queue
import signal
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from safestep import exits
from safestep.diagnostics import quietly
from safestep.errors import PolicyError
from safestep.events import log, records
from safestep.events.alerts.command import run_command
from safestep.policy import is_switched_off
from safestep.runtime import job_options, runtime

Incident = dict[str, Any]
Function = Callable[[Incident], object]
_F = TypeVar("_F", bound=Function)

BURST = 5
# Only a hook that is stuck, or slower than the burst limit, gets this far behind.
_MOST_WAITING = 64
_ORDER_PATIENCE_S = 1.0
# The watchdog's peers, and its own last resort, do not wait much longer.
_HANG_PATIENCE_S = 3.0
_ENDS_THE_JOB = ("hang", "failure")


class Functions(list[Function]):
    """What ``on_incident`` has been given."""

    outlasts_reset = True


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
    functions = runtime[Functions]
    if function not in functions:
        # Now, because no thread can start when an error has already ended the script.
        runtime[_Dispatcher].worker(len(functions))
        functions.append(function)
    return function


def alert(incident: Incident, run_dir: Path, is_own: bool = True) -> None:
    """Returns at once, unless the incident is fatal. Only the rank that recorded it owns it."""
    runtime[_Dispatcher].alert(incident, run_dir, is_own)


def has_listeners() -> bool:
    """Whether this process has hooks that other ranks may lack."""
    return bool(runtime[Functions]) or any(log.handlers_beyond_stderr())


def alert_by_command(
    words: Sequence[str], incident: Incident, run_dir: Path, patience_s: float | None = None
) -> str:
    """Returns a warning if the command failed."""
    # One job's end can show as several deaths and a hang, each in a process of its own.
    if incident.get("kind") in _ENDS_THE_JOB and not records.claim(run_dir, "alert"):
        return ""
    problem = run_command(words, json.dumps(incident), runtime.timing.alert_command_s, patience_s)
    return problem and f"alert_command {problem}. Try it by hand, with a line of JSON as its input."


class _Dispatcher:
    # Alerts that are under way must still go out at exit.
    outlasts_reset = True

    def __init__(self) -> None:
        self._workers: dict[int | str, _Worker] = {}
        self._limits: dict[str, BurstLimit] = defaultdict(
            lambda: BurstLimit(lambda incident: self._send(incident, runtime[Functions]))
        )
        self._command: Sequence[str] | None = None
        self._run_dir = Path()
        self._sent_at = 0.0
        self._raised = 0
        # Fatal errors that a script catches share one allowance of time.
        self._waited_s = 0.0

    def after_fork(self) -> None:
        """A child has neither the threads nor its parent's incidents."""
        _Dispatcher.__init__(self)

    def worker(self, hook: int | str) -> _Worker:
        if hook not in self._workers:
            self._workers[hook] = _Worker()
        return self._workers[hook]

    def alert(self, incident: Incident, run_dir: Path, is_own: bool) -> None:
        functions = runtime[Functions]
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
                self._send_fatal(incident, functions, runtime.timing.alert_hooks_s - self._waited_s)
        elif functions or self._command:
            self._limits[kind].offer(incident)
        if self._workers:
            exits.at_exit(self._finish)

    def _alert_hang(self, incident: Incident, message: str) -> None:
        """Every rank learns of a hang. The first one that has a kind of hook calls it."""
        if any(log.handlers_beyond_stderr()) and records.claim(self._run_dir, "logger"):
            # In a thread, since the stuck one may hold a handler's lock.
            self.worker("logger").submit(functools.partial(log.log_fatal, message), is_fatal=True)
        functions = runtime[Functions]
        is_first = bool(functions) and records.claim(self._run_dir, "functions")
        self._send_fatal(incident, functions if is_first else [], _HANG_PATIENCE_S)

    def _send_fatal(self, incident: Incident, to: list[Function], patience_s: float) -> None:
        held = sum(limit.discard() for limit in list(self._limits.values()))
        self._send(_with_suppressed(incident, held), to, is_fatal=True)
        if not self._workers:
            return
        started = time.monotonic()
        # Once the first rank has exited, the launcher stops the others.
        with _sigterm_deferred():
            self._wait(started + patience_s)
        self._waited_s += time.monotonic() - started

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
        self._wait(self._sent_at + runtime.timing.alert_hooks_s)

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


class BurstLimit:
    """A token bucket: ``BURST`` incidents at once, then one for each ``alert_period_s``.

    Of those that are held back, the last is sent when its time comes, and counts the others.
    """

    def __init__(self, send: Callable[[Incident], None]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._tokens = float(BURST)
        self._counted_at = time.monotonic()
        self._held: Incident = {}
        self._held_count = 0

    def offer(self, incident: Incident) -> None:
        with self._lock:
            now, period_s = time.monotonic(), runtime.timing.alert_period_s
            self._tokens = min(BURST, self._tokens + (now - self._counted_at) / period_s)
            self._counted_at = now
            if self._held_count:
                self._held, self._held_count = incident, self._held_count + 1
                return
            self._tokens -= 1
            if self._tokens >= 0:
                self._send(incident)
                return
            self._held, self._held_count = incident, 1
            timer = threading.Timer(-self._tokens * period_s, self.release)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # no thread starts once Python shuts down
                timer.start()

    def release(self) -> None:
        with self._lock:
            if self._held_count:
                self._send(_with_suppressed(self._held, self._held_count - 1))
            self._held_count = 0

    def discard(self) -> int:
        """Forget what is held back, and return how many that was."""
        with self._lock:
            count, self._held_count = self._held_count, 0
        return count


def _with_suppressed(incident: Incident, count: int) -> Incident:
    return {**incident, "suppressed": count} if count else incident


class _Lane:
    """A thread that makes calls in order."""

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]
        self.waiting = queue.SimpleQueue()
        self.last_done = threading.Event()
        self.last_done.set()
        self._thread = threading.Thread(target=self._serve, name="safestep-alerts", daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread starts once Python shuts down
            self._thread.start()

    def put(self, call: Callable[[], None]) -> None:
        if self._thread.is_alive():
            self.last_done = threading.Event()
            self.waiting.put((call, self.last_done))
        else:
            call()

    def _serve(self) -> None:
        while True:
            call, done = self.waiting.get()
            with quietly():
                call()
            done.set()


class _Worker:
    """Calls one hook in a thread. Fatal incidents have a second, in case the first is stuck."""

    def __init__(self) -> None:
        self._ordinary, self._fatal = _Lane(), _Lane()

    def submit(self, call: Callable[[], None], is_fatal: bool) -> None:
        if not is_fatal:
            if self._ordinary.waiting.qsize() < _MOST_WAITING:
                self._ordinary.put(call)
            return
        earlier, deadline = self._ordinary.last_done, time.monotonic() + _ORDER_PATIENCE_S

        def call_in_order() -> None:
            earlier.wait(deadline - time.monotonic())
            call()

        self._fatal.put(call_in_order)

    def wait(self, deadline: float) -> None:
        for lane in (self._fatal, self._ordinary):
            lane.last_done.wait(deadline - time.monotonic())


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
