"""The sidecar's own process. It imports no torch, shares the rank's stderr, and exits with it.

It reports the rank's death, since a rank cannot report its own SIGKILL and the launcher kills its
peers within moments. It also ends a rank that got SIGTERM while native code holds the GIL.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import select
import signal
import socket
import struct
import termios
import threading
import time
from pathlib import Path
from typing import Any

from safestep.checkpoints.listing import describe_cut_save
from safestep.diagnostics import note_swallowed_error
from safestep.events import Event, Show, emit, records, state_folder
from safestep.events.alerts.hooks import alert_by_command
from safestep.events.run_log import read_runs
from safestep.status import SHARED_STATUS
from safestep.watch.sidecar.machine import MachineSamples, files_being_written
from safestep.watch.source import Line, user_line, without_bootstrap

_SAMPLE_S = 1.0
_SAMPLING_CPU_SHARE = 0.01
# An abort is held for the watchdog's first answer, and then for its verdict.
_FIRST_ANSWER_S, _VERDICT_S = 3.0, 10.0
_ALARM_S = 20
_ALERT_PATIENCE_S = _NOTE_PATIENCE_S = 2.0
_MAX_DUMP_BYTES = 2**18
_WIDE_PIPE_BYTES = 2**20
_STACK_DEPTH = 12

_REQUESTS_TO_STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_NOT_CRASHES = (*_REQUESTS_TO_STOP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE)
_FAULTS = {
    "Bus error": signal.SIGBUS,
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')

# struct pidfd_info, from Linux 6.15: a mask, and the exit status in the last of its 64 bytes.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("Q52xi")


def main(setup: str) -> None:
    # Out of the rank's tree of processes: DeepSpeed's launcher waits for all of that to be reaped.
    if os.fork() == 0:
        try:
            _Sidecar(**json.loads(setup)).run()
        except Exception as error:
            _say(f"safestep: a rank's death will not be explained: {error!r}")
            note_swallowed_error()
    os._exit(0)


class _Sidecar:
    def __init__(
        self, pid: int, connection: int, faults: int, shared: int, process: int = -1
    ) -> None:
        self._pid = pid
        self._socket = socket.socket(fileno=connection)
        self._faults = faults
        self._shared = shared
        self._sigterm: _UnreadSigterm | None = None
        self._process = process
        self._news: dict[str, Any] = {}
        self._dump = b""
        self._failed_at: float | None = None
        self._alive = True
        self._asked_to_stop_at = float("-inf")
        self._stop_signal = 0
        self._signal_note: threading.Thread | None = None
        # It stays in the rank's process group, and so gets the signals that the group gets.
        for number in _NOT_CRASHES:
            is_request = number in _REQUESTS_TO_STOP
            signal.signal(number, self._note_stop_signal if is_request else signal.SIG_IGN)
        self._machine = MachineSamples(pid)

    def run(self) -> None:
        sample_at = 0.0
        self._listen()
        while self._alive and not self._news.get("quit"):
            if time.monotonic() >= sample_at:
                cpu_s = time.process_time()
                if self._is_reporting():
                    self._machine.sample()
                cost_s = time.process_time() - cpu_s
                sample_at = time.monotonic() + max(_SAMPLE_S, cost_s / _SAMPLING_CPU_SHARE)
                # A child forked outside Python keeps the socket open after the rank's death.
                self._alive = os.path.exists(f"/proc/{self._pid}")
            timeout_s = min(_SAMPLE_S, sample_at - time.monotonic())
            ready = _readable([self._socket.fileno(), self._faults], timeout_s)
            self._listen()
            if self._alive and self._sigterm is not None:
                self._kill_if_overdue(self._sigterm)
            if self._faults in ready:
                self._read_dump()
            elif self._dump:
                signal.alarm(0)  # a handler of the script's has let the rank live
            if worker := self._news.pop("worker", None):
                self._machine.sample()
                self._report(worker["signal"], f"data-loader worker {worker['pid']} of ", [])
                self._news["explained"] = True
        status = None if self._news.get("quit") else self._exit_status()
        signal.alarm(_ALARM_S)  # a mount that hangs must not keep this process
        self._listen()
        while self._faults >= 0 and _readable([self._faults], 0):
            self._read_dump()
        if not self._news.get("quit") and self._is_reporting():
            self._conclude(status)
        if self._signal_note is not None:
            self._signal_note.join(_NOTE_PATIENCE_S)

    def _is_reporting(self) -> bool:
        return self._news.get("rank") is not None

    def _kill_if_overdue(self, sigterm: _UnreadSigterm) -> None:
        if sigterm.is_overdue(may_kill=os.pread(self._shared, 1, SHARED_STATUS.size) == b"\1"):
            _say(
                f"rank {sigterm.rank} got SIGTERM, and native code has held Python's GIL for "
                f"{sigterm.patience_s:.0f} s since. safestep ends it with SIGKILL."
            )
            self._note_stop_signal(signal.SIGTERM, None)  # so that this is not reported as a crash
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def _note_stop_signal(self, number: int, _: Any) -> None:
        self._asked_to_stop_at, self._stop_signal = time.monotonic(), number
        if number == signal.SIGTERM:  # now, since the SIGKILL that follows may hit this process too
            self._record_signal(number)

    def _record_signal(self, number: int) -> None:
        """On a thread, since the rank may be waiting for this process, and a home may hang."""
        last = self._signal_note
        if self._is_reporting() and not self._news.get("erred") and not (last and last.is_alive()):
            note = {"time": time.time(), "rank": self._news["rank"]}
            note |= {"cause": signal.Signals(number).name, "step": self._read_progress()[0]}
            state = Path(self._news["state_folder"]) if self._news.get("state_folder") else None
            arguments = state, Path(self._news["run_dir"]), note
            self._signal_note = threading.Thread(target=state_folder.note_signal, args=arguments)
            self._signal_note.start()

    def _listen(self) -> None:
        while _readable([self._socket.fileno()], 0):
            try:
                message, fds, _, _ = socket.recv_fds(self._socket, 2**16, maxfds=1)
            except ConnectionResetError:  # said once, ahead of the messages that are still queued
                continue
            if not message:
                self._alive = False
                break
            with contextlib.suppress(ValueError):
                self._news |= json.loads(message)
            if fds and (setup := self._news.pop("signals", None)):
                if self._sigterm is not None:
                    os.close(self._sigterm.pipe)
                self._sigterm = _UnreadSigterm(self._pid, fds[0], **setup)

    def _read_dump(self) -> None:
        # The rank waits for this process. Should anything block here, the alarm frees the rank.
        signal.alarm(_ALARM_S)
        is_first = not self._dump and self._alive
        if is_first:
            self._machine.sample()  # the rank waits in its signal handler until the read below
        text = os.read(self._faults, 2**16)
        if not text:
            self._faults = -1
            return
        self._failed_at = self._failed_at or time.time()
        if is_first:
            if self._news.get("watched") and self._next_write_is("Aborted"):
                self._hold_abort()
            # faulthandler now walks the stacks of threads that still run, and must be quick.
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._faults, fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)
        if self._news.get("echo"):
            with contextlib.suppress(OSError):
                os.write(2, text)
        if len(self._dump) < _MAX_DUMP_BYTES:
            self._dump += text

    def _next_write_is(self, fault: str) -> bool:
        """Told by its length, which no other fault's name has: a read would let the rank go on."""
        _readable([self._faults], _FIRST_ANSWER_S)
        (length,) = struct.unpack("i", fcntl.ioctl(self._faults, termios.FIONREAD, bytes(4)))
        return length == len(fault)

    def _hold_abort(self) -> None:
        """The rank's other threads still run, so its watchdog can ask the peers what went wrong."""
        with contextlib.suppress(OSError):
            self._socket.send(b"abort")
        started = time.monotonic()
        while self._alive and not self._news.get("release"):
            patience_s = _VERDICT_S if self._news.get("busy") else _FIRST_ANSWER_S
            if not _readable([self._socket.fileno()], started + patience_s - time.monotonic()):
                break
            self._listen()
        time.sleep(0.05)  # until the watchdog's own stack is at rest

    def _exit_status(self) -> int | None:
        """As waitpid() gives it. Only the rank's parent may call that."""
        for _ in range(200):
            try:
                fields = Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()
                if len(fields) > 49 and (int(fields[49]) or fields[0] == "Z"):
                    return int(fields[49])
            except OSError:
                break  # reaped already
            time.sleep(0.005)
        with contextlib.suppress(OSError, ValueError):
            request = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(self._process, _PIDFD_GET_INFO, request))
            if mask & _PIDFD_INFO_EXIT:
                return status
        return None

    def _conclude(self, status: int | None) -> None:
        dump = self._dump.decode(errors="replace")
        headline = dump.partition("\n")[0]
        fault = next((number for name, number in _FAULTS.items() if name in headline), 0)
        if status is None:
            killed = self._news.get("watched") and self._machine.saw_oom_kill()
            status = fault or (signal.SIGKILL if killed else 0)
        elif fault and os.WTERMSIG(status) == signal.SIGSEGV:
            status = fault  # faulthandler itself can trip over a thread that runs
        self._record_stop(status)
        if os.WIFSIGNALED(status):
            number = os.WTERMSIG(status)
            # Launchers and schedulers follow a request to stop, or an error, with SIGKILL.
            expected = time.monotonic() - self._asked_to_stop_at < 600 or self._news.get("erred")
            if number not in _NOT_CRASHES and not (number == signal.SIGKILL and expected):
                self._report(number, "", _crashed_stack(dump))
            elif not self._news.get("erred"):
                self._tell_of_save(f"was ended by {signal.Signals(number).name}")
        elif os.WEXITSTATUS(status) == self._news.get("stop_exit_code"):
            pass  # it has saved, and asks to be started again
        elif status and not self._news.get("erred") and self._asked_to_stop_at < 0:
            message = (
                f"safestep: {self._who()} exited with code {os.WEXITSTATUS(status)}{self._when()}"
            )
            # As after `except Exception: destroy_process_group(); sys.exit(1)`.
            held = self._news.get("held_failure") or {}
            message = "\n  ".join([message, *self._cut_save()])
            self._record({"exit_code": os.WEXITSTATUS(status), "message": message, **held})
            self._tell_of_save(f"exited with code {os.WEXITSTATUS(status)}")

    def _cut_save(self) -> list[str]:
        path = self._news.get("saving")
        return [describe_cut_save(Path(path))] if path else []

    def _tell_of_save(self, how: str) -> None:
        """For an end that otherwise gets no report. One rank reports it for the job."""
        if self._news.get("saving") and records.claim(Path(self._news["run_dir"]), "save"):
            headline = f"safestep: {self._who()} {how}{self._when()}"
            _say("\n  ".join([headline, *self._cut_save()]))

    def _record_stop(self, status: int) -> None:
        """A request to stop is no failure, but a run that has a folder should tell of it."""
        number = os.WTERMSIG(status)
        if number == signal.SIGKILL:
            number = self._stop_signal
        if number in _NOT_CRASHES and self._stop_signal != signal.SIGTERM:
            self._record_signal(number)
        if self._news["rank"] == 0 and number in _NOT_CRASHES and not self._news.get("erred"):
            ending = {"how": "stopped", "cause": signal.Signals(number).name}
            step, _ = self._read_progress()
            records.write_ending(Path(self._news["run_dir"]), {**ending, "step": step})

    def _report(self, number: int, worker: str, stack: list[Line]) -> None:
        name = signal.Signals(number).name if number < signal.SIGRTMIN else f"signal {number}"
        lines = [f"safestep: {worker}{self._who()} died of {name}{self._when()}"]
        if self._news.get("saving") and not worker:
            records.claim(Path(self._news["run_dir"]), "save")
            lines += self._cut_save()
        if stack:
            lines[0] += f", at {user_line(stack)}"
            lines += [f"  {line}" for line in without_bootstrap(stack)[:_STACK_DEPTH]]
        elif worker or number == signal.SIGKILL:
            lines.append("No Python stack can be had for this kind of death.")
        elif not self._news.get("explained"):
            lines.append(
                "No Python stack reached safestep. If the script enables faulthandler, look there."
            )
        if number == signal.SIGBUS:
            lines += self._machine.on_bus_error(look_back=bool(worker))
        elif number == signal.SIGKILL:
            lines += self._machine.on_kill()
        elif number == signal.SIGABRT and (stall := self._last_stall()):
            lines += stall  # NCCL aborts when its timeout strikes
        else:
            lines.append("The fault is in native code. Any message of its own is printed above.")

        run_dir = Path(self._news["run_dir"])
        earlier = [
            failure
            for failure in records.read_failures(run_dir)
            if failure["rank"] != self._news["rank"]
            and not failure.get("victim")
            and failure["time"] < (self._failed_at or time.time())
        ]
        if earlier:
            lines.append(f"Rank {earlier[0]['rank']} failed before it.")
        elif self._news["world_size"] > 1:
            lines.append(records.FIRST_TO_FAIL)
        message = "\n  ".join(lines)
        # Lightning's launcher sends SIGKILL to all ranks once one has failed.
        swept_up = number == signal.SIGKILL and bool(earlier) and not worker
        if not swept_up and not self._news.get("explained"):
            records.write_error_file(message, self._failed_at or time.time())
            _say(message)
        self._record({"signal": name, "victim": swept_up, "message": message})

    def _last_stall(self) -> list[str]:
        with contextlib.suppress(OSError, IndexError):
            stall = read_runs(Path(self._news["run_dir"]))[0].stalls[-1]
            age_s = time.time() - stall.time
            state = stall.message.removeprefix("safestep: ").splitlines()[:-1]
            return [f"The last stall warning, {age_s:.0f} s ago: {state[0]}", *state[1:]]
        return []

    def _record(self, details: dict[str, Any]) -> None:
        step, phase = self._read_progress()
        run_dir = Path(self._news["run_dir"])
        known = ("rank", "world_size", "host", "script", "command", "job_id")
        failure = {"run": run_dir.name, **{key: self._news.get(key) for key in known}}
        failure |= {"time": self._failed_at or time.time(), "step": step, "phase": phase, **details}
        if path := self._news.get("saving"):
            failure["saving"] = path
        try:
            records.write_failure(run_dir, failure)
        except OSError as error:
            _say(f"safestep: cannot write to {run_dir} ({error}).")
        if (command := self._news.get("alert_command")) and not failure.get("victim"):
            incident = records.as_incident(failure)
            if warning := alert_by_command(command, incident, run_dir, _ALERT_PATIENCE_S):
                _say(f"safestep: {warning}")

    def _read_progress(self) -> tuple[int | None, str]:
        step, phase = SHARED_STATUS.unpack(os.pread(self._shared, SHARED_STATUS.size, 0))
        return None if step < 0 else step, phase.rstrip(b"\0").decode(errors="replace")

    def _who(self) -> str:
        return f"rank {self._news['rank']} on {self._news['host']} (pid {self._pid})"

    def _when(self) -> str:
        return records.describe_progress(*self._read_progress())


class _UnreadSigterm:
    """Python writes each signal's number to the rank's wake-up pipe, and a thread there reads it.

    If a number stays unread, no thread of the rank can get the GIL.
    """

    def __init__(self, pid: int, pipe: int, rank: int, patience_s: float, logs: list[str]) -> None:
        self.pipe, self.rank, self.patience_s = pipe, rank, patience_s
        self._pid, self._logs = pid, set(logs)
        self._since: float | None = None

    def is_overdue(self, may_kill: bool) -> bool:
        is_unread = may_kill and bool(_readable([self.pipe], 0))
        if not is_unread or files_being_written(self._pid) - self._logs:
            self._since = None
        elif self._since is None:
            self._since = time.monotonic()
        elif time.monotonic() - self._since >= self.patience_s:
            self._since = None
            with contextlib.suppress(BlockingIOError):
                return signal.SIGTERM in os.read(self.pipe, 2**16)
        return False


def _say(message: str) -> None:
    emit(Event(message, show=Show.STDERR))


def _readable(fds: list[int], timeout_s: float) -> list[int]:
    poller = select.poll()
    for fd in fds:
        if fd >= 0:
            poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(max(0.0, timeout_s) * 1000)]


def _crashed_stack(dump: str) -> list[Line]:
    """From faulthandler's text: the thread that crashed or, for a native one, the main thread."""
    threads = [part for part in dump.split("\n\n") if _FRAME.search(part)]
    current = [part for part in threads if part.startswith("Current thread")]
    frames = _FRAME.findall("".join((current or threads)[-1:]))
    return [Line(file, int(number), function) for file, number, function in frames]
