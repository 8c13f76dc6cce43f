"""Hangs and deaths in training loops on NCCL, where the host waits later than the collective."""

import ctypes
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from tests.harness.cpu_shims import deepspeed_config
from tests.watch.support import failures, incidents, place, reports, row, run_watched

pytestmark = pytest.mark.nccl


def ones(*shape):
    return torch.ones(*shape, device="cuda")


def ddp_loop(mishap):
    """Rank 1 calls `mishap` before its third backward pass, and leaves that out if it says so."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2).cuda())
    for step in range(4):
        loss = model(ones(2, 4)).sum()
        if step == 2 and dist.get_rank() == 1 and mishap():
            continue
        loss.backward()
        loss.item()  # logs
    dist.barrier()  # barrier


def verdict_of(job, folder):
    """The report and the incident of a job that was ended."""
    assert all(job.exit_codes), job.output
    (hang,) = [each for each in incidents(folder) if each["kind"] == "hang"]
    assert hang["message"] + "\n" in reports(job.output)
    return hang["message"], hang


def leave_the_batch_out():
    return True


def test_a_rank_that_does_continue_is_shown_beside_the_others(tmp_path):
    job = run_watched(ddp_loop, leave_the_batch_out, cwd=tmp_path, backend="nccl")
    report, hang = verdict_of(job, tmp_path)
    assert hang["cause"] == "mismatch"
    assert place(ddp_loop, "logs") in row(report, "rank 0")
    assert place(ddp_loop, "barrier") in row(report, "rank 1")


def gather_unequal_lengths():
    mine = ones(2**20 if dist.get_rank() == 2 else 2**19)
    dist.all_gather_into_tensor(everyones := ones(3 * len(mine)), mine)
    everyones.cpu()  # reads


# On GPUs, NCCL may instead finish such a gather with wrong values.
@pytest.mark.stand_in
def test_gathers_of_unequal_lengths(tmp_path):
    job = run_watched(gather_unequal_lengths, world=3, cwd=tmp_path, backend="nccl")
    report, hang = verdict_of(job, tmp_path)
    assert (hang["cause"], hang["ranks"]) == ("mismatch", [2])
    assert place(gather_unequal_lengths, "reads") in row(report, "ranks 0-1")


def wait_in_different_groups():
    other = dist.new_group()
    dist.barrier()
    dist.barrier(other)
    dist.barrier(other if dist.get_rank() == 1 else None)


def test_barriers_in_different_groups(tmp_path):
    job = run_watched(wait_in_different_groups, cwd=tmp_path, backend="nccl")
    assert "deadlock across groups" in verdict_of(job, tmp_path)[0]


def leave_a_zero3_module_out():
    import deepspeed

    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.extra, self.head = nn.Linear(4, 4), nn.Linear(4, 64)

        def forward(self, values):
            return self.head(self.extra(values) if dist.get_rank() == 0 else values).sum()

    model = Branching()
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(3))
    engine(ones(2, 4)).item()


@pytest.mark.stand_in
def test_a_zero3_rank_that_leaves_a_module_out(tmp_path):
    job = run_watched(leave_a_zero3_module_out, cwd=tmp_path, backend="nccl")
    report, hang = verdict_of(job, tmp_path)
    assert hang["cause"] == "mismatch"
    assert "all_gather" in row(report, "rank 0")


def read_null():
    ctypes.string_at(0)  # segfault


def raise_value_error():
    raise ValueError("a bug on one rank")


def test_a_rank_that_crashes_is_told_from_its_victim(tmp_path):
    job = run_watched(ddp_loop, read_null, cwd=tmp_path, backend="nccl")
    assert job.exit_codes[0] != 0
    assert job.exit_codes[1] == -signal.SIGSEGV
    assert place(read_null, "segfault") in job.outputs[1]
    assert (failures(tmp_path)[1]["signal"], failures(tmp_path)[1]["victim"]) == ("SIGSEGV", False)
    assert "rank 1 is gone" in job.outputs[0]


def test_a_rank_that_raises_ends_the_job(tmp_path):
    job = run_watched(ddp_loop, raise_value_error, cwd=tmp_path, backend="nccl")
    assert all(job.exit_codes), job.output
    assert "raised ValueError" in job.output
    assert not failures(tmp_path)[1]["victim"]


def vanish_from_a_guarded_loop():
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = safestep.protect(model, optimizer)
    for step in range(4):
        guard.check(model(ones(2, 4)).sum()).backward()
        if step == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()  # votes
        optimizer.zero_grad()


def test_a_rank_that_is_killed_before_the_vote_ends_the_job(tmp_path):
    job = run_watched(vanish_from_a_guarded_loop, cwd=tmp_path, backend="nccl")
    assert job.exit_codes[0] != 0
    assert "rank 1 is gone" in job.outputs[0], job.output
    assert place(vanish_from_a_guarded_loop, "votes") in job.outputs[0]
