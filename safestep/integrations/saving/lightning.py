"""Lightning's ``save_checkpoint``, its rotation, and its ``ckpt_path="last"``."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from safestep.checkpoints import marker
from safestep.checkpoints.file_formats import mentions
from safestep.checkpoints.flaws import flaw_of
from safestep.checkpoints.listing import newest_first
from safestep.diagnostics import quietly
from safestep.errors import SafeStepError
from safestep.integrations.saving.calls import argument
from safestep.recovery.healing.keeper import keeper_of
from safestep.recovery.saving.latest import Choice, is_local, use_folder, warn_if_incomplete
from safestep.recovery.saving.save import Writers, has_ruined_weights, saving, weights_are_ruined
from safestep.recovery.saving.warnings import bytes_in
from safestep.text import printable


def save_checkpoint(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    path = argument(args, kwargs, 0, "filepath")
    if not is_local(path):
        return wrapped(*args, **kwargs)

    keeper, is_full = keeper_of(trainer), not argument(args, kwargs, 1, "weights_only")

    def least_bytes() -> int:
        optimizers = trainer.optimizers if is_full else ()
        return bytes_in([trainer.model, *(getattr(each, "state", None) for each in optimizers)])

    # It is a folder only if DeepSpeed or torch.distributed.checkpoint begins a save within it.
    with saving(path, Writers.ANY_RANK, False, least_bytes, trainer.global_step):
        # The other ranks write to a folder only after a collective, and so wait for a copy.
        if keeper is not None and trainer.is_global_zero:
            with quietly():
                keeper.before_save(path)
        result = wrapped(*args, **kwargs)
    if keeper is not None:
        keeper.add(path, trainer.global_step, is_full)
    return result


def remove_checkpoint(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """``ModelCheckpoint`` forgets what is spared, so that leaves ``save_top_k`` more at most."""
    path = argument(args, kwargs, 1, "filepath")
    if weights_are_ruined() and is_local(path) and not has_ruined_weights(Path(path)):
        return None
    delete, trainer = (
        functools.partial(wrapped, *args, **kwargs),
        argument(args, kwargs, 0, "trainer"),
    )
    if (keeper := keeper_of(trainer)) and trainer.is_global_zero and is_local(path):
        with quietly():
            if keeper.spares(path, delete):
                return None
    return delete()


def parse_ckpt_path(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> Any:
    """It runs before the process group exists, so each rank judges by itself."""
    found, asked = wrapped(*args, **kwargs), argument(args, kwargs, 1, "ckpt_path")
    is_fit = argument(args, kwargs, 0, "state_fn") == "fit"
    # With no path, fit() takes the last or SLURM's if there is one.
    if asked not in ("last", "hpc") and not (asked is None and is_fit):
        warn_if_incomplete(found)
        return found
    last = found or (_broken_link(connector.trainer) if asked == "last" else None)
    if last is None or not is_local(last):
        return found
    path = Path(last)
    use_folder(path.parent)
    if (flaw := flaw_of(path)) is None:
        return found
    others = newest_first(each for each in path.parent.glob(f"*{path.suffix}") if each != path)
    passed_over, complete = {path: flaw}, None
    for other in others:
        if (other_flaw := flaw_of(other)) is not None:
            passed_over[other] = other_flaw
        elif not is_fit or _can_resume(other):
            complete = other
            break
    if complete is None and not (flaw.is_proven and path.is_dir()):
        return found  # Lightning's own error follows
    Choice(complete, passed_over).announce()
    if complete is None and marker.replaces_a_complete_one(path):
        raise SafeStepError(
            printable(
                f"safestep: a save over {path} did not finish, so it may hold files of two steps, "
                "and no other checkpoint is complete. To load it anyway, pass it as ckpt_path."
            )
        )
    return None if complete is None else str(complete)


def _broken_link(trainer: Any) -> str | None:
    """``save_last="link"`` deletes the link's target before it moves the link."""
    for callback in trainer.checkpoint_callbacks:
        find = getattr(callback, "_find_last_checkpoints", None)
        if find is not None and (callback.dirpath is None or is_local(callback.dirpath)):
            for path in sorted(find(trainer)):
                if os.path.islink(path):
                    return path
    return None


def _can_resume(path: Path) -> bool:
    """One that ``save_weights_only`` wrote cannot."""
    return path.is_dir() or mentions(path, "optimizer_states")
