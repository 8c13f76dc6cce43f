"""Writes the incident log under ``log_dir``, and hands each incident to the alerts."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safestep import exits, job
from safestep.diagnostics import quietly
from safestep.events import records
from safestep.events.alerts.hooks import alert, has_listeners
from safestep.log import warn_once
from safestep.runtime import runtime
from safestep.text import as_message

FORMAT_VERSION = 1
INCIDENT_FILE = "incidents.jsonl"
MAX_INCIDENT_FILE_BYTES = 64 * 2**20

_written_to: set[Path] = set()


def run_dir(log_dir: str) -> Path:
    """This run's folder. Whoever writes there first creates it."""
    return Path(log_dir) / job.run_name()


def warn_unwritable(log_dir: str, error: OSError) -> None:
    warn_once(f"cannot write to {log_dir} ({error}). Training goes on without files.", "log_dir")


def record(log_dir: str, incident: Mapping[str, Any]) -> None:
    """Append an incident to this run's log, and alert. Call it on one rank of the job.

    A full or read-only disk costs one warning. A hang, or an ``action`` of ``"raise"``, is fatal:
    it is logged as an error, and the hooks get a few seconds before this returns.
    """
    folder = run_dir(log_dir)
    stamp = {"version": FORMAT_VERSION, "time": time.time()}
    if "message" in incident:
        incident = {**incident, "message": as_message(incident["message"])}
    line = json.dumps({**stamp, "run": job.run_name(), **job.identity(), **incident})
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
    with quietly():
        alert(json.loads(line), folder)


def record_ending_in(folder: Path) -> None:
    """When the process exits, say how in this run's folder."""
    _written_to.add(folder)
    exits.at_exit(_record_ending)


def record_from_this_rank(
    log_dir: str, kind: str, cause: str, message: str, details: Mapping[str, Any]
) -> None:
    """For what this rank alone has met, at its current step."""
    where = {"step": runtime.status.step, "ranks": [job.rank()], "world_size": job.world_size()}
    record(log_dir, {"kind": kind, "cause": cause, **where, "message": message, **details})


def alert_of_failure(log_dir: str, failure: Mapping[str, Any]) -> None:
    """For a failure record, which is no part of the incident log. Call it on one rank."""
    with quietly():
        if records.claim(run_dir(log_dir), "failure"):
            alert(json.loads(json.dumps(records.as_incident(failure))), run_dir(log_dir))


def hear_of_hang(log_dir: str) -> None:
    """Call on a rank that did not record the hang. It may be the only one that has hooks."""
    from safestep.events.run_log import read_incidents  # which imports this module

    with quietly():
        if has_listeners():
            known = read_incidents(run_dir(log_dir) / INCIDENT_FILE, [])
            if hangs := [incident for incident in known if incident.get("kind") == "hang"]:
                alert(hangs[-1], run_dir(log_dir), is_own=False)


def _record_ending() -> None:
    from safestep.watch.deaths.endings import current_ending

    error = current_ending().error
    is_exit = error is None or isinstance(error, SystemExit)
    ending = {"how": "exited"} if is_exit else {"how": "raised", "cause": type(error).__name__}
    for folder in _written_to:
        records.write_ending(folder, {**ending, "step": runtime.status.step})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_written_to.clear)
