"""How much more host memory this process can take before it is killed, or an allocation fails."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from safestep.machine import NO_MEMORY_LIMIT, children_of, memory_cgroups, read_or_empty


class Room(NamedTuple):
    bytes_left: float
    limit: int
    # Whose limit it is, for messages.
    name: str
    # Whether other jobs can fill it too.
    is_shared: bool = False
    is_per_process: bool = False


def least_room(root: Path = Path("/")) -> Room:
    """The page cache counts as free, since the kernel gives it back. So does swap."""
    host = psutil.virtual_memory()
    swap = _fields(root / "proc/meminfo").get("SwapFree:", 0) * 1024
    shared = Room(host.available + swap, host.total, "the host's memory", is_shared=True)
    return min([shared, *_cgroup_rooms(root, swap), *_process_rooms()])


def own_bytes() -> int:
    """What this process and its children, such as loader workers, hold apart from mapped files."""
    own = psutil.Process().pid
    pids = [own, *children_of(own)]
    statuses = [_fields(Path(f"/proc/{pid}/status")) for pid in pids]
    names = ("RssAnon:", "RssShmem:", "VmSwap:")
    return 1024 * sum(status.get(name, 0) for status in statuses for name in names)


def _cgroup_rooms(root: Path, free_swap: int) -> Iterator[Room]:
    for folder in memory_cgroups(root):
        is_second_version = (folder / "memory.max").exists()
        limit = _number(folder / ("memory.max" if is_second_version else "memory.limit_in_bytes"))
        if limit >= NO_MEMORY_LIMIT:
            continue
        stat = _fields(folder / "memory.stat")
        if is_second_version:
            used = stat.get("anon", 0) + stat.get("shmem", 0) + stat.get("slab_unreclaimable", 0)
            swapped = _number(folder / "memory.swap.current", 0)
            swap = _number(folder / "memory.swap.max") - swapped
        else:
            used = stat.get("total_rss", 0) + stat.get("total_shmem", 0)
            with_swap = _number(folder / "memory.memsw.limit_in_bytes")
            swap = with_swap - limit - stat.get("total_swap", 0)
        yield Room(limit - used + min(swap, free_swap), int(limit), "the cgroup's limit")


def _process_rooms() -> Iterator[Room]:
    if sys.platform == "linux":
        process = psutil.Process()
        for kind, field in ((psutil.RLIMIT_DATA, "data"), (psutil.RLIMIT_AS, "vms")):
            if 0 <= (limit := process.rlimit(kind)[0]) < NO_MEMORY_LIMIT:
                left = limit - getattr(process.memory_info(), field)
                yield Room(left, limit, "the process's ulimit", is_per_process=True)


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_or_empty(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _number(path: Path, default: float = math.inf) -> float:
    text = read_or_empty(path).strip()
    return int(text) if text.isdecimal() else default
