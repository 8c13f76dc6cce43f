"""An engine's ``save_checkpoint`` and ``load_checkpoint``."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from safestep.checkpoints import marker
from safestep.checkpoints.flaws import UNFINISHED
from safestep.checkpoints.listing import are_named_alike, checkpoints_in, newest_first
from safestep.errors import SafeStepError
from safestep.integrations.saving.calls import argument
from safestep.recovery.saving.latest import choose, is_local, warn_if_incomplete
from safestep.recovery.saving.save import Writers, saving
from safestep.recovery.saving.warnings import bytes_in
from safestep.text import printable

# Lightning's. Its checkpoint, like Trainer's, is a DeepSpeed folder with a single tag.
_LIGHTNING_TAG = "checkpoint"


def save_checkpoint(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> Any:
    folder, tag = argument(args, kwargs, 0, "save_dir"), argument(args, kwargs, 1, "tag")
    if not is_local(folder):
        return wrapped(*args, **kwargs)
    path = os.path.join(folder, f"global_step{engine.global_steps}" if tag is None else str(tag))
    # The other kinds may return before their files are written.
    blocks = type(engine.checkpoint_engine).__name__ == "TorchCheckpointEngine"
    step = engine.global_steps
    with saving(path, Writers.ANY_RANK, blocks, lambda: bytes_in(engine.module), step):
        return wrapped(*args, **kwargs)


def load_checkpoint(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> Any:
    folder, tag = argument(args, kwargs, 0, "load_dir"), argument(args, kwargs, 1, "tag")
    if is_local(folder) and tag is not None:
        warn_if_incomplete(os.path.join(folder, str(tag)))
    if not is_local(folder) or tag is not None or engine.load_universal_checkpoint():
        return wrapped(*args, **kwargs)
    if (candidates := _candidates(Path(folder))) is None:
        return wrapped(*args, **kwargs)
    choice = choose(Path(folder), candidates, all_ranks_ask=True).or_unproven()
    if not candidates:
        return wrapped(*args, **kwargs)
    named, flaw = next(iter(choice.passed_over.items()), (candidates[0], None))
    if path := choice.announce():
        rest = {key: value for key, value in kwargs.items() if key not in ("load_dir", "tag")}
        return wrapped(folder, path.name, *args[2:], **rest)
    if flaw is None or UNFINISHED not in flaw.text:
        return wrapped(*args, **kwargs)
    if not marker.replaces_a_complete_one(named):
        return None, None  # as for a folder with no checkpoint
    raise SafeStepError(
        printable(
            f"safestep: a save over {named} did not finish, so it may hold files of two steps, and "
            f"no other checkpoint is complete. To load it all the same, pass tag={named.name!r}."
        )
    )


def _candidates(folder: Path) -> list[Path] | None:
    """The tag that ``latest`` names, and those before it. ``None`` if it is not ours to choose."""
    try:
        tag = (folder / "latest").read_text().strip()
        if tag == _LIGHTNING_TAG or (folder / "trainer_state.json").exists() or os.sep in tag:
            return None
        if tag:
            named = folder / tag
            alike = newest_first(path for path in folder.iterdir() if are_named_alike(path, named))
            return alike[alike.index(named) :] if named in alike else [named, *alike]
        # Old releases empty that file before they write it.
        return [path for path in checkpoints_in(folder) if path.is_dir()]
    except (OSError, ValueError):
        return []
