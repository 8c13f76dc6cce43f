"""A way for the ranks to add up a few numbers on the CPU, without waiting for the device."""

from __future__ import annotations

import weakref
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from safestep import job
from safestep.incidents import warn_once
from safestep.step.voters import Voters

# The ranks have just met, so a longer wait means that gloo cannot reach them.
_CONNECT_TIMEOUT = timedelta(seconds=120)

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Channel(Protocol):
    @property
    def size(self) -> int: ...

    def all_reduce_sum(self, values: Tensor) -> list[int]:
        """Sum a vector of int64 on the CPU over the ranks. Overwrites ``values``."""


def side_channel(voters: Voters, device: torch.device) -> Channel:
    """Every voter must call this. The first call is a collective, and connects them."""
    if voters.size == 1:
        return voters
    if dist.group.WORLD not in _side_groups:
        _side_groups[dist.group.WORLD] = _connect(voters, device)
    return Voters(_side_groups[dist.group.WORLD])


def _connect(voters: Voters, device: torch.device) -> Any:
    # A trial first: the real group needs the job's timeout, and old gloo cannot change its own.
    failure = None
    try:
        trial = dist.new_group(backend="gloo", timeout=_CONNECT_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        failure = str(error)[:200]
    if failure := next(filter(None, voters.all_gather_json(failure, device)), None):
        if job.rank() == 0:
            warn_once(
                f"gloo could not connect the ranks ({failure}), so roll calls use the default "
                "group and wait for the device. Setting GLOO_SOCKET_IFNAME may mend this."
            )
        return None
    dist.destroy_process_group(trial)
    return dist.new_group(backend="gloo")
