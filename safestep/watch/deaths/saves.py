"""Which save a rank was making when it died or raised."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

_ATTRIBUTE = "_safestep_saving"

# The sidecar, while there is one.
listeners: list[Callable[..., None]] = []


def note_save(path: str | None) -> None:
    """Call when a save begins, and with ``None`` when it ends."""
    for tell in listeners:
        tell(saving=path)


def note_error(error: BaseException, path: str) -> None:
    """The script may yet handle it, so it is reported only if it ends the rank."""
    with contextlib.suppress(AttributeError):  # a frozen dataclass
        setattr(error, _ATTRIBUTE, path)


def ended_by(error: BaseException) -> str | None:
    return getattr(error, _ATTRIBUTE, None)
