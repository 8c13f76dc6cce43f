"""The checkpoints that a run has saved or loaded, and the one that must outlive rotation."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safestep.checkpoints import marker
from safestep.checkpoints.flaws import flaw_of
from safestep.checkpoints.listing import DIVERGED
from safestep.events import Event, emit
from safestep.events.notices import NO_ROOM
from safestep.recovery.saving.warnings import shortfall, size_of
from safestep.runtime import runtime

_MOST_KNOWN, _MOST_RECORDED = 1024, 16


class Saved(NamedTuple):
    path: Path
    step: int
    # False if it holds only weights.
    is_full: bool
    # For our own copy of a checkpoint that was about to be saved over: where that was.
    origin: Path | None = None


class Keepers(list["Keeper"]):
    """One for each run under way. A callback may start a run within another."""


def keeper_of(trainer: Any) -> Keeper | None:
    return next((each for each in runtime[Keepers] if each.trainer is trainer), None)


class Keeper:
    """Free of collectives. It spares only what this job is known to have saved or loaded."""

    def __init__(self, trainer: Any, horizon: Callable[[bool], int | None]) -> None:
        """``horizon(is_cheap)``: the newest checkpoint up to this step is needed, if any is."""
        self.trainer, self._horizon = trainer, horizon
        # In the order of saving.
        self._known: dict[Path, Saved] = {}
        # What the framework would have deleted by now, and how to do that.
        self.held: dict[Path, Callable[[], object]] = {}
        # Whether the user limits the number of checkpoints.
        self.rotates = False
        self._set_aside: list[Path] = []
        # What an earlier run has saved.
        self.inherited: set[Path] = set()

    def add(self, path: str | os.PathLike[str], step: int, is_full: bool) -> Path:
        place = place_of(os.path.realpath(path) if os.path.islink(path) else path)
        self._forget(place)
        self._known[place] = Saved(place, step, is_full)
        if len(self._known) > _MOST_KNOWN:
            del self._known[next(each for each in self._known if each not in self.held)]
        return place

    def up_to(self, step: float) -> list[Saved]:
        """Best first: the full ones, the newest, and of one step the first that was saved."""
        found = (each for each in self._known.values() if each.step <= step)
        return sorted(found, key=lambda each: (not each.is_full, -each.step))

    def good(self, step: float | None) -> Saved | None:
        found = () if step is None else self.up_to(step)
        return next((each for each in found if is_usable(each.path)), None)

    def spares(self, path: str | os.PathLike[str], delete: Callable[[], object]) -> bool:
        """Call it for a checkpoint that rotation is about to delete."""
        self.rotates, place = True, place_of(path)
        good = self.good(self._horizon(True))
        if good is None or good.path != place or not _has_room(place, saves=1):
            return False
        self.held[place] = delete
        return True

    def before_save(self, path: str | os.PathLike[str]) -> None:
        """Copy the checkpoint at ``path`` if it is needed, as ``last.ckpt`` may be."""
        place, good = place_of(path), self.good(self._horizon(False))
        if good is None or good.path != place or not _has_room(place, saves=2):
            return
        target = place.with_name(f"before-rise-step={good.step}{place.suffix}")
        try:
            copy(place, target)
        except OSError as error:
            emit(Event(f"cannot keep a copy of {place}, from before the loss rose ({error})."))
            return
        self._known[target] = good._replace(path=target, origin=place)
        self.held[target] = functools.partial(remove, target)

    def release(self, is_over: bool = False) -> None:
        """Delete what is no longer needed. Never the newest: a rollback has moved later ones."""
        needed = [None if is_over else self.good(self._horizon(True)), *self.up_to(math.inf)[:1]]
        for place in self.held.keys() - {each.path for each in needed if each}:
            with contextlib.suppress(OSError):
                self.held[place]()
            self._forget(place)

    def later_than(self, step: int) -> list[Path]:
        """Oldest first."""
        return [path for path, each in self._known.items() if each.step > step]

    def set_aside(self, paths: list[Path]) -> list[Path]:
        """Move them to where no resume looks. Returns where they are now."""
        moved = []
        for path in filter(os.path.lexists, paths):
            target = path.parent / DIVERGED / path.name
            try:
                target.parent.mkdir(exist_ok=True)
                remove(target)
                shutil.move(path, target)
                moved.append(target)
                self._set_aside = [each for each in self._set_aside if each != target]
                self._set_aside += [] if path in self.inherited else [target]
            except OSError as error:
                emit(Event(f"cannot move {path} aside ({error}). Do not resume from it."))
        return moved

    def limit_set_aside(self) -> None:
        """Rotation cannot reach them there, and the user has planned for only so many."""
        while self.rotates and len(self._set_aside) > 1:
            with contextlib.suppress(OSError):
                remove(self._set_aside.pop(0))

    def put_back(self, saved: Saved) -> Saved:
        """Give our copy its first name again, now that this is free."""
        if saved.origin is None or os.path.lexists(saved.origin):
            return saved
        try:
            shutil.move(saved.path, saved.origin)
        except OSError:
            return saved
        self._forget(saved.path)
        return saved._replace(path=saved.origin, origin=None)

    def forget(self, paths: list[Path]) -> None:
        for path in paths:
            self._forget(path)

    def state(self, good_step: float, folder: Path) -> list[list[Any]]:
        """For a restart. The time tells each checkpoint from another of the same name."""
        recent = {*self.up_to(good_step)[:_MOST_RECORDED], *self.up_to(math.inf)[:_MOST_RECORDED]}
        return [
            [os.path.relpath(path, folder), step, is_full, origin and origin.name, time]
            for path, step, is_full, origin in list(self._known.values())
            if (path, step, is_full, origin) in recent and (time := _time_of(path))
        ]

    def load(self, state: list[list[Any]], folder: Path) -> None:
        """None of these is held: a restart deletes only what the framework asks it to."""
        for name, step, is_full, origin, time in state:
            if time and _time_of(path := place_of(folder / name)) == time:
                self._known[path] = Saved(path, int(step), is_full, origin and path.parent / origin)
                self.inherited.add(path)

    def _forget(self, place: Path) -> None:
        self._known.pop(place, None)
        self.held.pop(place, None)
        self.inherited.discard(place)


def place_of(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))


def is_usable(path: Path) -> bool:
    flaw = flaw_of(path)
    return flaw is None or not flaw.is_proven


def copy(source: Path, target: Path) -> None:
    """``target`` appears complete, or not at all."""
    draft = target.with_name(f".{target.name}.tmp")
    try:
        remove(draft)
        (shutil.copytree if source.is_dir() else shutil.copy2)(source, draft)
        remove(target)
        shutil.move(draft, target)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _has_room(checkpoint: Path, saves: int) -> bool:
    """One more checkpoint on the disk must not make the next save fail."""
    if shortfall(checkpoint.with_name(DIVERGED) / "next", saves * size_of(checkpoint)) is None:
        return True
    message = f"the disk has no room to keep {checkpoint}, in case the loss diverges."
    emit(Event(message, NO_ROOM))
    return False


def _time_of(path: Path) -> float | None:
    with contextlib.suppress(OSError):
        found = marker.marker_of_files(path) if path.is_dir() else None
        return found.time if found else path.stat().st_mtime
    return None
