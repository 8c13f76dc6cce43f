"""The files in a checkpoint's folder that tell a finished save from one that was cut short.

One rank of each host writes a marker when the save begins, and each rank adds a file of its own
when it has finished. So no rank waits for another. docs/formats.md describes them.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from safestep.watch.records import write_whole

FORMAT_VERSION = 1
PREFIX = ".safestep-"

_MARKER = re.compile(r"\.safestep-checkpoint-(\d+)\.json")
_DONE = re.compile(r"\.safestep-done-(\d+)\.json")
_BEFORE = f"{PREFIX}before"
_MOST_RANKS = 2**20
# A script may save into a folder that also holds its dataset.
_MOST_FOLDERS = 256


class Marker(NamedTuple):
    # Ranks 0 to `ranks - 1` must finish. Those of the writer's host are `host_ranks` in number,
    # from `first_rank` on.
    ranks: int
    first_rank: int = 0
    host_ranks: int = 1
    step: int | None = None


class Marks(NamedTuple):
    """What one disk holds of a save."""

    marker: Marker
    done: set[int]

    @property
    def missing(self) -> set[int]:
        return set(range(self.marker.ranks)) - self.done


def write_marker(folder: Path, marker: Marker) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    fields = {"version": FORMAT_VERSION, **marker._asdict()}
    write_whole(_marker_path(folder, marker.first_rank), fields)


def mark_done(folder: Path, rank: int) -> None:
    # Not empty, and named like the marker, so that no filter of a copy takes only that.
    _done_path(folder, rank).write_text("{}")


def unmark_done(folder: Path, rank: int) -> None:
    _done_path(folder, rank).unlink(missing_ok=True)


def remove_markers(folder: Path) -> None:
    """From now on the checkpoint is judged by its files alone."""
    for path in folder.glob(f"{PREFIX}checkpoint-*"):
        with contextlib.suppress(OSError):
            path.unlink()


def read_marks(folder: Path) -> Marks | None:
    """``None`` without a marker, or if it is damaged or of another version."""
    names = os.listdir(folder)
    leaders = _numbers(_MARKER, names)
    marker = _read_marker(folder, min(leaders)) if leaders else None
    return Marks(marker, _numbers(_DONE, names)) if marker else None


def ranks_on_this_disk(folder: Path, ranks: int) -> set[int]:
    """The ranks of each host that has begun to save here."""
    markers = (_read_marker(folder, leader) for leader in _numbers(_MARKER, os.listdir(folder)))
    return {
        rank
        for marker in markers
        if marker and marker.ranks == ranks
        for rank in range(marker.first_rank, marker.first_rank + marker.host_ranks)
    }


def fingerprint(folder: Path) -> str:
    """Changes when any of the checkpoint's own files is written."""
    files = ((path.relative_to(folder), path.stat()) for path in files_in(folder))
    listing = [(str(name), status.st_size, status.st_mtime_ns) for name, status in files]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def remember_whole(folder: Path, its_fingerprint: str) -> None:
    """Before a save over a whole checkpoint, which may die without having touched it."""
    (folder / _BEFORE).write_text(its_fingerprint)


def replaces_a_whole_one(folder: Path) -> bool:
    return (folder / _BEFORE).exists()


def is_untouched(folder: Path) -> bool:
    try:
        return (folder / _BEFORE).read_bytes() == fingerprint(folder).encode()
    except OSError:
        return False


def files_in(folder: Path) -> list[Path]:
    """All but ours, at any depth, in an order that every rank shares."""
    return sorted(
        parent / name
        for parent, names in walk(folder)
        for name in names
        if not name.startswith(PREFIX)
    )


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder, with the names of its files."""
    for parent, folders, names in itertools.islice(os.walk(folder), _MOST_FOLDERS):
        folders.sort()
        yield Path(parent), names


def _read_marker(folder: Path, leader: int) -> Marker | None:
    try:
        fields = json.loads(_marker_path(folder, leader).read_bytes())
        marker = Marker(*(fields[name] for name in Marker._fields))
        is_sound = all(type(count) is int and 0 <= count < _MOST_RANKS for count in marker[:3])
        return marker if fields["version"] == FORMAT_VERSION and is_sound else None
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def _numbers(pattern: re.Pattern[str], names: list[str]) -> set[int]:
    return {int(match[1]) for match in map(pattern.fullmatch, names) if match}


def _marker_path(folder: Path, leader: int) -> Path:
    return folder / f"{PREFIX}checkpoint-{leader}.json"


def _done_path(folder: Path, rank: int) -> Path:
    return folder / f"{PREFIX}done-{rank}.json"
