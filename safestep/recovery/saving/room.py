"""Whether the disk has room for a save."""

from __future__ import annotations

import shutil
from pathlib import Path

from safestep import job
from safestep.events.notices import NO_ROOM
from safestep.log import warn
from safestep.recovery.checkpoints.marker import files_in
from safestep.runtime import job_options
from safestep.text import describe_bytes


def shortfall(path: Path, size: int) -> tuple[int, int] | None:
    """The further bytes that a save of ``size`` needs and those that are free, if too few."""
    try:
        if path.is_char_device() or path.is_fifo():
            return None
        disk = shutil.disk_usage(next(place for place in path.parents if place.exists()))
        needed = size - size_of(path)
    except (OSError, StopIteration):
        return None
    # A bucket that is mounted as a folder may report no size at all.
    return (needed, disk.free) if disk.total and needed > disk.free else None


def warn_if_no_room(path: Path, size: int) -> None:
    if NO_ROOM not in job_options().silence and (sizes := shortfall(path, size)):
        needed, free = map(describe_bytes, sizes)
        warn(
            f"the save to {path} needs about {needed}, and its disk on "
            f"{job.identity()['host']} has {free} free. Make room now, or it is likely to fail."
        )


def size_of(path: Path) -> int:
    files = files_in(path) if path.is_dir() else [path]
    return sum(file.lstat().st_size for file in files if file.exists())
