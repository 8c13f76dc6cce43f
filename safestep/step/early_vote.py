"""A vote that begins where all voters provably are, and is read at ``optimizer.step()``.

In a hand-written loop without ``protect``, a rank may leave ``step()`` out, so no collective may
wait there. The all_reduce runs at the end of the backward pass instead. If it shows a fault, the
ranks use the store to find out whether all of them have called ``step()``. Only then do they
exchange reports.
"""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from safestep import job
from safestep.comm import timeouts
from safestep.comm.voters import Voters
from safestep.step.owners import owners

_FIRST_PATIENCE_S, _LEAST_PATIENCE_S = 5.0, 0.005
_ALL, _SOME = b"all", b"some"


@dataclass
class _MeetingPoint:
    """What one set of voters keeps from vote to vote."""

    # Random, because a store may outlive a restart of the job.
    name: str
    patience_s: float
    votes: int = 0
    # The keys that this rank has made, each with the number of its vote.
    keys: list[tuple[int, str]] = field(default_factory=list)


class EarlyVote:
    def __init__(self, voters: Voters, ballot: Tensor, device: torch.device) -> None:
        """Every voter must call this."""
        self.voters = voters
        self._point = _meeting_point(voters, device)
        self._point.votes += 1
        self._number = self._point.votes
        self.total = voters.all_reduce(ballot, device)
        # How many calls of step() have read it, as each optimizer's does.
        self.steps = 0

    def have_all_called_step(self) -> bool:
        """Wait a while for the other voters. All that ask get the same answer, however late."""
        backend, store = job.c10d_world().pg_map[job.world_group()]
        if backend == "fake":  # which is one process posing as many
            return True
        point, key = self._point, f"safestep/step/{self._point.name}/{self._number}/{self.steps}"
        arrivals = store.add(f"{key}/count", 1)
        if arrivals == 1:
            self._delete_old_keys(store)
            point.keys.append((self._number, key))
        is_last = arrivals == self.voters.size
        start = time.monotonic()
        while not (is_last or store.check([key])):
            if (waited := time.monotonic() - start) > point.patience_s:
                break
            time.sleep(min(0.1, 0.0005 + waited / 8))
        if store.compare_set(key, "", _ALL if is_last else _SOME) == _ALL:
            return True
        # Ranks that step apart will do so again, and must not be slowed down each time.
        point.patience_s = max(_LEAST_PATIENCE_S, point.patience_s / 16)
        return False

    def _delete_old_keys(self, store: Any) -> None:
        """Every voter has joined this vote, so none still needs the keys of an earlier one."""
        keys = self._point.keys
        while keys and keys[0][0] < self._number:
            _, key = keys.pop(0)
            store.delete_key(key)
            store.delete_key(f"{key}/count")


def _meeting_point(voters: Voters, device: torch.device) -> _MeetingPoint:
    group = voters.process_groups()[0]
    known = owners.meeting_points.get(group) or {}
    if voters.key not in known:
        name = voters.all_gather_json(os.urandom(8).hex(), device)[0]
        # A rank that has left step() out may be waiting in a collective of the script's.
        timeout = timeouts.timeout_of(group)
        patience_s = min(_FIRST_PATIENCE_S, timeout.total_seconds() / 4 if timeout else math.inf)
        known = owners.meeting_points[group] = {
            **known,
            voters.key: _MeetingPoint(name, patience_s),
        }
    return known[voters.key]
