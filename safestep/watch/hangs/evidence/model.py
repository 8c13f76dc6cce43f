"""The evidence that travels in a snapshot. It holds names and counts, never data."""

from __future__ import annotations

from typing import Any, NamedTuple


class Evidence(NamedTuple):
    # The innermost line of a framework, below the user's.
    framework_line: str = ""


def evidence_from_json(fields: Any) -> Evidence:
    return Evidence(*fields)
