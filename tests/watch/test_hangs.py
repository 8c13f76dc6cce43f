"""Jobs that cannot go on: one report, with the culprit and the line, and a non-zero exit."""

import json
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safestep
from safestep.timing import Timing
from tests.harness import run_job
from tests.watch.support import (
    failures,
    incidents,
    init_with_the_store_on_rank_zero,
    needs_recorder,
    only_report,
    place,
    reports,
    row,
    run_watched,
    wait_until,
)


def ddp_loop(skipping_rank=None, short_rank=None):
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    for step in range(3 if dist.get_rank() == short_rank else 4):
        loss = model(torch.ones(2, 4)).sum()
        if step == 2 and dist.get_rank() == skipping_rank:
            continue
        loss.backward()  # backward
    if short_rank is None:
        dist.barrier()  # barrier


def test_stock_torch_hangs_in_silence_when_a_rank_does_continue():
    job = run_job(ddp_loop, 1, deadline_s=5)
    assert job.timed_out
    # All that it prints is the harness's dump of its stack, at the deadline.
    assert job.outputs[0].partition("Timeout")[0] == ""


def timed_ddp_loop():
    safestep.patch_all()
    dist.init_process_group("gloo")
    os.environ["TORCHELASTIC_ERROR_FILE"] = f"error-{dist.get_rank()}.json"
    ddp_loop(skipping_rank=2)


def test_a_rank_that_does_continue_is_named_at_the_default_pace(tmp_path):
    job = run_job(timed_ddp_loop, world=3, backend=None, cwd=tmp_path, deadline_s=60)
    assert not job.timed_out, job.output
    assert job.exit_codes == [1, 1, 1]
    report = only_report(job)
    assert report.startswith("safestep: deadlock at collective")
    assert "all_reduce" in row(report, "ranks 0-1")
    assert place(ddp_loop, "backward") in row(report, "ranks 0-1")
    assert "barrier" in row(report, "rank 2")
    assert place(ddp_loop, "barrier") in row(report, "rank 2")
    assert "Rank 2 ran fewer backward passes" in report
    assert "safestep.should_skip" in report

    assert not failures(tmp_path)
    (incident,) = incidents(tmp_path)
    assert (incident["kind"], incident["cause"], incident["ranks"]) == ("hang", "mismatch", [2])
    assert incident["message"] + "\n" == report
    errors = [json.loads(path.read_text())["message"] for path in tmp_path.glob("error-*.json")]
    blamed = min(errors, key=lambda error: int(error["extraInfo"]["timestamp"]))
    assert blamed["extraInfo"]["py_callstack"] + "\n" == report


def guarded_loop_with_a_check_of_its_own(left_out, has_buffers):
    layers = [torch.nn.Linear(4, 2), *([torch.nn.BatchNorm1d(2)] if has_buffers else [])]
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = safestep.protect(model, optimizer)
    for step in range(5):
        is_bad = step == 2 and dist.get_rank() == 2
        loss = guard.check(model(torch.randn(2, 4)).sum() * (torch.nan if is_bad else 1))
        if loss.isfinite() or left_out != "backward":
            loss.backward()
        if loss.isfinite() or left_out != "step":
            optimizer.step()
        optimizer.zero_grad()


@needs_recorder
@pytest.mark.parametrize(
    ("left_out", "has_buffers"), [("step", False), ("step", True), ("backward", False)]
)
def test_a_rank_that_keeps_its_nan_from_the_vote_is_told_to_step(tmp_path, left_out, has_buffers):
    scene = guarded_loop_with_a_check_of_its_own
    job = run_watched(scene, left_out, has_buffers, world=3, cwd=tmp_path)
    assert all(job.exit_codes)
    report = only_report(job)
    assert "Call backward and step on all ranks, also after a NaN" in report
    assert "fewer backward passes" not in report
    assert incidents(tmp_path)[0]["ranks"] == [2]


def test_the_default_pace_leaves_room_for_a_verdict_within_15_seconds():
    pace = Timing()
    two_rounds = 2 * (pace.answer_s + pace.tick_s) + pace.confirm_s
    assert pace.stall_s + 2 * pace.tick_s + two_rounds + 4 * pace.tick_s <= 15


def logging_on_rank_zero():
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(5, 3))  # extra
    dist.barrier()  # barrier


@pytest.mark.parametrize("env", [{}, {"TORCH_FR_BUFFER_SIZE": "0"}], ids=["recorder", "none"])
def test_a_collective_on_rank_zero_only(tmp_path, env):
    job = run_watched(logging_on_rank_zero, world=3, cwd=tmp_path, env=env)
    assert job.exit_codes == [1, 1, 1]
    report = only_report(job)
    assert "deadlock at collective 2 of the default group" in report
    assert f"all_reduce  float32[5, 3]  {place(logging_on_rank_zero, 'extra')}" in row(
        report, "rank 0"
    )
    assert place(logging_on_rank_zero, "barrier") in row(report, "ranks 1-2")
    assert "Rank 0 calls a collective alone" in report


def wrong_group():
    other = dist.new_group()
    if dist.get_rank() == 1:
        dist.all_reduce(torch.ones(2), group=other)  # blocks
    dist.all_reduce(torch.ones(2))  # world


def test_a_collective_on_another_group(tmp_path):
    job = run_watched(wrong_group, world=3, cwd=tmp_path)
    assert job.exit_codes == [1, 1, 1]
    report = only_report(job)
    assert "deadlock across groups" in report
    assert "all_reduce on group 1" in row(report, "rank 1")
    assert place(wrong_group, "blocks") in row(report, "rank 1")
    assert place(wrong_group, "world") in row(report, "ranks 0, 2")
    assert incidents(tmp_path)[0]["ranks"] == [1]


def uneven_gather():
    predictions = torch.ones(700 if dist.get_rank() == 2 else 500)
    dist.all_gather([predictions.clone() for _ in range(3)], predictions)  # gather
    dist.barrier()


def test_gathers_of_different_lengths_abort_on_gloo_and_get_the_same_report(tmp_path):
    job = run_watched(uneven_gather, world=3, cwd=tmp_path)
    assert all(job.exit_codes)
    report = only_report(job)
    assert "deadlock at collective 1 of the default group" in report
    assert f"float32[500]  {place(uneven_gather, 'gather')}" in row(report, "ranks 0-1")
    assert f"float32[700]  {place(uneven_gather, 'gather')}" in row(report, "rank 2")
    assert "Pad to one length" in report
    assert incidents(tmp_path)[0]["ranks"] == [2]


def uneven_metrics():
    metrics = {"loss": 1.0, **({"rare_class_f1": 0.5} if dist.get_rank() == 1 else {})}
    for value in metrics.values():
        dist.all_reduce(torch.tensor(value))  # metric
    dist.barrier()


def test_different_metric_keys(tmp_path):
    job = run_watched(uneven_metrics, world=3, cwd=tmp_path)
    assert job.exit_codes == [1, 1, 1]
    assert place(uneven_metrics, "metric") in row(only_report(job), "rank 1")
    assert incidents(tmp_path)[0]["ranks"] == [1]


def test_a_rank_that_runs_out_of_data(tmp_path):
    job = run_watched(ddp_loop, None, 1, world=3, cwd=tmp_path)
    assert job.exit_codes == [1, 0, 1]
    report = only_report(job)
    assert report.startswith("safestep: rank 1 is gone")
    assert place(ddp_loop, "backward") in report
    assert "Rank 1 ran fewer backward passes" in report


def early_exit(how):
    kept = dist.group.WORLD
    dist.barrier()
    if dist.get_rank() == 1 and how == "exit":
        sys.exit(0)  # exit
    if dist.get_rank() == 1 and how == "destroy":
        # The connections stay open, so the others hang as they would under NCCL.
        dist.destroy_process_group()  # destroy
        return wait_until(lambda: kept and incidents(".")) or time.sleep(1)
    dist.all_reduce(torch.ones(1))  # needs all


@pytest.mark.parametrize("how", ["exit", "destroy"])
def test_a_rank_that_leaves_early(tmp_path, how):
    job = run_watched(early_exit, how, cwd=tmp_path)
    assert job.exit_codes == [1, 0]
    report = only_report(job)
    assert "rank 1 is gone, and needed at collective 2 of the default group" in report
    assert place(early_exit, "needs all") in row(report, "rank 0")
    assert place(early_exit, how) in row(report, "rank 1")


def vanishing_peer(rank):
    init_with_the_store_on_rank_zero()
    dist.barrier()
    if dist.get_rank() == rank:
        time.sleep(1)
        # A child keeps the connections open, so the other rank hangs as it would under NCCL.
        if os.fork() == 0:
            wait_until(lambda: incidents("."))
            time.sleep(1)
        os._exit(0)
    dist.all_reduce(torch.ones(1))  # needs all


@pytest.mark.parametrize("rank", [1, 0], ids=["alone", "with the store"])
def test_a_peer_that_vanishes_without_a_word(tmp_path, rank):
    job = run_watched(vanishing_peer, rank, backend=None, cwd=tmp_path)
    assert (job.exit_codes[rank], job.exit_codes[1 - rank]) == (0, 1)
    report = only_report(job)
    assert "died" in row(report, f"rank {rank}")
    assert place(vanishing_peer, "needs all") in row(report, f"rank {1 - rank}")


def deadlock_and_outlive_it():
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=True)
    else:
        dist.barrier(async_op=True)
    wait_until(lambda: incidents("."))
    time.sleep(2)
    os._exit(0)


@needs_recorder
def test_the_ending_can_be_turned_off(tmp_path):
    job = run_watched(deadlock_and_outlive_it, options={"watchdog": "warn"}, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    assert "is left as it is" in only_report(job)


def test_an_unwritable_log_dir_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    job = run_watched(logging_on_rank_zero, options={"log_dir": "file/logs"}, cwd=tmp_path)
    assert job.exit_codes == [1, 1]
    verdict, warning = reports(job.output)
    assert "deadlock" in verdict
    assert "cannot write to" in warning


def over_a_file_store(folder):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    logging_on_rank_zero()


def test_a_file_store_serves_too(tmp_path):
    job = run_watched(over_a_file_store, tmp_path, backend=None, cwd=tmp_path)
    assert job.exit_codes == [1, 1]
    assert "deadlock at collective 2" in only_report(job)
