"""The user's state folder: a status record for each job, and which ranks were asked to stop."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

from safestep.events import records

MOST_FILES = 200
_SIGNALS_FILE = "signals.log"


def path() -> Path | None:
    """``None`` for a user without a home, where the folder would land in the working one."""
    import platformdirs  # which the sidecar does without

    with contextlib.suppress(RuntimeError, KeyError):
        folder = platformdirs.user_state_path("safestep", appauthor=False) / "jobs"
        return folder if folder.is_absolute() else None
    return None


def make_room(folder: Path) -> None:
    """Deletes the files that were written longest ago, so a job that runs keeps its record."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    for old in _newest_first(folder, "*")[MOST_FILES - 1 :]:
        old.unlink(missing_ok=True)


def record_path(folder: Path, run: str, pid: int) -> Path:
    # A forked child that trains has its parent's run name.
    return folder / f"{run}.{pid}.json"


def record_paths() -> list[Path]:
    """The one that was written last comes first."""
    folder = path()
    return _newest_first(folder, "[!.]*.json") if folder else []


def _newest_first(folder: Path, pattern: str) -> list[Path]:
    times = {}
    with contextlib.suppress(OSError):
        for each in folder.glob(pattern):
            with contextlib.suppress(OSError):  # another job has just deleted it
                times[each] = each.stat().st_mtime
    return sorted(times, key=times.__getitem__, reverse=True)


def fingerprint(pid: int) -> str:
    """Empty for a process that is out of sight. The last word is when it began.

    Hosts that are cloned from one image share a boot id, so that time is needed too.
    """
    with contextlib.suppress(OSError, IndexError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')} {started}"
    return ""


def note_signal(folder: Path | None, run_dir: Path, signal: dict[str, Any]) -> None:
    """That a rank was asked to stop. It makes no folder, since the run may have been healthy."""
    for file in _signal_files(folder, run_dir):
        mode = 0o666 if file.parent == run_dir else 0o600
        with contextlib.suppress(OSError):
            file.touch(mode)
            with file.open("a", encoding="utf-8") as opened:
                opened.write(records.FORMAT.dumps(signal) + "\n")


def read_signals(folder: Path | None, run_dir: Path) -> dict[int, dict[str, Any]]:
    """The last of each rank."""
    found = [
        line
        for file in _signal_files(folder, run_dir)
        for line in records.FORMAT.read_lines(file, [])
        if type(line.get("rank")) is int and records.is_time(line.get("time"))
    ]
    return {line["rank"]: line for line in sorted(found, key=lambda line: line["time"])}


def _signal_files(folder: Path | None, run_dir: Path) -> list[Path]:
    in_state = [folder / f"{run_dir.name}.{_SIGNALS_FILE}"] if folder else []
    return [run_dir / _SIGNALS_FILE, *in_state]
