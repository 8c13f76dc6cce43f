"""The verdict against a simulator that knows which schedules can finish."""

import random
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safestep.watch.hangs.explain import explain
from safestep.watch.hangs.snapshot import (
    LEFT,
    Channel,
    Collective,
    Position,
    Snapshot,
    decode,
    encode,
    spans_of,
)
from safestep.watch.hangs.verdict import CYCLE, MISMATCH, WAIT, judge

SYMMETRIC = ["all_reduce", "all_gather", "barrier"]


@dataclass(frozen=True)
class Call:
    group: int
    operation: str
    nbytes: int
    asynchronous: bool


WAIT_FOR_ALL = "wait"


class Simulation:
    """Ranks run their programs in any order. Their collectives finish as early as they could."""

    def __init__(self, groups, programs):
        self.groups, self.programs = groups, programs
        self.next = [0] * len(programs)
        self.issued = [[[] for _ in groups] for _ in programs]
        self.blocking = [[] for _ in programs]

    def is_done(self, rank, group, index):
        members, call = self.groups[group], self.issued[rank][group][index]
        peers = {
            r: self.issued[r][group][index] for r in members if len(self.issued[r][group]) > index
        }
        if any((c.operation, c.nbytes) != (call.operation, call.nbytes) for c in peers.values()):
            return False
        if call.operation == "broadcast":  # the root needs one taker, and a taker only the root
            return members[0] in peers and len(peers) >= min(2, len(members))
        return len(peers) == len(members)

    def pending(self, rank):
        return [
            (group, index)
            for group, calls in enumerate(self.issued[rank])
            for index in range(len(calls))
            if not self.is_done(rank, group, index)
        ]

    def blocked_on(self, rank):
        return [each for each in self.blocking[rank] if not self.is_done(rank, *each)]

    def runnable(self):
        return [
            rank
            for rank, program in enumerate(self.programs)
            if self.next[rank] < len(program) and not self.blocked_on(rank)
        ]

    def advance(self, rank):
        call = self.programs[rank][self.next[rank]]
        self.next[rank] += 1
        if call == WAIT_FOR_ALL:
            self.blocking[rank] = self.pending(rank)
        else:
            calls = self.issued[rank][call.group]
            calls.append(call)
            self.blocking[rank] = [] if call.asynchronous else [(call.group, len(calls) - 1)]

    def finished(self):
        return not self.runnable() and not any(map(self.pending, range(len(self.programs))))

    def snapshot(self, rank):
        own = [group for group, members in enumerate(self.groups) if rank in members]
        channels = [
            Channel(
                str(group),
                "gloo",
                spans_of(self.groups[group]),
                issued=len(self.issued[rank][group]),
                recent=tuple(
                    Collective(i + 1, c.operation, not self.is_done(rank, group, i), "", c.nbytes)
                    for i, c in enumerate(self.issued[rank][group])
                ),
            )
            for group in own
        ]
        # A wait shows only that the rank sleeps, not which of its collectives it sleeps on.
        blocked = [(own.index(group), index + 1) for group, index in self.blocked_on(rank)]
        left = self.next[rank] == len(self.programs[rank]) and not blocked
        return Snapshot(
            rank, channels=tuple(channels), blocked_on=tuple(blocked), ending=LEFT * left
        )


def random_job(rng, operations):
    """A sound schedule, with a few mistakes that may or may not be fatal."""
    world = rng.randint(2, 5)
    groups = [list(range(world))]
    groups += [sorted(rng.sample(range(world), rng.randint(2, world))) for _ in range(2)]
    programs = [[] for _ in range(world)]
    for _ in range(rng.randint(1, 6)):
        group, operation = rng.randrange(3), rng.choice(operations)
        for rank in groups[group]:
            programs[rank].append(Call(group, operation, 4, rng.random() < 0.3))
    for _ in range(rng.randint(0, 3)):
        program = rng.choice(programs)
        if len(program) < 2:
            continue
        index, mistake = rng.randrange(len(program) - 1), rng.random()
        if mistake < 0.7:
            program[index : index + 2] = reversed(program[index : index + 2])
        elif mistake < 0.85:
            del program[index]
        else:
            program[index] = Call(program[index].group, program[index].operation, 8, False)
    return Simulation(groups, [[*program, WAIT_FOR_ALL] for program in programs])


def verdicts_along_the_way(job, rng):
    verdicts = []
    while runnable := job.runnable():
        job.advance(rng.choice(runnable))
        snapshots = {rank: job.snapshot(rank) for rank in range(len(job.programs))}
        answering = {rank: each for rank, each in snapshots.items() if rng.random() < 0.8}
        verdicts += [judge(answering), judge(snapshots)]
    return verdicts


def test_no_schedule_that_can_finish_is_ever_called_a_deadlock():
    finishing = 0
    for seed in range(1500):
        rng = random.Random(seed)
        job = random_job(rng, [*SYMMETRIC, "broadcast", "broadcast"])
        verdicts = verdicts_along_the_way(job, rng)
        if job.finished():
            finishing += 1
            assert not any(verdict and verdict.proven for verdict in verdicts), seed
    assert finishing > 500


def test_every_schedule_of_symmetric_collectives_that_sticks_is_proven_to():
    kinds = set()
    for seed in range(700):
        rng = random.Random(seed)
        job = random_job(rng, SYMMETRIC)
        verdict = verdicts_along_the_way(job, rng)[-1]
        if not job.finished():
            assert verdict.proven, seed
            kinds.add(verdict.kind)
    assert kinds == {"mismatch", "cycle", "departure"}


def nccl(rank, world, *calls, group="default", issued=1, **fields):
    channel = Channel(group, "nccl", ((0, world, 1),), issued, calls)
    return Snapshot(rank, channels=(channel,), **fields)


def test_a_mismatch_needs_no_blocked_host():
    ranks = {
        rank: nccl(rank, 3, Collective(1, "all_gather", True, nbytes=8 if rank == 1 else 4))
        for rank in range(3)
    }
    assert judge(ranks)[:2] == (MISMATCH, (1,))


@pytest.mark.parametrize("other", ["barrier", "coalesced"])
def test_what_may_pair_under_nccl_is_no_mismatch(other):
    ranks = {
        0: nccl(0, 3, Collective(1, "all_reduce", True, nbytes=4)),
        1: nccl(1, 3, Collective(1, other, True)),
        2: nccl(2, 3, issued=0),
    }
    assert judge(ranks)[:2] == (WAIT, (2,))


@pytest.mark.parametrize(("blocked", "kind"), [(True, CYCLE), (False, WAIT)])
def test_crossed_groups_are_a_cycle_only_if_the_hosts_are_blocked(blocked, kind):
    def crossed(rank):
        channels = tuple(
            Channel(str(g), "nccl", spans_of([0, 1]), int(g == rank), calls if g == rank else ())
            for g in range(2)
        )
        return Snapshot(rank, channels=channels, blocked_on=((rank, 1),) if blocked else ())

    calls = (Collective(1, "all_reduce", True),)
    assert judge({0: crossed(0), 1: crossed(1)}).kind == kind


def test_a_report_on_thousands_of_ranks_fits_a_screen_and_keeps_the_culprit():
    world = 4096
    ranks = {
        rank: nccl(
            rank,
            world,
            Collective(1, "barrier" if rank != 4000 else "broadcast", True),
            position=Position(f"train.py:{rank % 50} in main"),
        )
        for rank in range(world)
        if rank % 97
    }
    report = explain(judge(ranks), ranks, world)
    assert report.ranks == [4000]
    assert "  rank 4000  " in report.message
    assert len(report.message.splitlines()) <= 15
    assert max(map(len, report.message.splitlines())) <= 100


@settings(max_examples=200)
@given(st.sets(st.integers(0, 40)))
def test_members_survive_the_trip(members):
    sent = Snapshot(3, channels=(Channel("1", "gloo", spans_of(members), 0),), step=7)
    assert decode(encode(sent)) == sent
    assert sent.channels[0].ranks() == sorted(members)


def test_regular_groups_take_the_same_room_at_any_size():
    assert spans_of(range(3, 10240, 8)) == ((3, 10236, 8),)


@pytest.mark.parametrize(
    "data", [b"", b"\x80\x04K\x01.", b"[2,[0]]", b"[1,[]]", b'[1,["x"]]', b"7"]
)
def test_what_is_no_snapshot_is_ignored(data):
    assert decode(data) is None
