"""The ranks that decide together, and the collectives through which they talk.

There are three: a sum of numbers, a gather of JSON values, and a count of flags on the CPU.
"""

from __future__ import annotations

import errno
import functools
import json
import math
import operator
import os
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from safestep import job
from safestep.comm import json_gather, pairwise, routes
from safestep.errors import SetupError
from safestep.events import Event, emit
from safestep.runtime import runtime

# Up to this size gloo's own ring is short, and is not worth more sockets and threads.
_LONGEST_RING = 16

_size_of, _rank_in = operator.methodcaller("size"), operator.methodcaller("rank")
_name_of = operator.attrgetter("group_name")


class Flags(NamedTuple):
    """One rank's yes or no to each question, or how many ranks said yes.

    Every count carries all of them, so ranks that come to it for different reasons still meet.
    """

    waits: int = 0  # is within its step, before a collective
    has_left: int = 0  # is past its step
    gave_up: int = 0  # and has no loss
    stops: int = 0
    saves: int = 0

    def pack(self, ranks: int) -> Tensor:
        """As the digits of one int64 where they fit: gloo takes twice as long to add up two."""
        places = _places_of_digits(ranks.bit_length())
        words = [0] * (places[-1][0] + 1)
        for flag, (word, shift) in zip(self, places, strict=True):
            words[word] += bool(flag) << shift
        return torch.tensor(words, dtype=torch.int64, device="cpu")

    @staticmethod
    def unpack(words: list[int], ranks: int) -> Flags:
        bits = ranks.bit_length()
        return Flags(*[(words[word] >> shift) % 2**bits for word, shift in _places_of_digits(bits)])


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
        self._device: torch.device | None = None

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
        total = self.all_reduce(values, device)
        return total.tolist() if total.is_cpu or self.size == 1 else read(total)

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

    def connect_on_cpu(self, device: torch.device) -> Voters:
        """Every voter must call this before its first sum on the CPU. It is a collective.

        ``device`` is where this rank trains.
        """
        self._device = device
        for group in self.process_groups():
            failure = self._connection_for_counts(group).failure
            if failure and group.rank() == 0:
                lacks_descriptors = os.strerror(errno.EMFILE) in failure
                fix = "Raising `ulimit -n`" if lacks_descriptors else "Setting GLOO_SOCKET_IFNAME"
                message = (
                    f"gloo could not connect the ranks ({failure}), so their sums on the CPU use "
                    f"the job's own group and wait for the device. {fix} may fix this."
                )
                emit(Event(message, once=True))
        return self

    def sum_on_cpu(self, values: Tensor) -> list[int]:
        """Sum a vector of int64 over the ranks, without waiting for the device. Overwrites it."""
        for group in self.process_groups():
            if channel := self._connection_for_counts(group).channel:
                channel.all_reduce(values, pairwise.timeout_for(group))
            else:
                values = _all_reduce(values, group, self._device).cpu()
        return values.tolist()

    def count(self, flags: Flags) -> Flags:
        """How many ranks have set each flag, by :meth:`sum_on_cpu`."""
        size = self.size
        return Flags.unpack(self.sum_on_cpu(flags.pack(size)), size)

    def tally(self, *flags: bool) -> list[int]:
        """A :meth:`count` of up to five flags of the caller's own. All ranks must mean the same."""
        return list(self.count(Flags(*flags))[: len(flags)])

    def _connection_for_counts(self, group: Any) -> pairwise.Connection:
        return pairwise.connection_of(
            group, "roll call", lambda value: Voters(group).all_gather_json(value, self._device)
        )

    def process_groups(self) -> list[Any]:
        """Those with more than one rank. Do not keep them: a guard may outlive its groups."""
        world = None if self._alone else job.world_group()
        if world is None:
            return []
        if not self._groups:
            return [world] if world.size() > 1 else []
        groups = []
        for reference in self._groups:
            if (group := reference()) is not None and group.size() > 1:
                groups.append(group)
        return groups


def read(total: Tensor) -> Any:
    """Read the result of an all_reduce. The watchdog then knows what a blocked host waits for."""
    runtime.status.reads_collective = True
    try:
        return total.tolist()
    finally:
        runtime.status.reads_collective = False


@functools.cache
def _places_of_digits(bits: int) -> list[tuple[int, int]]:
    """For each flag, the word that holds its count, and the shift."""
    digits = (divmod(index, 63 // bits) for index in range(len(Flags._fields)))
    return [(word, digit * bits) for word, digit in digits]


def _all_reduce(values: Tensor, group: Any, hint: torch.device | None) -> Tensor:
    route = routes.route_of(group)
    if route.device_type != "cpu":
        return _on_group(values.to(routes.accelerator_for(group, hint, values.device)), group)
    summed = values = values.to("cpu")
    if route.has_nccl:
        # One more number counts the ranks that do not use NCCL, so all move to it at the same call.
        summed = torch.cat([values.flatten(), values.new_tensor([not routes.uses_nccl(group)])])
    if route.has_gloo and group.size() > _LONGEST_RING and (channel := _channel_for_votes(group)):
        channel.all_reduce(summed, pairwise.timeout_for(group))
    else:
        runtime[pairwise.LastSum].view = summed.view(-1)
        _on_group(summed, group)
    if summed is values:
        return values
    if not summed[-1]:
        route.device_type = "cuda"
    return summed[:-1].view_as(values)


def _channel_for_votes(group: Any) -> pairwise.PairwiseChannel | None:
    return pairwise.connection_of(group, "vote", functools.partial(_by_ring, group)).channel


def _by_ring(group: Any, value: Any) -> list[Any]:
    all_reduce = functools.partial(_on_group, group=group)
    return json_gather.all_gather_json(value, group.rank(), group.size(), all_reduce)


def _on_group(values: Tensor, group: Any) -> Tensor:
    dist.all_reduce(values, group=group)
    return values


ALONE = Voters(alone=True)


def key_of(voters: Voters | None) -> tuple[str, ...] | None:
    return None if voters is None else voters.key
