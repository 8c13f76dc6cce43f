"""Which entries of a folder are checkpoints, and which of them is the newest."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from safestep.recovery.checkpoints import marker
from safestep.recovery.checkpoints.file_formats import TENSOR_SUFFIXES

TRAINER_NAME = re.compile(r"checkpoint-\d+")

_NUMBER = re.compile(r"\d+")
_STEP = re.compile(r"(?:step|iter(?:ation)?)s?[-_=]?(\d+)", re.IGNORECASE)
_DRAFT = re.compile(r"^\.|(^|[-_.])(tmp|temp|partial)([-_.]|$)")
_LAST = re.compile(r"last|latest", re.IGNORECASE)
_ONE_CHECKPOINT = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch|iter)[-_=]?\d+")
# A dataset may lie beside the checkpoints.
_MOST_FOLDERS_SEARCHED = 16


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first, whole or not."""
    # Beside these lie the final model and the logs.
    if trainers := trainer_checkpoints_in(folder):
        return trainers
    found = [p for p in folder.iterdir() if not _DRAFT.search(p.name) and _is_checkpoint(p)]
    # `best.pt` and `ema.pt` are not where a job stopped, if it also numbers its checkpoints.
    in_series = [path for path in found if _NUMBER.search(path.name) or _LAST.search(path.name)]
    return newest_first(in_series or found)


def trainer_checkpoints_in(folder: Path) -> list[Path]:
    named = (path for path in folder.iterdir() if TRAINER_NAME.fullmatch(path.name))
    return newest_first(filter(os.path.isdir, named))


def newest_first(paths: Iterable[Path]) -> list[Path]:
    """By number among names of one pattern, since copying changes times. Otherwise by time."""
    series: dict[str, list[Path]] = {}
    for path in sorted(paths, key=_numbers):
        series.setdefault(_pattern(path), []).append(path)
    ordered = []
    time_of = functools.cache(written_at)
    while len(stacks := [stack for stack in series.values() if stack]) > 1:
        ordered.append(max(stacks, key=lambda stack: time_of(stack[-1])).pop())
    return ordered + [path for stack in stacks for path in reversed(stack)]


def older_than(path: Path) -> list[Path]:
    """What lies beside ``path`` under its name, but with lower numbers. Newest first."""
    try:
        series = [each for each in path.parent.iterdir() if _pattern(each) == _pattern(path)]
    except OSError:
        return []
    return newest_first(each for each in series if _numbers(each) < _numbers(path))


def folder_of_checkpoints(saved: Path) -> Path:
    """A script may write ``step-10/model.pt``, which is only a part of a checkpoint."""
    is_part = _ONE_CHECKPOINT.fullmatch(saved.parent.name) and not _ONE_CHECKPOINT.match(saved.name)
    return saved.parent.parent if is_part else saved.parent


def _pattern(path: Path) -> str:
    return _NUMBER.sub("0", path.name)


def _numbers(path: Path) -> tuple[list[int], str]:
    step = _STEP.findall(path.name)
    # A step may count from the epoch's start.
    epoch = re.findall(r"epoch[-_=]?(\d+)", path.name, re.IGNORECASE)
    return [int(text) for text in (*epoch, *step, *_NUMBER.findall(path.name))], path.name


def written_at(path: Path) -> float:
    """A folder's own time stays as it is when its files are written over."""
    try:
        files = marker.files_in(path) or [path]
        return max(file.lstat().st_mtime for file in files)
    except OSError:
        return 0.0


def _is_checkpoint(path: Path) -> bool:
    if not os.path.isdir(path):
        return path.name.endswith(TENSOR_SUFFIXES)
    folders = itertools.islice(marker.walk(path), _MOST_FOLDERS_SEARCHED)
    names = (name for _, names in folders for name in names)
    return any(name.endswith(TENSOR_SUFFIXES) or name.startswith(marker.PREFIX) for name in names)
