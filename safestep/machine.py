"""Facts about this machine that both the doctor and the crash reports need."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

_NETWORK_FILESYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "9p", "virtiofs", "afs", "ceph", "lustre", "gpfs", "beegfs"),
    *("wekafs", "panfs", "glusterfs", "sshfs", "s3fs", "gcsfuse", "juicefs", "rclone", "ceph-fuse"),
}

# The first version of cgroups has a huge number for none.
NO_MEMORY_LIMIT = 2**60


def memory_cgroups(root: Path = Path("/")) -> list[Path]:
    """The folders of this process's memory cgroup, of either version, and of those above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for line in memberships:
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            own = Path(name.lstrip("/"))
            found += [mount / level for level in (own, *own.parents)]
    return found


def mount_holding(path: Path, mounts: Iterable[Any]) -> Any:
    """Of psutil's ``disk_partitions``: the deepest, and of two at one place, the later."""
    by_place = {mount.mountpoint: mount for mount in mounts}
    return next((by_place[str(up)] for up in (path, *path.parents) if str(up) in by_place), None)


def is_networked(mount: Any) -> bool:
    return mount is not None and mount.fstype.removeprefix("fuse.") in _NETWORK_FILESYSTEMS


def children_of(pid: int) -> list[int]:
    # psutil would read the status of every process on the host.
    return [int(child) for child in read_or_empty(Path(f"/proc/{pid}/task/{pid}/children")).split()]


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
