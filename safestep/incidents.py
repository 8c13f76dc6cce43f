"""Telling the user: the ``safestep`` logger, and the incident log under ``log_dir``."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safestep import job
from safestep.log import inform, logger, warn, warn_once

__all__ = ["inform", "logger", "record", "run_dir", "warn", "warn_once", "warn_unwritable"]

FORMAT_VERSION = 1
INCIDENT_FILE = "incidents.jsonl"
MAX_INCIDENT_FILE_BYTES = 64 * 2**20


def run_dir(log_dir: str) -> Path:
    """This run's folder. Whoever writes there first creates it."""
    return Path(log_dir) / job.run_name()


def warn_unwritable(log_dir: str, error: OSError) -> None:
    warn_once(f"cannot write to {log_dir} ({error}). Training goes on without files.", "log_dir")


def record(log_dir: str, incident: Mapping[str, Any]) -> None:
    """Append one incident to this run's log. A full or read-only disk costs one warning."""
    line = json.dumps({"version": FORMAT_VERSION, "time": time.time(), **incident})
    try:
        run_dir(log_dir).mkdir(parents=True, exist_ok=True)
        with (run_dir(log_dir) / INCIDENT_FILE).open("a", encoding="utf-8") as file:
            if file.tell() < MAX_INCIDENT_FILE_BYTES:
                file.write(line + "\n")
            else:
                warn_once(f"{file.name} is full. Later incidents go to the log only.")
    except OSError as error:
        warn_unwritable(log_dir, error)
