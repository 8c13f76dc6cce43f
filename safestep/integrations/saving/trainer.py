"""Trainer's checkpoints."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from safestep import job
from safestep.diagnostics import quietly
from safestep.integrations.saving.calls import argument, caller, is_in
from safestep.recovery.checkpoints.latest import choose, is_local, own_save, warn_if_torn
from safestep.recovery.checkpoints.listing import trainer_checkpoints_in
from safestep.recovery.saving.rotation import to_spare
from safestep.recovery.saving.save import Writers, announce_folder, save_in_progress, saving
from safestep.recovery.saving.tensors import bytes_in

_TRAINER = "transformers.trainer"


def train(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    if is_local(trainer.args.output_dir):
        announce_folder(trainer.args.output_dir)
    warn_if_torn(argument(args, kwargs, 0, "resume_from_checkpoint"))
    return wrapped(*args, **kwargs)


def get_last_checkpoint(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    highest, folder = wrapped(*args, **kwargs), argument(args, kwargs, 0, "folder")
    if not is_local(folder):
        return highest
    all_ranks_ask = is_in(caller(), _TRAINER, "train")
    if highest and not all_ranks_ask and _is_being_saved(Path(os.path.abspath(highest))):
        return highest
    choice = choose(Path(folder), trainer_checkpoints_in(Path(folder)), all_ranks_ask)
    path = choice.or_unproven().announce()
    return None if path is None else os.path.join(folder, path.name)


def _is_being_saved(path: Path) -> bool:
    """Callbacks ask in ``on_save`` for the new checkpoint, while other ranks still write it."""
    save = save_in_progress()
    return path in own_save or (save is not None and save.path == path)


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
    path = os.path.join(run_dir, f"checkpoint-{trainer.state.global_step}")
    with saving(path, writers, writes, least_bytes=lambda: bytes_in([trainer.model, state])):
        return wrapped(*args, **kwargs)


def _all_ranks_save(trainer: Any) -> bool:
    """The save begins with the collective in ``store_flos``. A subclass may do without it."""
    is_unchanged = getattr(trainer.store_flos, "__module__", None) == _TRAINER
    return is_unchanged and trainer.hp_search_backend is None


def push_from_checkpoint(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """The Hub's copy must not look like a save that was cut short."""
    if save := save_in_progress():
        save.wait_for_others()
    return wrapped(*args, **kwargs)


def sort_checkpoints(wrapped: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    """Rotation deletes from the start of this list, and cannot delete what is not in it."""
    names, frame = wrapped(*args, **kwargs), caller()
    if is_in(frame, "transformers.trainer_utils", "rotate_checkpoints"):
        limit, best = (frame.f_locals[key] for key in ("save_total_limit", "best_model_checkpoint"))
    elif is_in(frame, _TRAINER, "_rotate_checkpoints"):
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
    else:
        return names
    paths, spared = list(map(Path, names)), None
    if len(paths) > limit:
        with quietly():
            # The best one may take the place of a newer one.
            kept = paths[-max(1, limit - (best is not None)) :]
            spared = to_spare(paths, kept, save_in_progress())
    return [name for name in names if Path(name) != spared]
