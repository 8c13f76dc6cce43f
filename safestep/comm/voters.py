"""The ranks that decide together, and the two collectives through which they talk."""

from __future__ import annotations

import functools
import json
import math
import operator
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from safestep import job
from safestep.comm import json_gather, pairwise, routes
from safestep.errors import SetupError

# Up to this size gloo's own ring is short, and is not worth more sockets and threads.
_LONGEST_RING = 16

_size_of, _rank_in = operator.methodcaller("size"), operator.methodcaller("rank")
_name_of = operator.attrgetter("group_name")


class Voters:
    """The world, some process groups, or this process alone.

    Several groups are the dimensions of a device mesh, and stand for all of its ranks. Every
    member must make the same calls in the same order.
    """

    def __init__(self, *groups: Any, alone: bool = False) -> None:
        if any(isinstance(group, int) for group in groups):  # as new_group() gives to outsiders
            raise SetupError(f"safestep: rank {job.rank()} is not a member of the given group.")
        self._groups = [weakref.ref(group) for group in groups if group is not None]
        self._alone = alone

    @property
    def size(self) -> int:
        return math.prod(map(_size_of, self.process_groups()))

    @property
    def key(self) -> tuple[str, ...]:
        """Equal for equal voters, and the same on all of them."""
        return tuple(map(_name_of, self.process_groups()))

    @property
    def is_first(self) -> bool:
        return not any(map(_rank_in, self.process_groups()))

    @property
    def ranks(self) -> list[int]:
        """The members' global ranks, in the order of :meth:`all_gather_json`'s result."""
        own = job.rank()
        ranks = [own]
        for group in self.process_groups():
            # A mesh is a grid, so a step along one dimension is as long from any of its ranks.
            steps = [member - own for member in dist.get_process_group_ranks(group)]
            ranks = [rank + step for step in steps for rank in ranks]
        return ranks

    def all_reduce_sum(self, values: Tensor, device: torch.device | None = None) -> Any:
        """Sum a number or a vector over the ranks, and read the result. Overwrites ``values``.

        ``device`` is where this rank trains, in case ``values`` is on the CPU.
        """
        return self.all_reduce(values, device).tolist()

    def all_reduce(self, values: Tensor, device: torch.device | None = None) -> Tensor:
        """Like :meth:`all_reduce_sum`, but the sum stays on the device, and the host goes on."""
        for group in self.process_groups():
            values = _all_reduce(values, group, device)
        return values

    def all_gather_json(self, value: Any, device: torch.device | None = None) -> list[Any]:
        """Return each rank's ``value``. It travels as JSON, so nothing is unpickled.

        Ranks with equal values may share one object in the result, so do not change it.
        """
        values = [json.loads(json.dumps(value))]
        for group in self.process_groups():
            all_reduce = functools.partial(_all_reduce, group=group, hint=device)
            gathered = json_gather.all_gather_json(values, group.rank(), group.size(), all_reduce)
            values = [each for theirs in gathered for each in theirs]
        return values

    def process_groups(self) -> list[Any]:
        """Those with more than one rank. Do not keep them: a guard may outlive its groups."""
        world = None if self._alone else job.world_group()
        if world is None:
            return []
        if not self._groups:
            return [world] if world.size() > 1 else []
        groups = [reference() for reference in self._groups]
        return [group for group in groups if group is not None and group.size() > 1]


def _all_reduce(values: Tensor, group: Any, hint: torch.device | None) -> Tensor:
    route = routes.route_of(group)
    if route.device_type != "cpu":
        return _on_group(values.to(routes.accelerator_for(group, hint, values.device)), group)
    values = values.to("cpu")
    if not route.has_nccl:
        return _on_cpu(values, group)
    # One more number counts the ranks that do not use NCCL, so all move to it at the same call.
    stays = values.new_tensor([not routes.uses_nccl(group)])
    summed = _on_cpu(torch.cat([values.flatten(), stays]), group)
    if not summed[-1]:
        route.device_type = "cuda"
    return summed[:-1].view_as(values)


def _on_cpu(values: Tensor, group: Any) -> Tensor:
    if group.size() > _LONGEST_RING and routes.route_of(group).has_gloo:
        connection = pairwise.connection_of(group, "vote", functools.partial(_by_ring, group))
        if connection.channel:
            connection.channel.all_reduce(values, pairwise.timeout_for(group))
            return values
    return _on_group(values, group)


def _by_ring(group: Any, value: Any) -> list[Any]:
    all_reduce = functools.partial(_on_group, group=group)
    return json_gather.all_gather_json(value, group.rank(), group.size(), all_reduce)


def _on_group(values: Tensor, group: Any) -> Tensor:
    dist.all_reduce(values, group=group)
    return values


ALONE = Voters(alone=True)


def key_of(voters: Voters | None) -> tuple[str, ...] | None:
    return None if voters is None else voters.key
