"""Telling the user: the ``safestep`` logger, and the incident log under ``log_dir``."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safestep import job

FORMAT_VERSION = 1
INCIDENT_FILE = "incidents.jsonl"
MAX_INCIDENT_FILE_BYTES = 64 * 2**20

# With no handler configured, Python prints warnings to stderr as they are.
logger = logging.getLogger("safestep")

_warned: set[str] = set()


def warn(message: str) -> None:
    logger.warning("safestep: %s", message)


def warn_once(message: str, key: str | None = None) -> None:
    """Warn unless this process has already warned under ``key`` (by default, the message)."""
    if (key or message) not in _warned:
        _warned.add(key or message)
        warn(message)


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
