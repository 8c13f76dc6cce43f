"""What /proc and the cgroup show of a rank: the causes of a SIGBUS or a SIGKILL, and its files."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import time
from collections import ChainMap, deque
from pathlib import Path
from typing import NamedTuple

import psutil

from safestep.machine import (
    NO_MEMORY_LIMIT,
    children_of,
    is_networked,
    memory_cgroups,
    mount_holding,
    read_or_empty,
)
from safestep.text import describe_bytes, list_some

_SHM = "/dev/shm"
_FULL_SHARE = 0.98
_MOST_NAMES = 3
_RECENT_SAMPLES, _TREND_SAMPLES = 10, 60
# Unlinked on purpose, or not files at all.
_NOT_FILES = re.compile(r"^/(memfd:|SYSV|dev/|\[|anon_hugepage)|/safestep-progress")
# The loader maps libraries with room to spare.
_LIBRARY = re.compile(r"\.so(\.|$)")
_OOM_KILLS = r"^oom_kill (\d+)"
_UNSETTLED = "The evidence settles nothing."


class _Mapping(NamedTuple):
    inode: int
    # The offset in the file at which its last mapped page starts.
    last_page: int


class _Memory(NamedTuple):
    when: float
    resident: int
    cgroup_kills: int | None
    host_kills: int | None


class MachineSamples:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._mapped: deque[dict[str, _Mapping]] = deque(maxlen=_RECENT_SAMPLES)
        self._shm: deque[tuple[int, int]] = deque(maxlen=_RECENT_SAMPLES)
        # Bounded, also because an OOM kill of long ago says nothing about this death.
        self._memory: deque[_Memory] = deque(maxlen=_TREND_SAMPLES)
        self._cgroup_dirs = memory_cgroups()

    def sample(self) -> None:
        """Reads no mount but the kernel's: a dying rank may be waiting, and others can hang."""
        pids = [self._pid, *children_of(self._pid)]
        mappings: dict[str, _Mapping] = {}
        for pid in pids:
            mappings |= _mapped_files(pid)
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(_SHM)
            self._shm.append((usage.used, usage.total))
        memory = self._read_memory(pids)
        if mappings and _resident_bytes(self._pid):  # the rank may have died meanwhile
            self._mapped.append(mappings)
            self._memory.append(memory)

    def on_bus_error(self, look_back: bool) -> list[str]:
        """``look_back`` is for a worker, whose files are missing from samples since its death."""
        recent = slice(0 if look_back else -1, None)
        mappings = dict(ChainMap(*list(self._mapped)[recent]))
        shrunk, vanished = _changed_files(mappings)
        remote, no_room = _doubtful_mounts(mappings)
        used, total = max(list(self._shm)[recent], default=(0, 0))
        lines = [
            f"{_SHM}: {describe_bytes(used)} of {describe_bytes(total)} used"
            if total
            else f"{_SHM}: not readable",
            f"Mapped files that shrank: {list_some(shrunk, _MOST_NAMES)}",
            f"Mapped files that vanished: {list_some(vanished, _MOST_NAMES)}",
            f"Mapped files on network filesystems: {list_some(remote, _MOST_NAMES)}",
        ]
        if shrunk:
            cause = "A mapped file was cut short. Write a new file and rename it over the old one."
        elif total and used >= _FULL_SHARE * total:
            cause = f"{_SHM} is full. Enlarge it (docker run --shm-size), or use fewer workers."
        elif no_room:
            full = list_some(no_room, _MOST_NAMES)
            cause = f"Files are mapped from a full filesystem: {full}. Make room there."
        elif remote:
            cause = f"{_UNSETTLED} A network filesystem can fail a read: try a local copy."
        else:
            cause = f"{_UNSETTLED} The kernel's log (dmesg) may show a disk or memory error."
        return [*lines, cause]

    def on_kill(self) -> list[str]:
        now = self._read_memory([])
        first, last = (self._memory[0], self._memory[-1]) if self._memory else (now, now)
        resident = describe_bytes(last.resident) if self._memory else "not sampled yet"
        if last.when - first.when >= 1:
            resident += (
                f", from {describe_bytes(first.resident)} {last.when - first.when:.0f} s earlier"
            )
        limits = self._in_cgroup(r"^(\d+)", "memory.max", "memory.limit_in_bytes")
        limit = min(limits, default=NO_MEMORY_LIMIT)
        if self.saw_oom_kill():
            cause = "That count has just risen: out of memory. Raise the limit, or use less."
        elif now.cgroup_kills is None and (now.host_kills or 0) > (first.host_kills or 0):
            cause = "The host has just had an OOM kill: probably this one. dmesg names the process."
        else:
            cause = f"{_UNSETTLED} A scheduler, a launcher or a person may have sent the signal."
        kills = "unknown" if now.cgroup_kills is None else now.cgroup_kills
        allowed = describe_bytes(limit) if limit < NO_MEMORY_LIMIT else "none"
        return [
            f"Resident memory, workers included: {resident}",
            f"The cgroup's limit: {allowed}. "
            f"The host's memory: {describe_bytes(psutil.virtual_memory().total)}",
            f"OOM kills in the cgroup: {kills}",
            cause,
        ]

    def saw_oom_kill(self) -> bool:
        counts = [each.cgroup_kills or 0 for each in (*self._memory, self._read_memory([]))]
        return counts[-1] > counts[0]

    def _read_memory(self, pids: list[int]) -> _Memory:
        kills = self._in_cgroup(_OOM_KILLS, "memory.events", "memory.oom_control")
        return _Memory(
            when=time.monotonic(),
            resident=sum(map(_resident_bytes, pids)),
            cgroup_kills=kills[0] if kills else None,
            host_kills=_number_in(Path("/proc/vmstat"), _OOM_KILLS),
        )

    def _in_cgroup(self, pattern: str, *names: str) -> list[int]:
        paths = (folder / name for folder in self._cgroup_dirs for name in names)
        return [number for path in paths if (number := _number_in(path, pattern)) is not None]


def _changed_files(mappings: dict[str, _Mapping]) -> tuple[list[str], list[str]]:
    shrunk, vanished = [], []
    for name, mapping in mappings.items():
        try:
            status = os.stat(name)
        except OSError:
            if not _NOT_FILES.search(name):
                vanished.append(name.removesuffix(" (deleted)"))
            continue
        same_file = stat.S_ISREG(status.st_mode) and status.st_ino == mapping.inode
        if same_file and status.st_size <= mapping.last_page and not _LIBRARY.search(name):
            now, mapped = describe_bytes(status.st_size), describe_bytes(mapping.last_page)
            shrunk.append(f"{name} (now {now}, mapped past {mapped})")
    return shrunk, vanished


def _doubtful_mounts(mappings: dict[str, _Mapping]) -> tuple[list[str], list[str]]:
    """Mapped files on network filesystems, and local filesystems with no room for theirs."""
    mounts = psutil.disk_partitions(all=True)
    remote, local = [], set()
    for name in mappings:
        mount = mount_holding(Path(name), mounts)
        if is_networked(mount):
            remote.append(f"{name} ({mount.fstype})")
        elif mount is not None and "ro" not in mount.opts.split(","):
            local.add(mount.mountpoint)
    return remote, sorted(filter(_is_full, local))


def _mapped_files(pid: int) -> dict[str, _Mapping]:
    found: dict[str, _Mapping] = {}
    page = os.sysconf("SC_PAGESIZE")
    for line in read_or_empty(Path(f"/proc/{pid}/maps")).splitlines():
        fields = line.split(None, 5)
        if len(fields) == 6 and fields[5].startswith("/"):
            start, end = (int(address, 16) for address in fields[0].split("-"))
            mapping = _Mapping(int(fields[4]), int(fields[2], 16) + end - start - page)
            found[fields[5]] = max(mapping, found.get(fields[5], mapping))
    return found


def _resident_bytes(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def _is_full(mountpoint: str) -> bool:
    try:
        usage = shutil.disk_usage(mountpoint)
    except OSError:
        return False
    return usage.total > 0 and usage.free == 0


def _number_in(path: Path, pattern: str) -> int | None:
    match = re.search(pattern, read_or_empty(path), re.MULTILINE)
    return int(match[1]) if match else None


def files_being_written(pid: int) -> set[str]:
    """The files that a process has open to write, but not to append as to a log. Linux only."""
    found = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/fdinfo/{fd}") as info:
                flags = int(info.read().partition("flags:")[2].split()[0], 8)
                path = os.readlink(f"/proc/{pid}/fd/{fd}")
                is_file = path.startswith("/") and not path.endswith(" (deleted)")
                is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
                writes = flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND
                if is_file and writes and not is_device:
                    found.add(path)
    return found
