"""A vote that begins where all voters provably are, and is read at ``optimizer.step()``.

In a hand-written loop without ``protect``, a rank may leave ``step()`` out, so no collective may
wait there. The all_reduce runs at the end of the backward pass instead. If it shows a fault, the
ranks use the store to find out whether all of them have called ``step()``. Only then do they
exchange reports.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field

import torch
from torch import Tensor

from safestep.comm import timeouts
from safestep.comm.store import Agreement, has_peers
from safestep.comm.voters import Voters
from safestep.runtime import runtime
from safestep.step.weak import ByIdentity

_LEAST_PATIENCE_S = 0.005


@dataclass
class MeetingPoint:
    """What one set of voters keeps from vote to vote."""

    # That of the voters.
    key: tuple[str, ...]
    # Random, because a store may outlive a restart of the job.
    name: str
    patience_s: float
    votes: int = 0
    # Those that this rank was the first to join, each with the number of its vote.
    agreements: list[tuple[int, Agreement]] = field(default_factory=list)


class _MeetingPoints(ByIdentity[dict[object, MeetingPoint]]):
    """By a process group, and then by the key of the voters whose first group it is."""


class EarlyVote:
    def __init__(
        self, voters: Voters, point: MeetingPoint, ballot: Tensor, device: torch.device
    ) -> None:
        """Every voter must call this."""
        self.voters, self.point = voters, point
        self._number = point.votes = point.votes + 1
        self.total = voters.all_reduce(ballot, device)
        # How many calls of step() have read it, as each optimizer's does.
        self.steps = 0

    def have_all_called_step(self) -> bool:
        """Wait a while for the other voters. All that ask get the same answer, however late."""
        if not has_peers():
            return True
        point = self.point
        agreement = Agreement(f"step/{point.name}/{self._number}/{self.steps}", self.voters.ranks)
        agreement.join()
        if agreement.place == 1:
            # Every voter has joined this vote, so none still needs the keys of an earlier one.
            while point.agreements and point.agreements[0][0] < self._number:
                point.agreements.pop(0)[1].delete()
            point.agreements.append((self._number, agreement))
        if agreement.decision(point.patience_s):
            return True
        # Ranks that step apart will do so again, and must not be slowed down each time.
        point.patience_s = max(_LEAST_PATIENCE_S, point.patience_s / 16)
        return False


def meeting_point(voters: Voters, device: torch.device) -> MeetingPoint | None:
    """``None`` for one rank. The first call for these voters is a collective."""
    if not (key := voters.key):
        return None
    group = voters.process_groups()[0]
    known = runtime[_MeetingPoints].by_id.get(id(group)) or {}
    if key not in known:
        name = voters.all_gather_json(os.urandom(8).hex(), device)[0]
        # A rank that has left step() out may be waiting in a collective of the script's.
        timeout = timeouts.timeout_of(group)
        longest_s = timeout.total_seconds() / 4 if timeout else math.inf
        point = MeetingPoint(key, name, min(runtime.timing.step_arrival_s, longest_s))
        known = runtime[_MeetingPoints][group] = {**known, key: point}
    return known[key]
