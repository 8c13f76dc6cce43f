"""Keeps a framework's rotation from removing the last whole checkpoint. It deletes nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

from safestep.recovery.checkpoints.flaws import flaw_of
from safestep.recovery.checkpoints.hosts import veto_of
from safestep.recovery.checkpoints.listing import highest_first
from safestep.recovery.saving.save import Save, has_ruined_weights


def to_spare(
    paths: Sequence[Path], kept: Collection[Path], save: Save | None = None
) -> Path | None:
    """The newest whole one of ``paths``, unless one of those that are ``kept`` is whole.

    Those whose weights are not finite count only if no other is whole.

    ``save`` is the one that this rank has just written, and other ranks may still be writing.
    """
    if save is not None:
        save.finish()
    finite = [path for path in paths if not has_ruined_weights(path)]
    if len(finite) < len(paths) and not all(map(flaw_of, finite)):
        paths = finite
    newest, own = None, None
    for path in highest_first(paths):
        if save is not None and path.absolute() == save.path:
            own = path
        elif not flaw_of(path) and not veto_of(path):
            if path in kept:
                return None
            newest = newest or path
    matters = own is not None and (newest is not None or own not in kept)
    if save is not None and matters and save.wait_until_whole():
        return None if own in kept else own
    return newest
