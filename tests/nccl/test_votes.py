"""Which back end and which GPU carry a vote, and what roll calls add beside NCCL."""

import contextlib
import os

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep.backends.ddp import collectives_of
from safestep.comm.voters import Voters
from tests.harness import run_ranks

# They need a GPU for each rank, and some to spare.
pytestmark = pytest.mark.stand_in
on_a_gpu_of_its_choice = pytest.mark.skipif(
    torch.__version__ >= "2.15", reason="without device_id, this torch binds NCCL to LOCAL_RANK"
)


def gpus_in_use():
    return [n for n in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(n)]


def skip_after(script):
    rank = int(os.environ["RANK"])
    own = torch.device("cuda", rank if script in ("nothing", "stray tensor") else 3 - 3 * rank)
    dist.init_process_group("nccl", device_id=own if script == "device_id" else None)
    if script == "set_device":
        torch.cuda.set_device(own)
    if script in ("tensor", "stray tensor", "all_reduce"):
        mine = torch.ones(1, device=own)
    if script in ("stray tensor", "all_reduce"):
        torch.empty(2**23, device="cuda:0")  # as torch.load does without map_location
    if script == "all_reduce":
        dist.all_reduce(mine)
    before = gpus_in_use()
    answers = [safestep.should_skip(False), safestep.should_skip(rank == 1)]
    assert set(gpus_in_use()) <= {*before, own.index}
    assert torch.cuda.current_device() == (own.index if script == "set_device" else 0)
    dist.all_reduce(total := torch.ones(1, device=own))
    return answers, total.item()


@pytest.mark.parametrize(
    "script",
    [
        *("nothing", "device_id", "stray tensor"),
        *(
            pytest.param(script, marks=on_a_gpu_of_its_choice)
            for script in ("set_device", "tensor", "all_reduce")
        ),
    ],
)
def test_should_skip_finds_the_ranks_own_gpu(script):
    assert run_ranks(skip_after, script, backend=None) == [([False, True], 2)] * 2


def vote_on_the_given_gpu():
    dist.init_process_group("nccl")
    own = torch.device("cuda", 4 + dist.get_rank())
    voters = Voters()
    # One rank alone holds its value on the GPU, and only the first call names the device.
    first = voters.all_reduce_sum(torch.ones((), device=own if dist.get_rank() else "cpu"), own)
    return first, voters.all_gather_json("x" * dist.get_rank()), gpus_in_use()


@on_a_gpu_of_its_choice
def test_a_vote_stays_on_the_gpu_that_the_caller_gave():
    assert run_ranks(vote_on_the_given_gpu, backend=None) == [(2, ["", "x"], [n]) for n in (4, 5)]


def issued(device_type):
    backend = dist.group.WORLD._get_backend(torch.device(device_type))
    return backend._get_sequence_number_for_group()


def count_a_backward_pass():
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda())
    counts = []
    for context in (model.no_sync, contextlib.nullcontext):
        with context():
            loss = model(torch.ones(1, 2, device="cuda")).sum()
            before = collectives_of(model.process_group)
            loss.backward()
        counts.append(collectives_of(model.process_group) - before)
    return counts


def test_ddps_reduction_shows_in_the_groups_count():
    assert run_ranks(count_a_backward_pass, backend="nccl") == [[0, 1]] * 2


def train_in_a_group_with_both(device_type):
    dist.init_process_group("cpu:gloo,cuda:nccl")
    rank = dist.get_rank()
    device = torch.device(device_type, rank) if device_type == "cuda" else torch.device("cpu")
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    safestep.protect(model, optimizer)
    for step in range(4):
        if step == 2:
            before = issued("cpu"), issued("cuda")
        inputs = torch.full((1, 2), torch.nan if (step, rank) == (2, 1) else 1.0, device=device)
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert safestep.should_skip(rank == 0)
    assert model.module.weight.isfinite().all()
    return issued("cpu") > before[0], issued("cuda") > before[1], gpus_in_use()


def test_a_group_with_gloo_and_nccl_votes_over_nccl_if_the_ranks_train_on_gpus():
    results = run_ranks(train_in_a_group_with_both, "cuda", backend=None)
    assert results == [(False, True, [0]), (False, True, [1])]


def test_a_group_with_gloo_and_nccl_leaves_the_gpus_alone_if_the_ranks_train_on_the_cpu():
    assert run_ranks(train_in_a_group_with_both, "cpu", backend=None) == [(True, False, [])] * 2


def vote_where_ranks_share_a_gpu():
    dist.init_process_group("cpu:gloo,cuda:nccl")
    rank = dist.get_rank()
    own = torch.device("cuda", rank % 2)
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    dist.all_reduce(torch.ones(1, device=own), group=pair)
    return [Voters().all_reduce_sum(torch.ones((), device=own)) for _ in range(3)], issued("cuda")


@on_a_gpu_of_its_choice
def test_a_vote_starts_no_communicator_in_a_group_that_the_script_keeps_on_gloo():
    assert run_ranks(vote_where_ranks_share_a_gpu, world=4, backend=None) == [([4] * 3, 0)] * 4


def call_the_roll_beside_nccl():
    def connections():
        found = psutil.Process().net_connections("tcp")
        return sum(each.status == psutil.CONN_ESTABLISHED for each in found)

    dist.all_reduce(total := torch.ones(1, device="cuda"))
    before = connections()
    channel = Voters().connect_on_cpu(total.device)
    sent = issued("cuda")
    count, added = channel.sum_on_cpu(torch.tensor([1])), connections() - before
    assert issued("cuda") == sent
    dist.all_reduce(total)
    return count, added, total.item()


def test_roll_calls_of_eight_nccl_ranks_take_three_sockets_and_leave_the_gpu_alone():
    assert run_ranks(call_the_roll_beside_nccl, world=8, backend="nccl") == [([8], 3, 64)] * 8
