"""Checks this machine: shared memory, host memory, where datasets lie, and Slurm's tasks."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from safestep.doctor.findings import Problem
from safestep.doctor.job_setup import Setup
from safestep.machine import is_networked, memory_cgroups, mount_holding
from safestep.text import describe_bytes

# Low allowances, not measurements: they catch a container's default of 64 MiB, and pass any
# size that somebody chose.
_NCCL_BYTES_PER_RANK = 32 * 2**20
_BYTES_PER_BATCH = 8 * 2**20


def check_shared_memory(setup: Setup) -> Iterator[Problem]:
    per_rank = setup.batches_in_flight * _BYTES_PER_BATCH
    if setup.nccl and setup.local_ranks > 1:
        per_rank += _NCCL_BYTES_PER_RANK
    needed = setup.local_ranks * per_rank
    if not os.path.isdir("/dev/shm"):
        return
    total, _, free = shutil.disk_usage("/dev/shm")
    # A tmpfs without a limit reports a size of zero.
    if total and free < needed:
        yield Problem(
            "shm-too-small",
            "warning",
            f"/dev/shm has {describe_bytes(free)} free of {describe_bytes(total)}, and may need "
            f"{describe_bytes(needed)} or more (ranks on this node: {setup.local_ranks}, batches "
            f"in each one's loader workers: {setup.batches_in_flight}). When it is full, a "
            "process dies with SIGBUS",
            "Enlarge it (docker run --shm-size=16g, or on Kubernetes an emptyDir with medium: "
            "Memory), or use fewer loader workers.",
            {"free_bytes": free, "total_bytes": total, "needed_bytes": needed},
        )


def memory_limit() -> tuple[int, str]:
    """The most memory that this process and its siblings can have, and what sets that."""
    limits = [(psutil.virtual_memory().total, "this host's memory")]
    limits += [(limit, "the cgroup's limit") for limit in cgroup_memory_limits()]
    return min(limits)


def cgroup_memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """The limits of this process's cgroup and of those above it, for cgroups v1 and v2."""
    for folder in memory_cgroups(root):
        for file in ("memory.max", "memory.limit_in_bytes"):
            # A container sees only some levels, and "max" means no limit.
            with contextlib.suppress(OSError, ValueError):
                yield int((folder / file).read_text())


def network_filesystem(folder: str, mounts: Iterable[Any]) -> str | None:
    """The type of the filesystem that holds ``folder``, if that is a networked one."""
    mount = mount_holding(Path(folder).resolve(), mounts)
    return mount.fstype if is_networked(mount) else None


def check_dataset_cache(setup: Setup) -> Iterator[Problem]:
    mounts = psutil.disk_partitions(all=True) if setup.dataset_folders else []
    for folder in setup.dataset_folders:
        if filesystem := network_filesystem(folder, mounts):
            yield Problem(
                "dataset-cache-on-network",
                "warning",
                f"the dataset cache {folder} is on a network filesystem ({filesystem}). Its files "
                "are mapped into memory, so if one is rewritten or the server drops out, a rank "
                "dies with SIGBUS",
                "Point HF_DATASETS_CACHE at a local disk, or copy the dataset to one.",
                {"folder": folder, "filesystem": filesystem},
            )
            return


def check_slurm_tasks(setup: Setup) -> Iterator[Problem]:
    # Only srun sets this. SLURM_NTASKS is set in the batch script too, which runs once.
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    if not tasks.isdecimal() or int(tasks) < 2 or os.environ.get("SLURM_PROCID") != "0":
        return
    # torchrun counts the agents that have joined its rendezvous.
    is_lone_agent = os.environ.get("GROUP_WORLD_SIZE") == "1"
    if setup.world_size is None or not (setup.world_size == 1 or is_lone_agent):
        return
    yield Problem(
        "tasks-train-alone",
        "warning",
        f"srun started {tasks} tasks, and this one shares no process group with the others. If "
        "they run this script too, each trains its own copy of the model",
        "Give torchrun --nnodes and one --rdzv-endpoint for all nodes."
        if is_lone_agent
        else "srun sets no RANK or WORLD_SIZE. Start one task on each node, and have it run "
        "torchrun, as docs/schedulers.md shows.",
        {"tasks": int(tasks), "world_size": setup.world_size},
    )
