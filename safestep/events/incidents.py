"""The incident file in a run's folder, and alerts for what that file does not get."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safestep import exits, job
from safestep.diagnostics import quietly
from safestep.events import progress, records
from safestep.events.alerts.hooks import alert, has_listeners
from safestep.events.formats import Format
from safestep.events.log import warn_once
from safestep.runtime import runtime
from safestep.text import as_message

FORMAT = Format(1)
INCIDENT_FILE = "incidents.jsonl"
MAX_INCIDENT_FILE_BYTES = 64 * 2**20


class _RunFolders(set[Path]):
    """The folders that this process has written to. Each gets a record of how it ended."""

    outlasts_reset = True

    def after_fork(self) -> None:
        self.clear()


def run_dir(log_dir: str) -> Path:
    """This run's folder. Whoever writes there first creates it."""
    return Path(log_dir) / job.run_name()


def warn_unwritable(log_dir: str, error: OSError) -> None:
    warn_once(f"cannot write to {log_dir} ({error}). Training goes on without files.", "log_dir")


def append(log_dir: str, fields: Mapping[str, Any]) -> tuple[dict[str, Any], Path]:
    """Returns the incident as a reader finds it, and its folder. A full disk costs one warning."""
    stamp = {"time": time.time(), "run": job.run_name(), **job.identity()}
    where = {"step": runtime.status.step, "ranks": [job.rank()], "world_size": job.world_size()}
    line = FORMAT.dumps({**stamp, **where, **fields, "message": as_message(fields["message"])})
    folder = run_dir(log_dir)
    try:
        folder = Path(os.path.abspath(folder))
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / INCIDENT_FILE).open("a", encoding="utf-8") as file:
            if file.tell() < MAX_INCIDENT_FILE_BYTES:
                file.write(line + "\n")
            else:
                warn_once(f"{file.name} is full. Later incidents go to the log only.")
        record_ending_in(folder)
    except OSError as error:
        warn_unwritable(log_dir, error)
    return FORMAT.loads(line), folder


def record_ending_in(folder: Path) -> None:
    """When the process exits, say how in this run's folder."""
    runtime[_RunFolders].add(folder)
    progress.note_folder(folder)
    exits.at_exit(_record_ending)


def alert_of_failure(log_dir: str, failure: Mapping[str, Any]) -> None:
    """For a failure record, which is no part of the incident log. Call it on one rank."""
    with quietly():
        if records.claim(run_dir(log_dir), "failure"):
            alert(json.loads(json.dumps(records.as_incident(failure))), run_dir(log_dir))


def hear_of_hang(log_dir: str) -> None:
    """Call on a rank that did not record the hang. It may be the only one that has hooks."""
    with quietly():
        if has_listeners():
            known = FORMAT.read_lines(run_dir(log_dir) / INCIDENT_FILE, [])
            if hangs := [incident for incident in known if incident.get("kind") == "hang"]:
                alert(hangs[-1], run_dir(log_dir), is_own=False)


def _record_ending() -> None:
    for folder in runtime[_RunFolders]:
        records.write_ending(folder, {**records.own_ending(), "step": runtime.status.step})
