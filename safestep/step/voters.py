"""The ranks that decide together, and the two collectives through which they talk."""

from __future__ import annotations

import json
import math
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from safestep import job
from safestep.errors import SetupError

_CPU = torch.device("cpu")
_device_types: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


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
        return math.prod(group.size() for group in self._process_groups())

    @property
    def is_first(self) -> bool:
        return all(group.rank() == 0 for group in self._process_groups())

    @property
    def ranks(self) -> list[int]:
        """The members' global ranks, in the order of :meth:`all_gather_json`'s result."""
        own = job.rank()
        ranks = [own]
        for group in self._process_groups():
            # A mesh is a grid, so a step along one dimension is as long from any of its ranks.
            steps = [member - own for member in dist.get_process_group_ranks(group)]
            ranks = [rank + step for step in steps for rank in ranks]
        return ranks

    def all_reduce_sum(self, values: Tensor, device: torch.device | None = None) -> Any:
        """Sum a number or a vector over the ranks, and read the result. Overwrites ``values``."""
        for group in self._process_groups():
            values = values.to(_device_for(group, device or values.device))
            dist.all_reduce(values, group=group)
        return values.tolist()

    def all_gather_json(self, value: Any, device: torch.device | None = None) -> list[Any]:
        """Return each rank's ``value``. It travels as JSON, so nothing is unpickled."""
        values = [json.loads(json.dumps(value))]
        for group in self._process_groups():
            values = [each for theirs in _all_gather(values, group, device) for each in theirs]
        return values

    def _process_groups(self) -> list[Any]:
        # Read at each use: a guard may be older than the world group, or outlive it.
        world = None if self._alone else job.world_group()
        if world is None:
            return []
        groups = [reference() for reference in self._groups] or [world]
        return [group for group in groups if group is not None and group.size() > 1]


def _all_gather(value: Any, group: Any, preferred: torch.device | None) -> list[Any]:
    text = json.dumps(value).encode()
    device = _device_for(group, preferred)
    longest = torch.tensor([len(text)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group=group)
    padded = bytearray(text.ljust(int(longest)))
    mine = torch.frombuffer(padded, dtype=torch.uint8).to(device)
    rows = mine.new_empty(group.size(), len(padded))
    dist.all_gather(list(rows.unbind()), mine, group=group)
    return [json.loads(bytes(row)) for row in rows.tolist()]


def _device_for(group: Any, preferred: torch.device | None) -> torch.device:
    # The group alone picks the device type. If tensors did, ranks could pick different backends
    # of one group and wait for each other forever.
    types = _device_types.get(group)
    if types is None:
        types = _device_types[group] = [device.type for device in group._device_types]
    if "cpu" in types or not types:
        return _CPU
    if preferred is not None and preferred.type in types:
        return preferred
    return torch.device(types[0], getattr(torch, types[0]).current_device())


ALONE = Voters(alone=True)
