"""The ranks that decide together, and the two ways in which they talk."""

from __future__ import annotations

import json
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
    """A process group, or this process alone. Every member must make the same calls in order."""

    def __init__(self, group: Any = None, *, alone: bool = False) -> None:
        if isinstance(group, int):  # what new_group() gives the ranks that it leaves out
            raise SetupError(f"safestep: rank {job.rank()} is not a member of the given group.")
        self._group = group
        self._alone = alone

    @property
    def size(self) -> int:
        group = self._process_group()
        return 1 if group is None else group.size()

    @property
    def is_first(self) -> bool:
        group = self._process_group()
        return group is None or group.rank() == 0

    def add_up(self, values: Tensor) -> Any:
        """Sum a number or a vector over the ranks: one all_reduce, one read. Overwrites it."""
        group = self._process_group()
        if group is not None and group.size() > 1:
            values = values.to(_device_for(group, values.device))
            dist.all_reduce(values, group=group)
        return values.tolist()

    def gather(self, value: Any, device: torch.device | None = None) -> list[Any]:
        """Return each rank's ``value``. It travels as JSON, so nothing is unpickled."""
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        device = _device_for(self._process_group(), device)
        longest = torch.tensor([len(text)], device=device)
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self._group)
        padded = bytearray(text.ljust(int(longest)))
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(device)
        rows = mine.new_empty(self.size, len(padded))
        dist.all_gather(list(rows.unbind()), mine, group=self._group)
        return [json.loads(bytes(row)) for row in rows.tolist()]

    def _process_group(self) -> Any:
        # Read at each use: a guard may be older than the world group.
        world = None if self._alone else job.world_group()
        return world and (self._group or world)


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
