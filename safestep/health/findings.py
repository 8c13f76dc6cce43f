"""How a health check tells of what it has found: once for the job, and as an incident."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from safestep import job, log
from safestep.events import incidents
from safestep.events.notices import NoticesGiven
from safestep.runtime import job_options, runtime
from safestep.text import list_some, one_line

_MOST_NAMES = 4


@dataclass
class Finding:
    name: str  # one of notices.NAMES
    text: str
    ranks: list[int] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


def is_silenced(name: str) -> bool:
    return name in job_options().silence


def say(finding: Finding, step: int | None, log_dir: str) -> None:
    """Call it on one rank."""
    if finding.name not in runtime[NoticesGiven] and not is_silenced(finding.name):
        runtime[NoticesGiven].add(finding.name)
        log.warn(f"{finding.text} [{finding.name}]")
        record(finding, step, log_dir, "warn")


def record(finding: Finding, step: int | None, log_dir: str, action: str) -> None:
    incident = {
        "kind": "health",
        "step": step,
        "action": action,
        "cause": finding.name,
        "ranks": finding.ranks,
        "world_size": job.world_size(),
        "message": finding.text,
    }
    incidents.record(log_dir, incident | finding.details)


def list_names(names: Sequence[str]) -> str:
    return one_line(list_some(names, _MOST_NAMES))
