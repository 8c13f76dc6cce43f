"""What ranks tell each other about checkpoints, through the job's store.

None of it is a collective. Every wait has an end, since a script may save or look for a
checkpoint on one rank alone.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from safestep import job
from safestep.comm.store import polls as polls


def announce_saving(has_begun: bool) -> None:
    """That this rank has begun or ended a save. It waits for no answer from the store."""
    if job.world_size() > 1:
        with contextlib.suppress(RuntimeError):
            _store().append(_key("any", "saving"), "+" if has_begun else "-")


def saves_announced() -> tuple[int, int]:
    """How many saves the ranks have begun, and how many of those they have ended."""
    signs, key = b"", _key("any", "saving")
    if job.world_size() > 1:
        with contextlib.suppress(RuntimeError, ValueError):  # the store, or the group, has gone
            signs = _store().get(key) if _store().check([key]) else b""
    return signs.count(b"+"), signs.count(b"-")


def _store() -> Any:
    return sys.modules[job.C10D]._get_default_store()


def _key(topic: str, part: int | str) -> str:
    return f"safestep/checkpoints/{topic!a}/{part}"
