"""Parameters that ranks hold in shards: both versions of FSDP, and tensor parallelism."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from safestep.backends.ddp import collectives_of
from safestep.comm.voters import Voters
from safestep.step.names import is_a
from safestep.step.plan import Layout


class _ShardedLayout(Layout):
    is_sharded = True

    def count_collectives(self) -> list[int]:
        return list(map(collectives_of, self.voters.process_groups() if self.voters else ()))


class FlatParameterLayout(_ShardedLayout):
    name = "FSDP1"
    moves_gradients = True

    def __init__(self, wrapper: Any) -> None:
        self.voters = Voters(wrapper.process_group, getattr(wrapper, "_inter_node_pg", None))


class MeshLayout(_ShardedLayout):
    def __init__(self, parameters: list[Any], is_fsdp: bool) -> None:
        self.name = "FSDP2" if is_fsdp else "DTensor"
        mesh = max((each.device_mesh for each in parameters), key=lambda each: each.size())
        self.voters = Voters(*(mesh.get_group(dimension) for dimension in range(mesh.ndim)))


def is_distributed_tensor(parameter: Tensor) -> bool:
    return type(parameter) is not nn.Parameter and hasattr(parameter, "device_mesh")


def uses_fsdp(model: nn.Module) -> bool:
    return any(is_a(each, "FSDPModule", "FullyShardedDataParallel") for each in model.modules())


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward pass gathers parameters, as under FSDP and ZeRO-3."""
    return uses_fsdp(model) or any(hasattr(each, "ds_id") for each in model.parameters())
