"""Names the checkpoint to use in place of a torn one. The sidecar imports this, so no torch."""

from __future__ import annotations

from pathlib import Path

from safestep.recovery.checkpoints.flaws import flaw_of
from safestep.recovery.checkpoints.listing import checkpoints_in, folder_of_checkpoints


def describe_cut_save(path: Path) -> str:
    return f"It was saving {path}. {what_to_use(path)}"


def what_to_use(torn: Path) -> str:
    folder = folder_of_checkpoints(torn)
    try:
        whole = next((path for path in checkpoints_in(folder) if not flaw_of(path)), None)
    except OSError:
        whole = None
    if whole is None:
        return f"No whole checkpoint is in {folder}."
    return f"The newest whole checkpoint is {whole}."
