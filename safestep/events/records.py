"""The records in a run's folder (failures, the ending, a restart), and torchrun's error file."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from safestep import exits
from safestep.events.formats import PLAIN_JSON, Format
from safestep.text import printable

FORMAT = Format(1, most_bytes=2**20)
FAILURE_FILES = "failure-rank-*.json"
ENDING_FILE = "ending.json"
RESTART_FILE = "restart.json"
PROGRESS_FILE = "progress.json"
FIRST_TO_FAIL = (
    'No earlier failure is known. Ranks that now see "Connection closed by peer" are its victims.'
)


def describe_progress(step: int | None, phase: str) -> str:
    return "" if step is None and phase == "setup" else f" in step {step or 0} ({phase})"


def write_error_file(message: str, when: float) -> None:
    """Give torchrun's closing summary something to print. It blames the earliest ``when``."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if path and not os.path.exists(path):
        details = {"py_callstack": printable(message), "timestamp": str(int(when))}
        headline = printable(message).partition("\n")[0]
        with contextlib.suppress(OSError):
            PLAIN_JSON.write(Path(path), {"message": {"message": headline, "extraInfo": details}})


def claim(run_dir: Path, task: str) -> bool:
    """False if a rank that shares this folder has claimed ``task`` already."""
    with contextlib.suppress(OSError):
        run_dir.mkdir(parents=True, exist_ok=True)
        try:
            (run_dir / f".{task}").touch(exist_ok=False)
        except FileExistsError:
            return False
    return True


def is_claimed(run_dir: Path, task: str) -> bool:
    return os.path.exists(run_dir / f".{task}")


def write_failure(run_dir: Path, failure: Mapping[str, Any]) -> None:
    run_dir.mkdir(parents=True, exist_ok=True)
    path = run_dir / FAILURE_FILES.replace("*", str(failure["rank"]))
    write_record(path, failure)


def as_incident(failure: Mapping[str, Any]) -> dict[str, Any]:
    """A failure record with the keys that every incident has."""
    cause = failure.get("signal") or failure.get("error") or "exit"
    common = {"kind": "failure", "cause": cause, "ranks": [failure["rank"]]}
    return FORMAT.stamp({"time": time.time(), **failure, **common})


def own_ending() -> dict[str, str]:
    """Call it as this process exits."""
    error = exits.fatal_error(sys.exc_info()[1])
    return {"how": "exited"} if error is None else {"how": "raised", "cause": type(error).__name__}


def write_ending(run_dir: Path, ending: Mapping[str, Any]) -> None:
    """Only into a folder that exists: a healthy run leaves nothing behind."""
    with contextlib.suppress(OSError):
        write_record(run_dir / ENDING_FILE, ending)


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    FORMAT.write(path, {"time": time.time(), **record})


def read_record(path: Path) -> dict[str, Any] | None:
    """``None`` for a file that is damaged, or of another version."""
    record = FORMAT.read_or_none(path) or {}
    return record if is_time(record.get("time")) else None


def is_time(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 <= value < 1e11


def read_failure(path: Path) -> dict[str, Any] | None:
    failure = read_record(path)
    return failure if failure is not None and type(failure.get("rank")) is int else None


def read_failures(run_dir: Path) -> list[dict[str, Any]]:
    """The first to fail comes first: clocks differ between hosts, so victims always go last."""
    try:
        paths = [path for path in run_dir.glob(FAILURE_FILES) if path.is_file()]
    except OSError:
        return []
    failures = filter(None, map(read_failure, paths))
    return sorted(failures, key=lambda failure: (bool(failure.get("victim")), failure["time"]))
