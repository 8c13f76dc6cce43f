"""Which entries of a folder are checkpoints, and which of them is the newest."""

from __future__ import annotations

import itertools
import os
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

from safestep.checkpoints import marker
from safestep.checkpoints.file_formats import TENSOR_SUFFIXES, global_step_in
from safestep.checkpoints.flaws import flaw_of

TRAINER_NAME = re.compile(r"checkpoint-\d+")
# A folder beside the checkpoints, for those from after a divergence. Trainer uploads no name that
# starts with an underscore.
DIVERGED = "_diverged"

_NUMBER = re.compile(r"\d+")
_DRAFT = re.compile(r"^\.|(^|[-_.])(tmp([-_.]|$)|(temp|partial)(\.[a-z.]+)?$)")
# `best.pt` and `model_ema.pt` are not where a job stopped.
_BY_PRODUCT = re.compile(r"(\D*[-_.])?(best|ema)([-_.]\D*)?", re.IGNORECASE)
_ONE_CHECKPOINT = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch|iter)[-_=]?\d+")
# A dataset may lie beside the checkpoints.
_MOST_FOLDERS_SEARCHED = 16


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first, complete or not."""
    trainers = trainer_checkpoints_in(folder)
    others = set(folder.iterdir()).difference([*trainers, folder / DIVERGED])
    found = [path for path in others if not _DRAFT.search(path.name) and _is_checkpoint(path)]
    if trainers:  # beside these lie the final model and the logs
        found = trainers + [p for p in found if p.name.startswith("checkpoint") or _marker_of(p)]
    return newest_first([path for path in found if not _BY_PRODUCT.fullmatch(path.name)] or found)


def trainer_checkpoints_in(folder: Path) -> list[Path]:
    named = (path for path in folder.iterdir() if TRAINER_NAME.fullmatch(path.name))
    return highest_first(filter(os.path.isdir, named))


def highest_first(paths: Iterable[Path]) -> list[Path]:
    """The order in which Trainer and Accelerate take the names that they have given."""
    return sorted(paths, key=lambda p: (list(map(int, _NUMBER.findall(p.name))), p), reverse=True)


def newest_first(paths: Iterable[Path]) -> list[Path]:
    """By time, except that those with a recorded step take their places in the order of steps."""
    steps, times = {}, {}
    for path in highest_first(paths):  # for equal times
        found = _marker_of(path) or marker.Marker(ranks=0)
        times[path] = found.time or _saved_at(path)
        step = global_step_in(path) if found.global_step is None else found.global_step
        if step is not None:
            steps[path] = step
    by_step = iter(sorted(steps, key=lambda path: (steps[path], times[path]), reverse=True))
    by_time = sorted(times, key=times.__getitem__, reverse=True)
    return [next(by_step) if path in steps else path for path in by_time]


def are_named_alike(one: Path, other: Path) -> bool:
    """Whether they lie in one folder, and their names differ only in numbers."""
    return one.parent == other.parent and _NUMBER.split(one.name) == _NUMBER.split(other.name)


def folder_of_checkpoints(saved: Path) -> Path:
    """A script may write ``step-10/model.pt``, which is only a part of a checkpoint."""
    is_part = _ONE_CHECKPOINT.fullmatch(saved.parent.name) and not _ONE_CHECKPOINT.match(saved.name)
    return saved.parent.parent if is_part else saved.parent


def written_at(path: Path) -> float:
    """A folder's own time stays as it is when its files are written over."""
    try:
        files = marker.files_in(path) or [path]
        return max(file.lstat().st_mtime for file in files)
    except OSError:
        return 0.0


def _saved_at(path: Path) -> float:
    """By most of its tensor files. A script may add results or an export to an old checkpoint."""
    try:
        tensors = [file for file in marker.files_in(path) if file.name.endswith(TENSOR_SUFFIXES)]
        return statistics.median_low(file.lstat().st_mtime for file in tensors or [path])
    except OSError:
        return 0.0


def _marker_of(path: Path) -> marker.Marker | None:
    """A script may have saved into a subfolder, as ``step-10/model``."""
    return next(filter(None, (marker.marker_of_files(folder) for folder, _ in _walk(path))), None)


def _is_checkpoint(path: Path) -> bool:
    if not os.path.isdir(path):
        return path.name.endswith(TENSOR_SUFFIXES)
    names = (name for _, names in _walk(path) for name in names)
    return any(name.endswith(TENSOR_SUFFIXES) for name in names) or _marker_of(path) is not None


def _walk(path: Path) -> Iterator[tuple[Path, list[str]]]:
    return itertools.islice(marker.walk(path), _MOST_FOLDERS_SEARCHED)


def describe_cut_save(path: Path) -> str:
    return f"It was saving {path}. {what_to_use(path)}"


def what_to_use(incomplete: Path) -> str:
    folder = folder_of_checkpoints(incomplete)
    try:
        complete = next((path for path in checkpoints_in(folder) if not flaw_of(path)), None)
    except OSError:
        complete = None
    if complete is None:
        return f"No complete checkpoint is in {folder}."
    return f"The newest complete checkpoint is {complete}."
