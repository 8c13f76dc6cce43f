"""What a vote decides."""

from __future__ import annotations

import enum


class Outcome(enum.Enum):
    APPLY = enum.auto()
    SKIP = enum.auto()
    # A loss scaler's ordinary overflow: the back end goes on exactly as it would without us.
    OVERFLOW = enum.auto()


class Skipped(BaseException):
    """Leaves an optimizer's step from a vote within it, before the update."""
