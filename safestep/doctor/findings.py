"""What a check reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning"]

# Users silence findings by these names, so they never change. docs/doctor.md explains each.
NAMES = (
    "batch-size-mismatch",
    "config-key-ignored",
    "optimizer-buffer-too-large",
    "tokenizer-past-embedding",
    "special-token-past-embedding",
    "sequence-past-positions",
    "shm-too-small",
    "offload-exceeds-memory",
    "dataset-cache-on-network",
    "layerdrop-diverges",
    "tasks-train-alone",
    "ranks-differ-versions",
    "ranks-differ-shapes",
    "ranks-differ-trainable",
    "ranks-differ-loader-length",
    "unsupported-version",
    "config-not-strict-json",
    "config-unreadable",
    "model-unreadable",
    "tokenizer-unreadable",
    "silence-unknown-name",
)


@dataclass(frozen=True)
class Problem:
    """One problem. An error breaks the job as described; a warning may."""

    name: str
    severity: Severity
    problem: str
    fix: str
    measured: dict[str, Any] = field(default_factory=dict)
