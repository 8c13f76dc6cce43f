"""The watchdog on NCCL. Run these with `make test-gpu`. Their gloo twins keep the scenes honest."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from safestep.watch import collectives
from tests.harness import run_ranks
from tests.watch.support import (
    IMPATIENT,
    incidents,
    needs_recorder,
    reports,
    row,
    run_watched,
    wait_until,
)

# Older releases leave NCCL's recorder off.
RECORDING = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}


on_backends = pytest.mark.parametrize(
    "backend",
    [pytest.param("gloo", marks=needs_recorder), pytest.param("nccl", marks=pytest.mark.nccl)],
)


def ones(*shape):
    return torch.ones(*shape, device="cuda" if dist.get_backend() == "nccl" else "cpu")


def total():
    value = ones(1)
    dist.all_reduce(value)
    return value.item()  # NCCL's host waits here, and not in the line above


def read_the_recorder():
    def calls():
        (channel,) = collectives.read_recording(since_ns=0).channels
        return channel.recent

    dist.all_reduce(ones(2, 3))
    dist.broadcast(ones(5).half(), 0)
    wait_until(lambda: not any(call.pending for call in calls()))
    return [(call.operation, call.tensors, call.nbytes) for call in calls()]


@on_backends
def test_the_recorder_has_the_fields_that_snapshots_need(backend):
    (calls,) = run_ranks(read_the_recorder, world=1, backend=backend, env=RECORDING)
    assert calls == [("all_reduce", "float32[2, 3]", 24), ("broadcast", "float16[5]", 10)]


def call_different_collectives():
    total()
    if dist.get_rank() == 0:
        dist.all_gather([ones(2**20), ones(2**20)], ones(2**20))
    total()


@on_backends
def test_a_mismatch_gets_its_verdict_before_the_backends_timeout(backend, tmp_path):
    job = run_watched(call_different_collectives, cwd=tmp_path, backend=backend, env=RECORDING)
    assert job.exit_codes == [1, 1], job.output
    (report,) = reports(job.output)
    assert "deadlock at collective 2 of the default group" in report
    assert "all_gather" in row(report, "rank 0")
    assert "all_reduce" in row(report, "rank 1")


def lose_rank_one():
    total()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    total()


@on_backends
def test_a_dead_peer_ends_the_job_before_the_backends_timeout(backend, tmp_path):
    job = run_watched(lose_rank_one, cwd=tmp_path, backend=backend, env=RECORDING)
    assert job.exit_codes == [1, -signal.SIGKILL], job.output
    assert "died of SIGKILL" in job.outputs[1]


def wait_for_a_slow_rank():
    total()
    if dist.get_rank() == 1:
        # NCCL takes seconds to connect, which at this pace earns warnings that name no rank.
        wait_until(lambda: any(each["ranks"] == [1] for each in incidents(".")))
        time.sleep(1)  # long enough for a false verdict to be confirmed
    return total()


@on_backends
def test_a_slow_rank_is_named_and_awaited(backend, tmp_path):
    options = {"cwd": tmp_path, "backend": backend, "env": RECORDING, "pace": IMPATIENT}
    job = run_watched(wait_for_a_slow_rank, **options)
    assert job.results == [2, 2], job.output
    assert {each["kind"] for each in incidents(tmp_path)} == {"stall"}
    assert incidents(tmp_path)[-1]["ranks"] == [1]
