"""Each premise of a proof: a job in which it fails goes on, and one in which it holds is ended."""

import ctypes
import functools
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import tqdm

import safestep
from tests.watch.support import (
    IMPATIENT,
    incidents,
    needs_recorder,
    only_report,
    place,
    row,
    run_watched,
    wait_until,
)


def outlast_a_false_verdict():
    """A warning comes only from a round that has found no proof."""
    wait_until(lambda: len(incidents(".")) >= 2)


def assert_only_warned(job, cwd):
    assert not any(job.exit_codes), job.output
    assert {each["kind"] for each in incidents(cwd)} == {"stall"}


def weights_pushed_by_a_thread(start):
    weights_group = dist.new_group()
    weights, rollout = torch.ones(4) * (dist.get_rank() == 0), torch.zeros(2)

    def push():
        outlast_a_false_verdict()
        dist.broadcast(weights, 0, group=weights_group)

    if dist.get_rank() == 0 and start == "thread":
        threading.Thread(target=push, daemon=True).start()
    elif dist.get_rank() == 0:
        ThreadPoolExecutor().submit(push)
    else:
        dist.broadcast(weights, 0, group=weights_group)
        rollout += weights.sum()
    dist.broadcast(rollout, 1)
    return rollout.tolist()


@pytest.mark.parametrize("start", ["thread", "executor"])
def test_a_thread_may_yet_issue_its_first_collective(tmp_path, start):
    job = run_watched(weights_pushed_by_a_thread, start, pace=IMPATIENT, cwd=tmp_path)
    assert_only_warned(job, tmp_path)
    assert job.results == [[4, 4]] * 2
    assert "could still call" in job.output


def wait_for_something_else():
    first, second = (dist.new_group(), dist.new_group())[:: 1 if dist.get_rank() else -1]
    two_warnings = '[ "$(cat safestep-logs/*/incidents.jsonl | wc -l)" -ge 2 ]'
    script = f"until {two_warnings}; do sleep 0.1; done"
    with subprocess.Popen(
        script, shell=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        upload = SimpleNamespace(wait=functools.partial(os.read, process.stdout.fileno(), 1))
        work = dist.all_reduce(torch.ones(1), group=first, async_op=True)
        upload.wait()
    dist.all_reduce(torch.ones(1), group=second)
    work.wait()


@needs_recorder
def test_a_line_that_says_wait_proves_nothing(tmp_path):
    job = run_watched(wait_for_something_else, pace=IMPATIENT, cwd=tmp_path)
    assert_only_warned(job, tmp_path)


def crossed_waits():
    groups = [dist.new_group() for _ in range(2)]
    dist.all_reduce(torch.ones(1), group=groups[dist.get_rank()], async_op=True).wait()  # waits


@needs_recorder
def test_a_wait_that_nothing_records_gets_warnings_until_the_limit(tmp_path):
    job = run_watched(crossed_waits, pace=IMPATIENT, options={"stall_limit": 3}, cwd=tmp_path)
    assert job.exit_codes == [1, 1]
    *warnings, end = incidents(tmp_path)
    assert {each["kind"] for each in warnings} == {"stall"}
    assert end["message"].endswith("A deadlock is not proven.")
    assert place(crossed_waits, "waits") in row(end["message"], "rank 1")


def crossed_barriers():
    other = dist.new_group()
    dist.all_reduce(torch.ones(1))
    dist.barrier(other if dist.get_rank() else None)  # crossed


def among_idle_threads():
    executor = ThreadPoolExecutor()
    executor.submit(int).result()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    for _ in tqdm.tqdm(torch.utils.data.DataLoader(range(9), num_workers=1), delay=600):
        crossed_barriers()


def in_a_thread():
    """As under Ray Train."""
    thread = threading.Thread(target=crossed_barriers)
    thread.start()
    thread.join()


def guarded_in_an_executor():
    def train():
        model = torch.nn.Linear(1, 1)
        safestep.protect(model, torch.optim.SGD(model.parameters(), lr=0.1))
        crossed_barriers()

    dist.barrier()
    ThreadPoolExecutor().submit(train).result()


@pytest.mark.parametrize("scene", [among_idle_threads, in_a_thread, guarded_in_an_executor])
def test_a_cycle_is_proven_if_no_other_thread_could_break_it(tmp_path, scene):
    job = run_watched(scene, cwd=tmp_path)
    assert 1 in job.exit_codes  # a thread's error at its peer's exit does not fail a process
    report = only_report(job)
    assert "deadlock across groups" in report
    assert place(crossed_barriers, "crossed") in row(report, "rank 0")
    assert place(crossed_barriers, "crossed") in row(report, "rank 1")


def last_rank_with_a_stray_collective(how):
    kept = dist.new_group()  # its connections stay open, so the call hangs as it would under NCCL
    dist.barrier()
    if dist.get_rank() == 1:
        dist.destroy_process_group()
    elif how == "heartbeat":
        threading.Thread(target=dist.barrier, args=(kept,), daemon=True).start()
    else:
        dist.barrier(kept, async_op=True)
    while len(incidents(".")) < 2:
        time.sleep(0.5)  # uploading
    os._exit(0)


@needs_recorder
@pytest.mark.parametrize("how", ["heartbeat", "asynchronous"])
def test_a_rank_that_has_left_is_not_missed_by_a_call_that_nobody_waits_for(tmp_path, how):
    job = run_watched(last_rank_with_a_stray_collective, how, pace=IMPATIENT, cwd=tmp_path)
    assert_only_warned(job, tmp_path)


def work_in_native_code():
    """Three seconds at one instruction, in a function that is not the standard library's."""
    ctypes.CDLL(None).sleep(3)


def last_rank_computes():
    kept = dist.new_group()
    dist.barrier()
    if dist.get_rank() == 1:
        dist.destroy_process_group()
        wait_until(lambda: os.path.exists("computed"))
    else:
        dist.barrier(kept, async_op=True)
        work_in_native_code()
        Path("computed").touch()
    os._exit(0)


@needs_recorder
def test_a_long_native_call_is_not_taken_for_a_wait_on_a_rank_that_has_left(tmp_path):
    assert run_watched(last_rank_computes, cwd=tmp_path).exit_codes == [0, 0]


def save_by_itself_after_a_peers_death():
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1))
    work_in_native_code()


def test_a_script_that_catches_a_peers_death_on_gloo_may_finish_its_work(tmp_path):
    job = run_watched(save_by_itself_after_a_peers_death, cwd=tmp_path)
    assert job.exit_codes == [0, -signal.SIGKILL], job.output


def retry_on_one_rank():
    dist.barrier()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError):
            dist.all_gather([torch.ones(3)] * 2, torch.ones(2))
        outlast_a_false_verdict()
    dist.all_reduce(torch.ones(1))


def test_a_call_that_raised_on_one_rank_is_no_mismatch(tmp_path):
    assert_only_warned(run_watched(retry_on_one_rank, pace=IMPATIENT, cwd=tmp_path), tmp_path)
