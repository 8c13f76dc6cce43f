import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from safestep.doctor import host
from safestep.doctor.job_setup import Setup
from tests.harness import launch

IN_A_SMALL_SHM = """
from safestep.doctor.host import check_shared_memory
from safestep.doctor.job_setup import Setup

for ranks, nccl, batches in [(1, True, 4), (8, False, 0), (8, True, 0), (2, False, 16)]:
    setup = Setup(local_ranks=ranks, nccl=nccl, batches_in_flight=batches)
    print([finding.measured["free_bytes"] >> 20 for finding in check_shared_memory(setup)])
"""


def test_a_containers_default_shm_is_too_small_for_many_ranks_or_workers(tmp_path):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], timeout=30).returncode:
        pytest.skip("cannot mount a private /dev/shm")
    result = launch([*private, sys.executable, "-c", IN_A_SMALL_SHM], tmp_path)
    assert result.stdout.split() == ["[]", "[]", "[64]", "[64]"]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "4096"}, [4096]),
        ("0::/not/visible", {"memory.max": "512"}, [512]),
        ("3:cpu:/a\n2:memory:/b", {"memory/b/memory.limit_in_bytes": "64"}, [64]),
        ("0::/", {}, []),
    ],
)
def test_cgroup_limits_are_read_at_every_level(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(host.cgroup_memory_limits(tmp_path)) == expected


def test_a_cache_is_on_the_network_if_its_deepest_mount_is(tmp_path, monkeypatch):
    shared = tmp_path.resolve() / "shared"
    # A test cannot mount NFS, so the mount table gains two lines.
    mounts = [
        *psutil.disk_partitions(all=True),
        SimpleNamespace(mountpoint=str(shared), fstype="nfs4"),
        SimpleNamespace(mountpoint=str(shared / "scratch"), fstype="xfs"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    (tmp_path / "link").symlink_to(shared / "cache")

    def filesystems(folder):
        found = host.check_dataset_cache(Setup(dataset_folders=(str(tmp_path / folder),)))
        return [finding.measured["filesystem"] for finding in found]

    assert filesystems("shared/cache") == filesystems("link") == ["nfs4"]
    assert filesystems("shared/scratch/cache") == filesystems("shared-not") == []
