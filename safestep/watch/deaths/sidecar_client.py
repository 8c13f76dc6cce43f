"""The rank's side of its sidecar: starts it, and keeps it informed."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import fcntl
import json
import mmap
import os
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from typing import Any

import psutil
import torch

import safestep
from safestep import job
from safestep.runtime import runtime
from safestep.status import Status
from safestep.watch import frameworks
from safestep.watch.deaths import saves
from safestep.watch.deaths.sidecar import PROGRESS

# The sidecar gets the standard library, safestep and psutil, and nothing of the script's.
_BOOT = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + sys.argv[2:]; "
    "from safestep.watch.deaths.sidecar import main; main(sys.argv[1])"
)
_ROOTS = [os.path.dirname(package.__path__[0]) for package in (safestep, psutil)]
# From Linux 5.3, and the same on all architectures. conda builds Python without os.pidfd_open.
_PIDFD_OPEN = 434

_shared_progress: mmap.mmap | None = None


class _SharedProgress(Status):
    """Copies each change into memory that outlives the rank, for SIGKILL gives no notice."""

    __slots__ = ()

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if not torch.compiler.is_compiling():
            _share_progress()


def _share_progress() -> None:
    if _shared_progress is not None:
        step, phase = runtime.status.step, runtime.status.phase
        PROGRESS.pack_into(_shared_progress, 0, step if type(step) is int else -1, phase.encode())


class SidecarClient:
    """Linux only. Raises ``OSError`` if the sidecar cannot be started."""

    def __init__(self) -> None:
        global _shared_progress
        self._was_enabled = faulthandler.is_enabled()
        # faulthandler has one destination. If that may be a file of the user's, it stays.
        self._has_faulthandler = not self._was_enabled or _faulthandler_goes_to_stderr()
        with contextlib.ExitStack() as ours_until_started:
            self._line, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours_until_started.enter_context(far_end)
            faults, self._faults = _narrow_pipe()
            fds = {"faults": faults, "progress": _unnamed_file()}
            if (process := ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0)) >= 0:
                fds["process"] = process
            for fd in fds.values():
                ours_until_started.callback(os.close, fd)
            fds["line"] = far_end.fileno()
            # Written, not just sized: a hole in a file on a full disk would be a SIGBUS of our own.
            os.write(fds["progress"], bytes(PROGRESS.size))
            _shared_progress = mmap.mmap(fds["progress"], PROGRESS.size)
            _share_progress()
            echo = self._was_enabled and self._has_faulthandler
            setup = json.dumps({"pid": os.getpid(), "echo": echo, **fds})
            starter = subprocess.Popen(
                [sys.executable, "-S", "-c", _BOOT, setup, *_ROOTS],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=list(fds.values()),
            )
        self._reaper = threading.Thread(target=starter.wait, name="safestep-reaper", daemon=True)
        self._reaper.start()
        self._line.setblocking(False)
        self.tell(**job.identity())
        saves.listeners[:] = [self.tell]
        runtime.status.__class__ = _SharedProgress
        if self._has_faulthandler:
            faulthandler.enable(self._faults, all_threads=True)

    def tell(self, **news: Any) -> None:
        with contextlib.suppress(OSError):
            self._line.send(json.dumps(news).encode(), socket.MSG_NOSIGNAL)

    def is_held(self) -> bool:
        """Whether a thread is in SIGABRT's handler, and the sidecar asks for last words."""
        try:
            return bool(self._line.recv(16))
        except OSError:
            return False

    def dismiss(self) -> None:
        self.tell(quit=True)
        self.disown()

    def disown(self) -> None:
        """Let go without a word, as a forked child must."""
        global _shared_progress
        runtime.status.__class__ = Status
        _shared_progress = None
        saves.listeners.clear()
        if self._has_faulthandler and self._was_enabled:
            faulthandler.enable(2)
        elif self._has_faulthandler:
            faulthandler.disable()
        self._line.close()
        os.close(self._faults)


def _unnamed_file() -> int:
    if hasattr(os, "memfd_create"):  # conda builds Python without it
        return os.memfd_create("safestep-progress")
    with tempfile.NamedTemporaryFile(prefix="safestep-progress") as file:
        return os.dup(file.fileno())


def _narrow_pipe() -> tuple[int, int]:
    """A pipe that holds one write, so that faulthandler waits until the sidecar reads.

    That gives the sidecar a look at the rank's mapped files while they are still there.
    """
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
            frameworks.is_frame(frame, *frameworks.ELASTIC_RECORD)
            for frame, _ in traceback.walk_stack(sys._getframe())
        )
    )
