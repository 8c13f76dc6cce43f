"""The rank's side of its sidecar: starts it, and keeps it informed. It imports no torch."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import mmap
import os
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Any

import psutil

from safestep import job
from safestep.events import state_folder
from safestep.runtime import runtime
from safestep.status import SHARED_STATUS
from safestep.watch import source

# The sidecar gets the standard library, safestep and psutil, and nothing of the script's.
_BOOT = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + sys.argv[2:]; "
    "from safestep.watch.sidecar.process import main; main(sys.argv[1])"
)
_ROOTS = [str(Path(__file__).parents[3]), str(Path(psutil.__file__).parents[1])]
# From Linux 5.3, and the same on all architectures. conda builds Python without os.pidfd_open.
_PIDFD_OPEN = 434


class _Socket(socket.socket):
    def __del__(self) -> None:
        """Stay open while Python shuts down: the sidecar takes the close for the rank's death."""


class Sidecar:
    """The sidecar runs while it has a job: to report this rank's death, or to watch for SIGTERM.

    It needs Linux. Without one, every method does nothing.
    """

    def __init__(self) -> None:
        self._socket: _Socket | None = None
        # SHARED_STATUS, and then a byte that says whether the sidecar may kill the rank.
        self._shared: mmap.mmap | None = None
        self._faults = -1
        self.is_reporting = self._watches_signals = False
        self._had_faulthandler = self._took_faulthandler = False

    def start_reporting(self) -> None:
        """Raises ``OSError`` if the sidecar cannot be started."""
        if self.is_reporting or not self._start():
            return
        self.is_reporting, self._had_faulthandler = True, faulthandler.is_enabled()
        # faulthandler has one destination. If that may be a file of the user's, it stays.
        self._took_faulthandler = not self._had_faulthandler or _faulthandler_goes_to_stderr()
        self.tell(echo=self._had_faulthandler and self._took_faulthandler, **job.identity())
        self.tell(state_folder=str(state_folder.path() or ""))
        if self._took_faulthandler:
            faulthandler.enable(self._faults, all_threads=True)

    def stop_reporting(self) -> None:
        self.tell(rank=None)
        self._give_faulthandler_back()
        if not self._watches_signals:
            self.close()

    def watch_signals(self, wakeup_pipe: int, patience_s: float, logs: set[str]) -> None:
        """Have it kill this rank if a SIGTERM stays unread in the pipe. Raises ``OSError``."""
        if self._start() and self._socket is not None:
            self._watches_signals = True
            setup = {"rank": job.rank(), "patience_s": patience_s, "logs": sorted(logs)}
            message = json.dumps({"signals": setup}).encode()
            socket.send_fds(self._socket, [message], [wakeup_pipe], socket.MSG_NOSIGNAL)

    def allow_kill(self, is_allowed: bool) -> None:
        if self._shared is not None:
            self._shared[SHARED_STATUS.size] = is_allowed

    def stop_watching_signals(self) -> None:
        self.allow_kill(False)
        self._watches_signals = False
        if not self.is_reporting:
            self.close()

    def tell(self, **news: Any) -> None:
        if (connection := self._socket) is not None:
            with contextlib.suppress(OSError):
                connection.send(json.dumps(news).encode(), socket.MSG_NOSIGNAL)

    def holds_an_abort(self) -> bool:
        """Whether a thread is in SIGABRT's handler, and the sidecar waits for an explanation."""
        try:
            return self._socket is not None and bool(self._socket.recv(16))
        except OSError:
            return False

    def close(self) -> None:
        self.tell(quit=True)
        self._disconnect()

    def after_fork(self) -> None:
        self._disconnect()

    def _start(self) -> bool:
        if self._socket is not None or sys.platform != "linux":
            return self._socket is not None
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            near_end, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            connection = ours.enter_context(_Socket(fileno=near_end.detach()))
            theirs.enter_context(far_end)
            reader, faults = _narrow_pipe()
            ours.callback(os.close, faults)
            fds = {"faults": reader, "shared": unnamed_file("safestep-progress")}
            if (process := ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0)) >= 0:
                fds["process"] = process
            for fd in fds.values():
                theirs.callback(os.close, fd)
            fds["connection"] = far_end.fileno()
            # Written, not just sized: a hole in a file on a full disk would be a SIGBUS of our own.
            status = runtime.status
            step = status.step if type(status.step) is int else -1
            os.write(fds["shared"], SHARED_STATUS.pack(step, status.phase.encode()) + b"\0")
            shared = mmap.mmap(fds["shared"], SHARED_STATUS.size + 1)
            setup = json.dumps({"pid": os.getpid(), **fds})
            starter = subprocess.Popen(
                [sys.executable, "-S", "-c", _BOOT, setup, *_ROOTS],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=list(fds.values()),
            )
            ours.pop_all()
        threading.Thread(target=starter.wait, name="safestep-reaper", daemon=True).start()
        connection.setblocking(False)
        self._socket, self._faults = connection, faults
        self._shared = status.shared = shared
        return True

    def _give_faulthandler_back(self) -> None:
        if self._took_faulthandler and self._had_faulthandler:
            faulthandler.enable(2)
        elif self._took_faulthandler:
            faulthandler.disable()
        self.is_reporting = self._took_faulthandler = False

    def _disconnect(self) -> None:
        self._give_faulthandler_back()
        connection, self._socket, self._watches_signals = self._socket, None, False
        if connection is not None:
            self._shared = runtime.status.shared = None
            connection.close()
            os.close(self._faults)


def unnamed_file(name: str) -> int:
    if hasattr(os, "memfd_create"):  # conda builds Python without it
        return os.memfd_create(name)
    with tempfile.NamedTemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())


def _narrow_pipe() -> tuple[int, int]:
    """A pipe that holds one write, so that faulthandler waits until the sidecar reads.

    That gives the sidecar a look at the rank's mapped files while they are still there.
    """
    import fcntl  # which Windows lacks

    try:
        reader, writer = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
    except OSError:
        return os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, mmap.PAGESIZE)
    return reader, writer


def _faulthandler_goes_to_stderr() -> bool:
    return (
        bool(os.environ.get("PYTHONFAULTHANDLER"))
        or "faulthandler" in sys._xoptions
        or any(
            source.is_frame(frame, *source.ELASTIC_RECORD)
            for frame, _ in traceback.walk_stack(sys._getframe())
        )
    )
