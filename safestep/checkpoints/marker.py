"""The files in a checkpoint's folder that tell a finished save from one that was cut short.

One rank of each host writes a marker when the save begins, and each rank adds a file of its own
when it has finished. So no rank waits for another. See docs/contributing/formats.md.

The files are not hidden, so a script that empties the folder with ``glob("*")`` removes them too.
Only names that a listing has shown are opened, because NFS remembers a lookup that failed.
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
from typing import Any, NamedTuple

from safestep.events.formats import PLAIN_JSON, Format

_FORMAT = Format(2, also_reads=(1,))
# The names that start with a dot are those of version 1.
PREFIXES = ("safestep-", ".safestep-")

_MARKER = re.compile(r"(?:safestep-save|\.safestep-checkpoint)-(\d+)\.json")
_DONE = re.compile(r"\.?safestep-done-(\d+)\.json")
_BEFORE = ("safestep-before.txt", ".safestep-before")
_MOST_RANKS = 2**20
# A script may save into a folder that also holds its dataset.
_MOST_FOLDERS = 256


class Marker(NamedTuple):
    # Ranks 0 to `ranks - 1` must finish. Those of the writer's host are `host_ranks` in number,
    # from `first_rank` on.
    ranks: int
    first_rank: int = 0
    host_ranks: int = 1
    # The guard's step, which may start again from 0 after a resume.
    step: int | None = None
    # The framework's own count, which goes on after a resume.
    global_step: int | None = None
    time: float | None = None
    # Whether the weights were known not to be finite.
    is_ruined: bool | None = None


class Marks(NamedTuple):
    """What one disk holds of a save."""

    marker: Marker
    done: set[int]

    @property
    def missing(self) -> set[int]:
        return set(range(self.marker.ranks)) - self.done


def write_marker(folder: Path, marker: Marker) -> None:
    earlier = _names(folder, _MARKER).get(marker.first_rank)
    path = folder / f"safestep-save-{marker.first_rank}.json"
    try:
        _FORMAT.write(path, marker._asdict())
    except OSError:  # a bucket's mount may be unable to rename
        path.write_text(_FORMAT.dumps(marker._asdict()))
    if earlier and earlier.startswith("."):
        (folder / earlier).unlink(missing_ok=True)


def mark_done(folder: Path, rank: int) -> bool:
    """False if the rank of another host has done it already."""
    try:
        # Not empty, and named like the marker, so that no filter of a copy takes only that.
        with _done_path(folder, rank).open("x") as file:
            file.write("{}")
    except FileExistsError:
        return False
    return True


def unmark_done(folder: Path, rank: int) -> None:
    if name := _names(folder, _DONE).get(rank):
        (folder / name).unlink(missing_ok=True)


def write_sizes(folder: Path, rank: int, sizes: dict[str, int]) -> None:
    """Into this rank's ``done`` file, which is not made anew: the script may be deleting it."""
    with _done_path(folder, rank).open("r+") as file:
        file.write(PLAIN_JSON.dumps({"sizes": sizes}))


def read_sizes(folder: Path, marks: Marks) -> dict[str, int] | None:
    """Of the files that the save has left, if they were recorded."""
    name = _names(folder, _DONE).get(marks.marker.first_rank)
    sizes = (PLAIN_JSON.read_or_none(folder / name) or {}).get("sizes") if name else None
    is_sound = isinstance(sizes, dict) and all(type(size) is int for size in sizes.values())
    return sizes if is_sound else None


def remove_markers(folder: Path) -> None:
    """From now on the checkpoint is like one that was written without safestep."""
    with contextlib.suppress(OSError):
        for name in _names(folder, _MARKER).values():
            (folder / name).unlink()


def read_marks(folder: Path) -> Marks | None:
    """``None`` without a marker, or if it is damaged or of a later version."""
    leaders = _names(folder, _MARKER)
    marker = _read_marker(folder / leaders[min(leaders)]) if leaders else None
    return Marks(marker, set(_names(folder, _DONE))) if marker else None


def marker_of_files(folder: Path) -> Marker | None:
    """``None`` also if the marker is that of a save which never got to replace the files."""
    with contextlib.suppress(OSError):
        if (marks := read_marks(folder)) and not is_untouched(folder):
            return marks.marker
    return None


def ranks_on_this_disk(folder: Path, ranks: int) -> set[int]:
    """The ranks of each host that has begun to save here."""
    markers = (_read_marker(folder / name) for name in _names(folder, _MARKER).values())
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


def remember_complete(folder: Path, its_fingerprint: str) -> None:
    """Before a save over a complete checkpoint, which may die without having touched it."""
    (folder / _BEFORE[0]).write_text(its_fingerprint)


def replaces_a_complete_one(folder: Path) -> bool:
    return _before_path(folder) is not None


def is_untouched(folder: Path) -> bool:
    try:
        path = _before_path(folder)
        return path is not None and path.read_bytes() == fingerprint(folder).encode()
    except OSError:
        return False


def in_order_of_writing(folder: Path) -> list[Path]:
    """All of its files. A copy that is made in this order is incomplete until its end."""
    paths = [parent / name for parent, names in walk(folder) for name in names]
    return sorted(paths, key=lambda p: bool(_DONE.match(p.name)) - bool(_MARKER.match(p.name)))


def files_in(folder: Path) -> list[Path]:
    """All but ours, at any depth, in an order that every rank shares."""
    return sorted(
        parent / name
        for parent, names in walk(folder)
        for name in names
        if not name.startswith(PREFIXES)
    )


def walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder, with the names of its files."""
    for parent, folders, names in itertools.islice(os.walk(folder), _MOST_FOLDERS):
        folders.sort()
        yield Path(parent), names


def _read_marker(path: Path) -> Marker | None:
    fields = _FORMAT.read_or_none(path) or {}
    values: list[Any] = [fields.get(name) for name in Marker._fields]
    is_sound = all(type(count) is int and 0 <= count < _MOST_RANKS for count in values[:3]) and all(
        value is None or type(value) in (int, float, bool) for value in values[3:]
    )
    return Marker(*values) if is_sound else None


def _names(folder: Path, pattern: re.Pattern[str]) -> dict[int, str]:
    """By rank. Where both versions have a file, the sorting lets the newer one win."""
    matches = map(pattern.fullmatch, sorted(os.listdir(folder)))
    return {int(match[1]): match[0] for match in matches if match}


def _before_path(folder: Path) -> Path | None:
    names = os.listdir(folder)
    return next((folder / name for name in _BEFORE if name in names), None)


def _done_path(folder: Path, rank: int) -> Path:
    return folder / f"safestep-done-{rank}.json"
