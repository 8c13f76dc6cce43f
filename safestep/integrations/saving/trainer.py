"""Trainer's checkpoints."""

from __future__ import annotations

import contextvars
import functools
import os
from pathlib import Path
from typing import Any

from safestep import job
from safestep.checkpoints.file_formats import TRAINER_STATE
from safestep.checkpoints.flaws import Flaw, flaw_of
from safestep.checkpoints.listing import trainer_checkpoints_in
from safestep.diagnostics import quietly
from safestep.integrations.saving.calls import argument, caller, is_in
from safestep.recovery.healing.keeper import Keeper, Keepers, keeper_of, place_of, remove
from safestep.recovery.saving.latest import LastUse, choose, is_local, warn_if_incomplete
from safestep.recovery.saving.save import (
    Writers,
    announce_folder,
    save_in_progress,
    saving,
    to_spare,
)
from safestep.recovery.saving.warnings import bytes_in
from safestep.runtime import runtime

_TRAINER = "transformers.trainer"

# Within a rotation: its `save_total_limit`, and the best checkpoint.
_rotation: contextvars.ContextVar[tuple[int, str | None]] = contextvars.ContextVar("rotation")


def train(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    if is_local(trainer.args.output_dir):
        announce_folder(trainer.args.output_dir)
    warn_if_incomplete(argument(args, kwargs, 0, "resume_from_checkpoint"))
    return wrapped(*args, **kwargs)


def get_last_checkpoint(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    highest, folder = wrapped(*args, **kwargs), argument(args, kwargs, 0, "folder")
    if not is_local(folder):
        return highest
    all_ranks_ask = is_in(caller(), _TRAINER, "train")
    if highest and not all_ranks_ask and _is_being_saved(Path(os.path.abspath(highest))):
        return highest
    judge = _flaw_for_resume if all_ranks_ask else flaw_of
    choice = choose(Path(folder), trainer_checkpoints_in(Path(folder)), all_ranks_ask, judge)
    path = choice.or_unproven().announce()
    return None if path is None else os.path.join(folder, path.name)


def _flaw_for_resume(path: Path) -> Flaw | None:
    """``train()`` raises for a folder without this file, such as one from ``save_model()``."""
    lack = None if (path / TRAINER_STATE).exists() else Flaw(f"it lacks {TRAINER_STATE}", False)
    return flaw_of(path) or lack


def _is_being_saved(path: Path) -> bool:
    """Callbacks ask in ``on_save`` for the new checkpoint, while other ranks still write it."""
    save = save_in_progress()
    return path == runtime[LastUse].save or (save is not None and save.path == path)


def save_checkpoint(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    options = trainer.args
    run_dir = trainer._get_output_dir(trial=argument(args, kwargs, 1, "trial"))
    writes = options.should_save or not options.save_only_model
    if not writes:
        writers = Writers.ANY_RANK
    elif options.save_only_model or options.world_size == 1:
        writers = Writers.THIS_RANK
    elif options.world_size == job.world_size() and _all_ranks_save(trainer):
        writers = Writers.EVERY_RANK
    else:
        writers = Writers.UNKNOWN
    state = None if options.save_only_model else getattr(trainer.optimizer, "state", None)
    step = trainer.state.global_step
    path = os.path.join(run_dir, f"checkpoint-{step}")
    with saving(path, writers, writes, lambda: bytes_in([trainer.model, state]), step):
        result = wrapped(*args, **kwargs)
    if keeper := keeper_of(trainer):
        keeper.add(path, step, is_full=not options.save_only_model)
    return result


def _all_ranks_save(trainer: Any) -> bool:
    """The save begins with the collective in ``store_flos``. A subclass may do without it."""
    is_unchanged = getattr(trainer.store_flos, "__module__", None) == _TRAINER
    return is_unchanged and trainer.hp_search_backend is None


def push_from_checkpoint(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """The Hub's copy must not look like a save that was cut short."""
    if save := save_in_progress():
        save.wait_for_others()
    return wrapped(*args, **kwargs)


def rotate_checkpoints(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    """A function in recent releases, and a method of the Trainer in older ones."""
    if trainer is None:
        limit = argument(args, kwargs, 1, "save_total_limit")
        best = argument(args, kwargs, 2, "best_model_checkpoint")
    else:
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
    return _within((limit, best), wrapped, args, kwargs)


def sort_checkpoints(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Rotation deletes from the start of this list, and cannot delete what is not in it."""
    limit, best = _rotation.get((0, None))
    names = _within((0, None), wrapped, args, kwargs)  # it may call itself
    keeper = next(reversed(runtime[Keepers]), None)
    if keeper is not None:  # without safestep, these would be gone
        names = [name for name in names if place_of(name) not in keeper.held]
    if not limit:
        return names
    paths = list(map(Path, names))
    spared: list[Path | None] = []
    if len(paths) > limit:
        with quietly():
            spared += _before_the_rise(keeper, paths, limit, best) if keeper else []
        with quietly():
            # The best one may take the place of a newer one.
            kept = paths[-max(1, limit - (best is not None)) :]
            spared.append(to_spare(paths, kept, save := save_in_progress()))
            # Another job's higher numbers must not push out the one that a resume needs.
            if save:
                spared += [p for p in paths if p.absolute() == save.path and p not in kept]
    return [name for name in names if Path(name) not in spared]


def _before_the_rise(keeper: Keeper, paths: list[Path], limit: int, best: str | None) -> list[Path]:
    """To hide one that rotation would keep anyway would let an older one take its place."""
    safe = {paths[-1], Path(best or paths[-1])}
    doomed = [path for path in paths if path not in safe][: len(paths) - max(limit, len(safe))]
    return [p for p in doomed if keeper.spares(p, functools.partial(remove, place_of(p)))]


def _within(rotation: tuple[int, str | None], wrapped: Any, args: Any, kwargs: Any) -> Any:
    before = _rotation.set(rotation)
    try:
        return wrapped(*args, **kwargs)
    finally:
        _rotation.reset(before)
