"""The sides of a deadlock: groups of ranks that are in the same state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from safestep.job import describe_ranks
from safestep.text import list_some
from safestep.watch.snapshot import (
    LEFT,
    LIBRARY,
    METRICS,
    SCRIPT,
    Channel,
    Collective,
    Evidence,
    Origin,
    Passes,
    Replica,
    Runs,
    Snapshot,
)
from safestep.watch.verdict import MISMATCH, Verdict


class Advice(NamedTuple):
    """A cause and then its fix, or facts alone."""

    sentences: list[str]
    # The ranks to look at, if the evidence knows better than the verdict.
    suspects: Sequence[int] = ()


@dataclass(eq=False)
class Side:
    ranks: list[int]
    # Of its first rank.
    snapshot: Snapshot
    channel: Channel | None
    call: Collective | None
    origin: Origin
    # The model's copy on any rank that sent its names, by digest.
    named: Mapping[int, Replica]
    world_size: int

    @property
    def who(self) -> str:
        return describe_ranks(self.ranks, most_spans=3)

    @property
    def evidence(self) -> Evidence:
        return self.snapshot.evidence

    @property
    def passes(self) -> Passes:
        return self.snapshot.evidence.passes

    @property
    def has_left(self) -> bool:
        return self.snapshot.ending == LEFT

    def is_in(self, activity: str) -> bool:
        return activity in self.snapshot.position.activities

    def verb(self, singular: str, plural: str) -> str:
        """The side as a sentence's subject, with its verb."""
        return f"{self.who} {singular if len(self.ranks) == 1 else plural}"

    @property
    def has_gone_on(self) -> bool:
        """Whether its host may be past the code that issued its collective, as is usual on NCCL."""
        if self.channel is None or self.call is None:
            return False
        if self.channel.backend == "gloo":
            return not self.call.pending and not self.snapshot.ending
        return self.call.number != self.channel.issued

    def origins(self) -> dict[int, Origin]:
        """Of its collective and of those just before it in the same group, by number."""
        return {
            number: origin
            for index, number, origin in self.evidence.origins
            if self.call and number <= self.call.number
            if self.snapshot.channels[index] is self.channel
        }


def call_of(snapshot: Snapshot, verdict: Verdict) -> tuple[Channel, Collective] | None:
    """The collective that the verdict is about, or else the one that this rank waits in."""
    if verdict.kind == MISMATCH and verdict.channel is not None:
        for channel in snapshot.channels:
            for call in channel.recent:
                if call.number == verdict.number and channel.key == verdict.channel.key:
                    return channel, call
    pending = snapshot.pending()
    blocking = {(snapshot.channels[index].key, number) for index, number in snapshot.blocked_on}
    pending.sort(key=lambda each: (each[0].key, each[1].number) not in blocking)
    return pending[0] if pending else None


def origin_of(snapshot: Snapshot, channel: Channel, call: Collective) -> Origin:
    for index, number, origin in snapshot.evidence.origins:
        if number == call.number and snapshot.channels[index] is channel:
            return origin
    return Origin()


def sides_of(verdict: Verdict, snapshots: Mapping[int, Snapshot], world_size: int) -> list[Side]:
    """Largest first. Leaves out ranks that are at work, or wait only as a consequence."""
    replicas = [replica for each in snapshots.values() for replica in each.evidence.replicas]
    fullest_last = sorted(replicas, key=lambda replica: len(replica.forward_order))
    named = {replica.digest: replica for replica in fullest_last if replica.module_names}
    sides: dict[Any, Side] = {}
    for rank, snapshot in sorted(snapshots.items()):
        channel, call = call_of(snapshot, verdict) or (None, None)
        if verdict.kind == MISMATCH and verdict.channel is not None:
            if channel is None or channel.key != verdict.channel.key:
                continue
        elif not (call or snapshot.ending):
            continue
        origin = origin_of(snapshot, channel, call) if channel and call else Origin()
        issued = channel and channel.key, call and (call.operation, call.tensors)
        key = issued, origin, snapshot.ending, _state(snapshot.evidence)
        side = Side([], snapshot, channel, call, origin, named, world_size)
        sides.setdefault(key, side).ranks.append(rank)
    return sorted(sides.values(), key=lambda side: -len(side.ranks))


def _state(evidence: Evidence) -> Any:
    counts = tuple((each.gradients, each.forward_calls) for each in evidence.replicas)
    return evidence.passes, counts, evidence.signal, evidence.gave_zero_loss


def same_models(one: Side, other: Side) -> Iterator[tuple[Replica, Replica, Replica]]:
    """Each model that both sides have: one's copy, the other's, and one that has the names."""
    digests = [each.digest for each in one.evidence.replicas]
    for own in one.evidence.replicas:
        # Of two equal models, such as a policy and its reference, nothing says which is which.
        if digests.count(own.digest) == 1 and own.digest in one.named:
            for theirs in other.evidence.replicas:
                if theirs.digest == own.digest:
                    yield own, theirs, one.named[own.digest]


def expand(runs: Runs) -> list[int]:
    return [value for value, times in runs for _ in range(times)]


def some_of(names: Sequence[str]) -> str:
    return list_some([f"`{name}`" for name in names], most=3)


def differ_by_a_pass(one: Side, other: Side) -> bool:
    """Whether they have run the model a different number of times."""
    own, theirs = one.passes, other.passes
    if not own.forward and not theirs.forward and own.backward != theirs.backward:
        return True  # no guard counts this model's forward passes
    return one.has_left or other.has_left or own[:2] != theirs[:2]


def wrong_pair(one: Side, other: Side) -> int | None:
    """The number at which two unrelated calls met, which had the same size by chance."""
    if one.channel is None or other.channel is None or one.channel.key != other.channel.key:
        return None
    own, theirs = one.origins(), other.origins()
    for number in sorted(own.keys() & theirs.keys()):
        kinds = {own[number].kind, theirs[number].kind}
        # Lightning begins its reductions with a barrier, which pairs with any other of its own.
        is_odd = len(kinds) > 1 and kinds & {SCRIPT, LIBRARY} and kinds != {LIBRARY, METRICS}
        if one.call and number < one.call.number and is_odd:
            return number
    return None
