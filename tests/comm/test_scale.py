"""Our control traffic in large jobs: sockets, hops, bytes, and the back end that it takes."""

import contextlib
import functools
import gc
import json
import os
import random
import resource
import time
import types
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import safestep
from benchmarks.scale import gather_in_one_process, run_exchanges
from safestep.comm import pairwise, voters
from safestep.comm.voters import Flags, Voters
from safestep.runtime import runtime
from tests.harness import run_job, run_ranks
from tests.watch.support import only_report, place, row, run_watched

CPU = torch.device("cpu")


def descriptors():
    return psutil.Process().num_fds()


def connections():
    """The remote port of each open TCP connection."""
    found = psutil.Process().net_connections("tcp")
    return [each.raddr.port for each in found if each.status == psutil.CONN_ESTABLISHED]


@contextlib.contextmanager
def descriptors_left(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The limit is on a descriptor's number, and the lowest free numbers are given out first.
    free = [os.dup(1) for _ in range(count + 1)]
    for each in free:
        os.close(each)
    resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def roll_call(*values):
    return Voters().connect_on_cpu(CPU).sum_on_cpu(torch.tensor(values))


@pytest.mark.parametrize("size", [*range(2, 20), 1000, 1024, 1025])
def test_the_exchanges_give_every_member_the_whole_sum_in_logarithmic_steps(size):
    sums, in_series = run_exchanges([2**member for member in range(size)])
    assert sums == [2**size - 1] * size
    assert in_series <= size.bit_length() + 1
    for member in range(size):
        assert len({each.partner for each in pairwise.exchanges_of(member, size)}) <= (
            size.bit_length()
        )


def test_two_ranks_make_one_exchange():
    assert [len(pairwise.exchanges_of(member, 2)) for member in (0, 1)] == [1, 1]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=60)
@given(st.lists(VALUES, min_size=1, max_size=4), st.lists(st.integers(0, 3), min_size=2))
def test_a_gather_returns_each_members_value(choices, picks):
    values = [choices[pick % len(choices)] for pick in picks]
    # As text, in which 1, 1.0 and True differ.
    assert json.dumps(gather_in_one_process(values).values) == json.dumps(values)


def test_a_long_value_is_not_padded_and_equal_values_travel_once():
    headers = gather_in_one_process(["same" * 10_000] * 64).sizes
    assert headers == [64 * 24]
    sizes = gather_in_one_process(["x" * 55_000, *["y" * 5_000] * 63]).sizes
    assert sizes[0] == 64 * 24 and 60_000 < sizes[1] < 60_020


def train_under_a_low_limit():
    rank, before = dist.get_rank(), connections()
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    dist.barrier()
    safestep.protect(model, optimizer, policy=safestep.Policy(watchdog="off"))
    counts = []
    # A gloo group of all ranks needs 9: a socket for each peer, a listener and a poller.
    with descriptors_left(8):
        for step in range(3):
            counts += roll_call(int(rank >= step))
            inputs = torch.full((1, 2), torch.nan if (step, rank) == (1, 5) else 1.0)
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    after, store = connections(), int(os.environ["MASTER_PORT"])
    dist.barrier()
    is_finite = bool(model.module.weight.isfinite().all())
    return counts, is_finite, len(after) - len(before), after.count(store) - before.count(store)


def test_eight_ranks_call_the_roll_and_skip_a_step_under_a_low_limit_on_descriptors():
    job = run_job(train_under_a_low_limit, world=8, deadline_s=240)
    assert job.results == [([8, 7, 6], True, 3, 0)] * 8, job.output
    assert job.output.count("safestep: skipped") == 1
    assert "could not connect" not in job.output


def vote_and_gather_over_pairs():
    voters._LONGEST_RING = 2
    rank, everyone = dist.get_rank(), Voters()
    everyone.all_reduce_sum(torch.zeros(()))
    issued = dist.group.WORLD._get_sequence_number_for_group()
    with torch.inference_mode():
        results = (
            everyone.all_reduce_sum(torch.tensor([random.Random(rank).random(), rank])),
            everyone.all_reduce_sum(torch.tensor(torch.inf if rank == 4 else 0.0)),
            everyone.all_gather_json({"é": "\ud800" * rank}),
            roll_call(1, rank),
        )
    assert dist.group.WORLD._get_sequence_number_for_group() == issued
    return results


def test_a_large_gloo_group_votes_over_pairs_and_all_ranks_get_the_same_bits():
    first, *others = run_ranks(vote_and_gather_over_pairs, world=5)
    total = pytest.approx(sum(random.Random(rank).random() for rank in range(5)))
    assert first == ([total, 10], torch.inf, [{"é": "\ud800" * n} for n in range(5)], [5, 10])
    assert others == [first] * 4


def talk_in_parts_of_a_mesh():
    rank = dist.get_rank()
    row = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    column = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    totals = []
    for some in (Voters(row), Voters(column), Voters(column, row)):
        assert some.all_gather_json(rank) == some.ranks
        totals += some.connect_on_cpu(CPU).sum_on_cpu(torch.tensor([10**rank]))
    return totals


def test_voters_and_their_channel_span_just_their_groups():
    expected = [[11, 101, 1111], [11, 1010, 1111], [1100, 101, 1111], [1100, 1010, 1111]]
    assert run_ranks(talk_in_parts_of_a_mesh, world=4) == expected


def name_later_groups(calls_the_roll):
    if calls_the_roll:
        roll_call(1)
    return [dist.new_group(use_local_synchronization=local).group_name for local in (False, True)]


def test_the_scripts_later_groups_keep_their_names():
    assert run_ranks(name_later_groups, True, world=3) == run_ranks(
        name_later_groups, False, world=3
    )


def connect_in_two_worlds(path):
    rank, left_over, kept = int(os.environ["RANK"]), [], []
    store = dist.FileStore(path, 2)
    gc.disable()
    for attempt in range(2):
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=2
        )
        dist.barrier()
        before = descriptors()
        channel = Voters().connect_on_cpu(CPU)
        assert channel.sum_on_cpu(torch.tensor([1])) == [2]
        assert descriptors() > before
        kept += [channel, dist.group.WORLD]  # as a guard and a DDP model would
        dist.barrier()
        dist.destroy_process_group()
        left_over.append((descriptors() - before, pairwise.open_channels()))
    # A rank that exits closes a socket of the other's.
    store.set(f"counted {rank}", "")
    store.wait([f"counted {1 - rank}"])
    return left_over


def test_the_channel_ends_with_the_world_group_and_a_new_world_gets_a_new_one(tmp_path):
    results = run_ranks(connect_in_two_worlds, str(tmp_path / "store"), backend=None)
    assert results == [[(0, [])] * 2] * 2


def connect_with(variable, value):
    os.environ[variable] = value
    dist.init_process_group("gloo")
    return roll_call(1), len(pairwise.open_channels())


@pytest.mark.parametrize(
    "setting",
    [
        "TORCH_GLOO_LAZY_INIT=1",
        "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER=1",
        "GLOO_SOCKET_IFNAME=lo,lo",
    ],
)
def test_the_pairs_connect_under_gloos_own_settings(setting):
    assert run_ranks(connect_with, *setting.split("="), world=4, backend=None) == [([4], 1)] * 4


def call_the_roll_with_rank_2_cut_off(how):
    if how == "no interface" and dist.get_rank() == 2:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    if how == "no descriptors" and dist.get_rank() == 2:
        with descriptors_left(2):
            roll_call(0)
    elif how == "no descriptors":
        roll_call(0)
    if how == "unreachable":
        runtime.timing.connect_s = 1
        if dist.get_rank() == 2:  # it leaves its address where nobody looks
            connect = pairwise._connect_pair
            pairwise._connect_pair = lambda _, *rest: connect(dist.HashStore(), *rest)
    return roll_call(1, dist.get_rank()), roll_call(2), pairwise.open_channels()


@pytest.mark.parametrize("how", ["no interface", "unreachable", "no descriptors"])
def test_if_one_rank_cannot_connect_all_use_the_jobs_own_group(how):
    job = run_job(call_the_roll_with_rank_2_cut_off, how, world=3)
    assert job.results == [([3, 3], [6], [])] * 3, job.output
    assert job.output.count("gloo could not connect the ranks") == 1
    assert ("ulimit -n" if how == "no descriptors" else "GLOO_SOCKET_IFNAME") in job.output


def wait_for_a_late_rank(gives_up):
    runtime.timing.connect_s = 3
    dist.barrier()
    if gives_up:
        safestep.set_timeout(6)
    roll_call(1)
    if dist.get_rank() == 1 and gives_up:
        return dist.barrier(group=dist.new_group(timeout=timedelta(seconds=100)))
    if dist.get_rank() == 1:
        time.sleep(4)
    try:
        return roll_call(1)
    except RuntimeError as error:
        dist.barrier(group=dist.new_group(timeout=timedelta(seconds=100)))
        return str(error)


@pytest.mark.slow
def test_a_roll_call_waits_for_as_long_as_the_jobs_timeout():
    assert run_ranks(wait_for_a_late_rank, False) == [[2], [2]]
    assert "Timed out waiting 6000ms" in run_ranks(wait_for_a_late_rank, True)[0]


def pose_as_many():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=64)
    return Voters().all_gather_json("mine"), roll_call(1)


def test_torchs_fake_back_end_needs_no_peers():
    assert run_ranks(pose_as_many, world=1, backend=None) == [(["mine"] * 64, [1])]


def wait_in_a_subgroup_with_a_longer_timeout():
    group = dist.new_group(timeout=timedelta(seconds=100))
    channel = Voters(group).connect_on_cpu(CPU)
    safestep.set_timeout(1)
    if dist.get_rank() == 1:
        time.sleep(2)
    return channel.sum_on_cpu(torch.tensor([1]))


def test_a_groups_own_longer_timeout_holds_for_its_roll_calls():
    assert run_ranks(wait_in_a_subgroup_with_a_longer_timeout) == [[2], [2]]


def call_the_roll_without_rank_0():
    group, total = dist.new_group([1, 2]), None
    if dist.get_rank() > 0:
        total = Voters(group).connect_on_cpu(CPU).sum_on_cpu(torch.tensor([1]))
    later, count = dist.new_group(), torch.ones(())
    dist.all_reduce(count, group=later)
    return total, later.group_name, count.item()


def test_ranks_outside_a_subgroup_take_no_part_and_later_groups_still_connect():
    results = run_ranks(call_the_roll_without_rank_0, world=3)
    assert results == [(None, "2", 3), ([2], "2", 3), ([2], "2", 3)]


def miss_a_roll_call():
    roll_call(1)
    if dist.get_rank() != 2:
        roll_call(1)
    else:
        dist.barrier()  # instead


def test_the_watchdog_proves_a_deadlock_between_a_roll_call_and_a_barrier(tmp_path):
    job = run_watched(miss_a_roll_call, world=3, cwd=tmp_path)
    report = only_report(job)
    assert job.exit_codes == [1, 1, 1]
    assert "deadlock" in report and "safestep's roll call" in report
    assert place(miss_a_roll_call, "instead") in row(report, "rank 2")


def finish_a_roll_call_late():
    roll_call(1)
    (channel,) = pairwise.open_channels()
    if dist.get_rank() == 1:  # as if the network were slow to deliver the last message
        pair = channel._pairs[0]

        def slowly(*args):
            pair.allreduce(*args).wait()
            return types.SimpleNamespace(wait=functools.partial(time.sleep, 3))

        channel._pairs[0] = types.SimpleNamespace(allreduce=slowly)
    total = roll_call(1)
    dist.destroy_process_group()
    return total


def test_a_rank_that_leaves_after_its_last_roll_call_is_not_taken_to_have_missed_it(tmp_path):
    job = run_watched(finish_a_roll_call_late, cwd=tmp_path)
    assert (job.results, job.exit_codes) == ([[2], [2]], [0, 0]), job.output
    assert "safestep:" not in job.output


def count_store_connections_after_the_end():
    port, before = int(os.environ["MASTER_PORT"]), connections()
    gc.disable()
    dist.init_process_group("gloo")
    channel = Voters().connect_on_cpu(CPU)
    total = channel.sum_on_cpu(torch.tensor([1]))
    dist.barrier()
    dist.destroy_process_group()
    return total, connections().count(port) - before.count(port), channel.size


def test_a_channel_that_outlives_its_group_does_not_keep_the_store_alive():
    assert run_ranks(count_store_connections_after_the_end, backend=None) == [([2], 0, 1)] * 2


@pytest.mark.parametrize("size", [1, 3, 4, 4095, 4096, 2**20])
def test_each_flag_is_counted_apart_at_any_size(size):
    words = Flags(1, 0, 1, 0, 1).pack(size) * (size - 1) + Flags(1, 1, 0, 0, 1).pack(size)
    assert Flags.unpack(words.tolist(), size) == (size, 1, size - 1, 0, size)
    assert len(words) == (1 if size < 4096 else 2)
