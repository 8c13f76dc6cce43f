"""Groups made without a timeout, as DeepSpeed and device meshes make them."""

from __future__ import annotations

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import safestep
from safestep.cli.demos.stage import RANKS, Performance, say

TITLE = "Group timeouts, in a job that asked for 3600 s"
NEEDS = ()


def play() -> None:
    clone = dist.new_group(list(range(RANKS)))
    mesh = init_device_mesh("cpu", (RANKS, 1), mesh_dim_names=("data", "tensor"))
    timeouts = safestep.group_timeouts()  # only reads
    dist.barrier()
    if dist.get_rank() == 0:
        say(f"the world group: {timeouts['default']:.0f} s")
        say(f"a clone of it: {timeouts[clone.group_name]:.0f} s")
        say(f"a mesh's group: {timeouts[mesh.get_group('tensor').group_name]:.0f} s")


def summarize(performance: Performance) -> str:
    return "\n".join(performance.said()) or performance.output
