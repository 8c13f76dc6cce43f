"""Which entries of a folder are checkpoints, and which of them is the newest."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from safestep.recovery import marker
from safestep.recovery.file_formats import TENSOR_SUFFIXES

TRAINER_NAME = re.compile(r"checkpoint-\d+")

_NUMBER = re.compile(r"\d+")
_STEP = re.compile(r"(?:step|iter(?:ation)?)s?[-_=]?(\d+)", re.IGNORECASE)
_DRAFT = re.compile(r"^\.|(^|[-_.])(tmp|temp|partial)([-_.]|$)")
_LAST = re.compile(r"last|latest", re.IGNORECASE)


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first, whole or not."""
    entries = [path for path in folder.iterdir() if not _DRAFT.search(path.name)]
    # Beside these lie the final model and the logs.
    if trainers := [p for p in entries if TRAINER_NAME.fullmatch(p.name) and os.path.isdir(p)]:
        return newest_first(trainers)
    found = list(filter(_is_checkpoint, entries))
    # `best.pt` and `ema.pt` are not where a job stopped, if it also numbers its checkpoints.
    in_series = [path for path in found if _NUMBER.search(path.name) or _LAST.search(path.name)]
    return newest_first(in_series or found)


def newest_first(paths: Iterable[Path]) -> list[Path]:
    """By number among names of one pattern, since copying changes times. Otherwise by time."""
    series: dict[str, list[Path]] = {}
    for path in sorted(paths, key=_numbers):
        series.setdefault(_NUMBER.sub("0", path.name), []).append(path)
    ordered = []
    while stacks := [stack for stack in series.values() if stack]:
        ordered.append(max(stacks, key=lambda stack: _written_at(stack[-1])).pop())
    return ordered


def _numbers(path: Path) -> tuple[list[int], str]:
    step = _STEP.findall(path.name)
    # A step may count from the epoch's start.
    epoch = re.findall(r"epoch[-_=]?(\d+)", path.name, re.IGNORECASE)
    return [int(text) for text in (*epoch, *step, *_NUMBER.findall(path.name))], path.name


def _written_at(path: Path) -> float:
    """A folder's own time stays as it is when its files are written over."""
    try:
        files = marker.files_in(path) or [path]
        return max(file.lstat().st_mtime for file in files)
    except OSError:
        return 0.0


def _is_checkpoint(path: Path) -> bool:
    if not os.path.isdir(path):
        return path.name.endswith(TENSOR_SUFFIXES)
    names = (name for _, _, names in os.walk(path) for name in names)
    return any(name.endswith(TENSOR_SUFFIXES) or name.startswith(marker.PREFIX) for name in names)
