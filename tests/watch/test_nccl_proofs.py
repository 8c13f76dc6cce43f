"""What only NCCL's back end can show: graphs, coalesced calls, a host that runs ahead, destroy."""

import ctypes
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import safestep
from safestep.comm.voters import Voters
from safestep.watch import collectives
from tests.harness import run_job, run_ranks
from tests.harness.selection import has_old_nccl
from tests.watch.support import (
    IMPATIENT,
    incidents,
    place,
    reports,
    row,
    run_watched,
    wait_until,
    watch,
)

pytestmark = pytest.mark.nccl


def run(scene, *args, cwd, **options):
    return run_watched(scene, *args, cwd=cwd, backend="nccl", **options)


def ones(*shape):
    return torch.ones(*shape, device="cuda")


def total(size=1, group=None):
    values = ones(size)
    dist.all_reduce(values, group=group)  # reduces
    return values[0].item()  # reads


def outlast_a_false_verdict():
    earlier = len(incidents("."))
    wait_until(lambda: len(incidents(".")) >= earlier + 2)


def assert_only_warned(job, cwd):
    assert not any(job.exit_codes), job.output
    assert {each["kind"] for each in incidents(cwd)} == {"stall"}


def verdict_of(job, cwd):
    assert all(job.exit_codes), job.output
    (hang,) = [each for each in incidents(cwd) if each["kind"] == "hang"]
    return hang["message"]


def drift_apart(graphs):
    """Each rank keeps a graph for each batch length that it meets."""
    total()
    values = ones(64)
    for step in range(4):
        length = 256 if (dist.get_rank(), step) == (0, 2) else 128
        if length not in graphs:
            graphs[length] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[length]):
                dist.all_reduce(values)
        if (dist.get_rank(), step) == (1, 1):
            dist.all_reduce(values)
        else:
            graphs[length].replay()
        total()
        dist.all_gather_into_tensor(ones(4), ones(2))
    torch.cuda.synchronize()


def graphs_then_a_slow_rank(slow, is_watched_late):
    graphs = {}
    if not is_watched_late:
        watch(IMPATIENT)
    drift_apart(graphs)
    watch(IMPATIENT)
    graphs[128].replay()
    if dist.get_rank() == slow:
        outlast_a_false_verdict()
    total()
    dist.all_gather_into_tensor(ones(4), ones(2))
    dist.barrier()


@pytest.mark.parametrize(("slow", "is_watched_late"), [(0, False), (1, False), (0, True)])
def test_ranks_that_capture_different_graphs_are_healthy(tmp_path, slow, is_watched_late):
    scene = (graphs_then_a_slow_rank, slow, is_watched_late)
    job = run_job(*scene, backend="nccl", cwd=tmp_path)
    assert_only_warned(job, tmp_path)
    assert incidents(tmp_path)[-1]["ranks"] == [slow]
    assert job.output.count("[uncounted-graph]") == is_watched_late


def graphs_then_a_mismatch():
    drift_apart(_graphs := {})
    total(1 + dist.get_rank())


def test_a_mismatch_is_still_proven_after_different_graphs(tmp_path):
    report = verdict_of(run(graphs_then_a_mismatch, cwd=tmp_path), tmp_path)
    assert "deadlock at collective 14 of the default group" in report
    assert "float32[2]" in row(report, "rank 1")


def recorded_names():
    world, rank = dist.group.WORLD, dist.get_rank()
    functional.wait_tensor(functional.all_gather_tensor(ones(2), 0, world))
    functional.wait_tensor(functional.reduce_scatter_tensor(ones(4), "sum", 0, world))
    dist.all_gather([ones(1), ones(2)], ones(rank + 1))
    dist.barrier()
    operation = dist.P2POp(dist.irecv if rank else dist.isend, ones(3), 1 - rank)
    dist.batch_isend_irecv([operation])[0].wait()
    torch.cuda.synchronize()
    (channel,) = collectives.read_recording(since_ns=0).channels
    return channel.numbered, [(c.number, c.operation, c.nbytes, c.pending) for c in channel.recent]


def test_coalesced_calls_have_their_plain_names_and_sends_have_none():
    calls = [(1, "all_gather", 8), (2, "reduce_scatter", 16), (3, "coalesced", None)]
    expected = [(*call, False) for call in [*calls, (4, "barrier", 4)]]
    assert run_ranks(recorded_names, backend="nccl") == [(True, expected)] * 2


def save_a_dtensor_alone():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    total()
    weight = DTensor.from_local(ones(4, 4), init_device_mesh("cuda", (2,)), [Shard(0)])
    if dist.get_rank() == 0:
        weight.full_tensor().cpu()  # saves
    dist.barrier()


def test_a_dtensor_that_one_rank_gathers_alone(tmp_path):
    report = verdict_of(run(save_a_dtensor_alone, cwd=tmp_path), tmp_path)
    assert "all_gather" in row(report, "rank 0")
    assert place(save_a_dtensor_alone, "saves") in row(report, "rank 0")
    assert "barrier" in row(report, "rank 1")


def gradients_against_a_barrier():
    total()
    dist.barrier() if dist.get_rank() else total(1000)


def test_a_barrier_differs_from_a_larger_all_reduce(tmp_path):
    report = verdict_of(run(gradients_against_a_barrier, cwd=tmp_path), tmp_path)
    assert "deadlock at collective 2" in report


def one_metric_before_a_roll_call():
    roll_call = Voters().connect_on_cpu(ones(1).device)
    if dist.get_rank() == 0:
        dist.all_reduce(ones(1))
        outlast_a_false_verdict()
    roll_call.tally(False)
    if dist.get_rank() == 1:
        total()
    total(1000)


def test_a_collective_may_straddle_a_roll_call(tmp_path):
    assert_only_warned(run(one_metric_before_a_roll_call, pace=IMPATIENT, cwd=tmp_path), tmp_path)


def vote_against_a_barrier_of_another_group():
    other = dist.new_group()
    total(), total(group=other)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    safestep.protect(model, optimizer)
    for _ in range(3 - dist.get_rank()):
        model(ones(1)).backward()
        optimizer.step()  # votes
    dist.barrier(other)


def test_a_rank_that_reads_the_vote_is_known_to_be_blocked(tmp_path):
    report = verdict_of(run(vote_against_a_barrier_of_another_group, cwd=tmp_path), tmp_path)
    assert "deadlock across groups" in report
    assert place(vote_against_a_barrier_of_another_group, "votes") in row(report, "rank 0")


def read_behind_a_long_kernel():
    roll_call = Voters().connect_on_cpu(ones(1).device)
    metric = ones(1)
    if dist.get_rank() == 0:
        dist.all_reduce(metric, async_op=True)
        native, stream = ctypes.CDLL(None), torch.cuda.current_stream().cuda_stream
        native.cudaLaunchHostFunc(ctypes.c_void_p(stream), native.sleep, ctypes.c_void_p(4))
        ones(1).item()
    roll_call.tally(False)
    if dist.get_rank() == 1:
        dist.all_reduce(metric, async_op=True)
    total(1000)


@pytest.mark.stand_in
def test_a_read_that_waits_for_a_long_kernel_is_no_deadlock(tmp_path):
    assert_only_warned(run(read_behind_a_long_kernel, pace=IMPATIENT, cwd=tmp_path), tmp_path)


def catch_a_refused_call():
    total()
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="contiguous"):
            dist.broadcast(ones(4, 4)[:, :2], 0)
        outlast_a_false_verdict()
    total()


def test_a_call_that_raised_on_one_rank_is_no_mismatch(tmp_path):
    assert_only_warned(run(catch_a_refused_call, pace=IMPATIENT, cwd=tmp_path), tmp_path)


def mismatch_after_a_probe():
    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_reduce(torch.ones(1))
    total()
    total(1 + dist.get_rank())


def test_a_mismatch_is_still_proven_after_a_call_that_raised(tmp_path):
    report = verdict_of(run(mismatch_after_a_probe, cwd=tmp_path), tmp_path)
    assert "deadlock at collective 2 of" in report


def gloo_and_nccl_in_different_orders(then):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl")
    total()
    tensors = [ones(8), torch.ones(3)][:: 1 if dist.get_rank() else -1]
    works = [dist.all_reduce(tensors[0], async_op=True)]
    if then == "wait":
        outlast_a_false_verdict()
    works.append(dist.all_reduce(tensors[1], async_op=True))
    for work in works:
        work.wait()
    total(1 + dist.get_rank() * (then == "mismatch"))


def test_gloo_and_nccl_of_one_group_are_numbered_apart(tmp_path):
    for then in ("wait", "mismatch"):
        (folder := tmp_path / then).mkdir()
        setup = {"backend": None, "pace": IMPATIENT, "cwd": folder}
        job = run_watched(gloo_and_nccl_in_different_orders, then, **setup)
        if then == "wait":
            assert_only_warned(job, folder)
        else:
            assert "deadlock at collective 3 of" in verdict_of(job, folder)


def leave_early(how):
    total()
    try:
        if dist.get_rank() == 1 and how == "raise":
            raise ValueError("a bug on one rank")  # fails
        if dist.get_rank() == 0 and how == "unread":
            dist.all_reduce(ones(1))
        elif dist.get_rank() == 0 and how == "leave":
            dist.barrier()
        elif dist.get_rank() == 0:
            total()
    finally:
        dist.destroy_process_group()  # destroys


DESTROY_WAITS = {"STAND_IN_DESTROY_WAITS": "1"}


@pytest.mark.stand_in
@pytest.mark.parametrize("how", ["raise", "leave", "unread"])
def test_a_rank_that_sticks_in_its_destroy_is_known_to_be_gone(tmp_path, how):
    job = run(leave_early, how, cwd=tmp_path, env=DESTROY_WAITS)
    report = verdict_of(job, tmp_path)
    assert "rank 1 is gone, and needed at collective 2" in report
    assert place(leave_early, "fails" if how == "raise" else "destroys") in row(report, "rank 1")
    assert ("ValueError: a bug on one rank" in job.outputs[1]) == (how == "raise")


def upload_after_a_stray_collective():
    total()
    if dist.get_rank() == 0:
        dist.all_reduce(ones(1), async_op=True)
        outlast_a_false_verdict()
    else:
        threading.Thread(target=lambda: outlast_a_false_verdict() or os._exit(0)).start()
        dist.destroy_process_group()
        time.sleep(60)
    os._exit(0)


@pytest.mark.stand_in
def test_a_rank_that_has_left_is_not_missed_outside_a_step(tmp_path):
    job = run(upload_after_a_stray_collective, pace=IMPATIENT, cwd=tmp_path, env=DESTROY_WAITS)
    assert_only_warned(job, tmp_path)


def slow_before_the_destroy():
    total()
    time.sleep(3 * dist.get_rank())
    dist.all_reduce(ones(1))
    time.sleep(3 * dist.get_rank())
    dist.destroy_process_group()


@pytest.mark.stand_in
def test_a_destroy_may_wait_for_a_slow_rank(tmp_path):
    job = run(slow_before_the_destroy, cwd=tmp_path, env=DESTROY_WAITS)
    assert job.exit_codes == [0, 0]
    assert "safestep" not in job.output


def slow_rank():
    for _ in range(30):
        total()
    if dist.get_rank() == 0:
        outlast_a_false_verdict()
    total()


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"TORCH_FR_BUFFER_SIZE": "0"}, "Flight Recorder is off"),
        ({"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_CUDA_EVENT_CACHE": "0"}, "BLOCKING_WAIT"),
    ],
    ids=["no recorder", "blocking wait"],
)
def test_a_recorder_that_cannot_be_read_is_told_of_and_waits_are_still_named(tmp_path, env, cause):
    job = run(slow_rank, pace=IMPATIENT, cwd=tmp_path, env=env)
    assert_only_warned(job, tmp_path)
    (notice,) = [each for each in reports(job.output) if "[no-flight-recorder]" in each]
    assert cause in notice
    assert "no live event" not in job.output
    warning = incidents(tmp_path)[-1]
    assert warning["ranks"] == [0]
    blocks_at_once = cause == "BLOCKING_WAIT" and not has_old_nccl()
    assert place(total, "reduces" if blocks_at_once else "reads") in row(
        warning["message"], "rank 1"
    )


def crossed_barriers_in_a_thread():
    def train(device):
        torch.cuda.set_device(device)
        other = dist.new_group()
        total(), total(group=other)
        dist.barrier(other if dist.get_rank() else None)  # crossed

    thread = threading.Thread(target=train, args=(torch.cuda.current_device(),))
    thread.start()
    thread.join()


def test_training_in_another_thread(tmp_path):
    report = verdict_of(run(crossed_barriers_in_a_thread, cwd=tmp_path), tmp_path)
    assert "deadlock across groups" in report
    assert place(crossed_barriers_in_a_thread, "crossed") in row(report, "rank 1")
