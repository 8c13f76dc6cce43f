"""A way for the ranks to add up a few numbers on the CPU, without waiting for the device."""

from __future__ import annotations

import errno
import os
from typing import Any, Protocol

import torch
from torch import Tensor

from safestep.comm import pairwise
from safestep.comm.voters import Voters
from safestep.log import warn_once


class Channel(Protocol):
    @property
    def size(self) -> int: ...

    def all_reduce_sum(self, values: Tensor) -> list[int]:
        """Sum a vector of int64 on the CPU over the ranks. Overwrites ``values``."""


def side_channel(voters: Voters, device: torch.device) -> Channel:
    """Every voter must call this. The first call is a collective, and connects them."""
    channel = _SideChannel(voters, device)
    for group in voters.process_groups():
        failure = channel.connection_of(group).failure
        if failure and group.rank() == 0:
            lacks_descriptors = os.strerror(errno.EMFILE) in failure
            fix = "Raising `ulimit -n`" if lacks_descriptors else "Setting GLOO_SOCKET_IFNAME"
            warn_once(
                f"gloo could not connect the ranks ({failure}), so roll calls use the job's own "
                f"group and wait for the device. {fix} may fix this."
            )
    return channel


class _SideChannel:
    """Looks its connections up at each use, so that they end with their process groups."""

    def __init__(self, voters: Voters, device: torch.device) -> None:
        self._voters = voters
        self._device = device

    @property
    def size(self) -> int:
        return self._voters.size

    def all_reduce_sum(self, values: Tensor) -> list[int]:
        for group in self._voters.process_groups():
            if channel := self.connection_of(group).channel:
                channel.all_reduce(values, pairwise.timeout_for(group))
            else:
                values = values.new_tensor(Voters(group).all_reduce_sum(values, self._device))
        return values.tolist()

    def connection_of(self, group: Any) -> pairwise.Connection:
        return pairwise.connection_of(
            group, "roll call", lambda value: Voters(group).all_gather_json(value, self._device)
        )
