"""The verdict against a simulator that knows which schedules can finish."""

import os
import random
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safestep.watch.report import explain
from safestep.watch.rounds import Neighbours, identity_of, with_silent_ranks
from safestep.watch.snapshot import (
    DIED,
    FAILED,
    LEFT,
    Channel,
    Collective,
    Position,
    Snapshot,
    decode,
    encode,
    spans_of,
)
from safestep.watch.verdict import CYCLE, DEPARTURE, MISMATCH, WAIT, judge
from tests.watch.simulation import SYMMETRIC, random_job


def verdicts_along_the_way(job, rng):
    verdicts = []
    while runnable := job.runnable():
        job.advance(rng.choice(runnable))
        snapshots = {rank: job.snapshot(rank) for rank in range(job.world)}
        answering = {rank: each for rank, each in snapshots.items() if rng.random() < 0.8}
        verdicts += [judge(answering), judge(snapshots)]
    return verdicts


@pytest.mark.parametrize(
    "features",
    [
        (),
        ("threads", "stray call"),
        ("no recorder",),
        ("no recorder", "threads"),
        ("short ring", "threads"),
        ("graphs", "threads", "stray call"),
        ("graphs", "short ring"),
        ("unseen captures",),
    ],
    ids="+".join,
)
def test_no_schedule_that_can_finish_is_ever_called_a_deadlock(features):
    finishing = 0
    for seed in range(250):
        rng = random.Random(seed)
        job = random_job(rng, [*SYMMETRIC, "broadcast", "broadcast"], features)
        verdicts = verdicts_along_the_way(job, rng)
        if job.finished():
            finishing += 1
            assert not any(verdict and verdict.proven for verdict in verdicts), seed
    assert finishing > 80


@pytest.mark.parametrize("features", [(), ("nccl",)], ids=["gloo", "nccl"])
def test_every_schedule_of_symmetric_collectives_that_sticks_is_proven_to(features):
    kinds = set()
    for seed in range(250):
        rng = random.Random(seed)
        job = random_job(rng, SYMMETRIC, features)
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


def test_under_nccl_calls_that_are_pairing_well_outweigh_their_numbers():
    def ahead(first):
        calls = (Collective(first, "all_reduce", True), Collective(first + 1, "all_gather", True))
        return nccl(first - 1, 2, *calls, issued=first + 1)

    assert judge({0: ahead(1), 1: ahead(2)}).kind == WAIT


def test_a_broadcast_into_a_larger_buffer_may_just_wait_for_a_slow_rank():
    def gloo(rank, *calls):
        return Snapshot(rank, channels=(Channel("0", "gloo", ((0, 3, 1),), len(calls), calls),))

    root = gloo(0, Collective(1, "broadcast", True, nbytes=4))
    taker = gloo(1, Collective(1, "broadcast", False, nbytes=8))
    assert judge({0: root, 1: taker, 2: gloo(2)})[:2] == (WAIT, (2,))


@pytest.mark.parametrize(
    ("ending", "state", "kind"),
    [
        (LEFT, {"phase": "between steps"}, WAIT),
        (LEFT, {"phase": "backward"}, DEPARTURE),
        (LEFT, {"phase": "backward", "elsewhere": True}, WAIT),
        (FAILED, {"phase": "between steps"}, DEPARTURE),
    ],
)
def test_an_unknown_wait_on_nccl_needs_an_open_step_or_a_failure(ending, state, kind):
    waiter = nccl(0, 2, Collective(1, "all_reduce", True), **state)
    assert judge({0: waiter, 1: nccl(1, 2, issued=0, ending=ending)}).kind == kind


def test_a_ranks_answer_wins_over_a_neighbour_that_believes_it_dead():
    waiter = nccl(0, 2, Collective(1, "all_reduce", True), neighbours=((1, DIED),), phase="vote")
    at_work = nccl(1, 2, issued=0)
    assert judge(with_silent_ranks({0: waiter, 1: at_work}, {}, [])).kind == WAIT
    assert judge(with_silent_ranks({0: waiter}, {1: at_work}, [])).kind == DEPARTURE
    left = at_work._replace(ending=LEFT)
    assert with_silent_ranks({0: waiter, 1: left}, {}, [])[1] == left


def test_a_neighbour_is_missed_only_if_its_process_was_once_seen():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        neighbours = Neighbours(1, 3)
        # A clone of this host has the same boot id, and its pids mean nothing here.
        on_a_clone = identity_of(0, os.getpid())._replace(pid=process.pid)
        neighbours.note({0: on_a_clone, 2: identity_of(2, process.pid)})
        assert neighbours.look() == ()
    assert neighbours.look() == ((2, DIED),)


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
    "data", [b"", b"\x80\x04K\x01.", b"[1,[0]]", b"[2,[]]", b'[2,["x"]]', b"7"]
)
def test_what_is_no_snapshot_is_ignored(data):
    assert decode(data) is None
