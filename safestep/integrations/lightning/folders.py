"""Where a Lightning run with ``recover`` saves, so that the same command finds it again."""

from __future__ import annotations

import os
import weakref
from typing import Any

_PREFIX = "recover-step="

_homes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def home_of(trainer: Any) -> str:
    """First call it before ``ModelCheckpoint`` is set up, and picks a new folder for each start."""
    if trainer not in _homes:
        given = (getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)
        _homes[trainer] = os.fspath(next(filter(None, given), None) or _default_home(trainer))
    return _homes[trainer]


def checkpoint_path(trainer: Any, step: int | str) -> str:
    return os.path.join(home_of(trainer), f"{_PREFIX}{step}.ckpt")


def is_ours(path: os.PathLike[str]) -> bool:
    return os.path.basename(path).startswith(_PREFIX)


def _default_home(trainer: Any) -> str:
    """``ModelCheckpoint``'s own choice, less a version that the logger counts up."""
    if not trainer.loggers:
        return os.path.join(trainer.default_root_dir, "checkpoints")
    logger = trainer.loggers[0]
    version = getattr(logger, "_version", None)
    root = logger.save_dir or trainer.default_root_dir
    return os.path.join(
        root, str(logger.name or ""), version if isinstance(version, str) else "", "checkpoints"
    )
