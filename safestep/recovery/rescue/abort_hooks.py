"""Lets a survivor save before NCCL's back end aborts the process over an error or a timeout."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from safestep.comm import process_groups
from safestep.diagnostics import quietly


class AbortHooks:
    """torch calls ``save`` on the thread that meets the error, and aborts once it has returned."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def cover_new_groups(self) -> None:
        """An error in any group ends the process, and the script may make one at any time."""
        for group in process_groups.all_groups():
            if group not in self._seen:
                self._seen.add(group)
                for backend in _with_hooks(group):
                    backend.impl.register_abort_hook(id(self), self._hook)

    def remove(self) -> None:
        for group in list(self._seen):
            for backend in _with_hooks(group):
                if not backend.has_failed():  # else torch's thread may be walking its hooks
                    backend.impl.unregister_abort_hook(id(self))
        self._seen.clear()

    def _hook(self) -> None:
        if self._seen:
            with quietly():
                self._save()


def _with_hooks(group: Any) -> list[process_groups.Backend]:
    return [backend for backend in process_groups.backends_of(group) if backend.has_abort_hooks]
