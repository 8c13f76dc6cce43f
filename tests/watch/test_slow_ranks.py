"""Jobs that can go on: at most a warning, never a kill."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.watch.support import (
    IMPATIENT,
    failures,
    incidents,
    needs_recorder,
    only_report,
    place,
    reports,
    row,
    run_watched,
    wait_until,
)


def slow_save():
    dist.barrier()
    if dist.get_rank() == 0:
        while len(incidents(".")) < 3:
            time.sleep(0.5)  # saving
    dist.barrier()  # awaits


def test_a_slow_rank_gets_warnings_with_backoff_and_the_job_goes_on(tmp_path):
    job = run_watched(slow_save, world=3, pace=IMPATIENT, cwd=tmp_path)
    assert job.exit_codes == [0, 0, 0]
    warnings = reports(job.output)
    assert len(warnings) == 3
    for warning in warnings:
        assert "s for rank 0 at collective 2 of the default group" in warning
        assert place(slow_save, "awaits") in row(warning, "ranks 1-2")
        assert "the job goes on" in warning
    assert any(place(slow_save, "saving") in row(warning, "rank 0") for warning in warnings)
    logged = incidents(tmp_path)
    assert [(each["kind"], each["ranks"]) for each in logged] == [("stall", [0])] * 3
    waited_s = int(logged[2]["message"].split("waited ")[1].split()[0])
    assert waited_s >= round(4 * IMPATIENT["warn_s"])


class StuckOnRankOne(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index == 1 and os.environ["RANK"] == "1":
            wait_until(lambda: incidents("."))
        return torch.ones(1)


def stuck_loader():
    for batch in torch.utils.data.DataLoader(StuckOnRankOne(), num_workers=1):  # loads
        dist.all_reduce(batch)


def test_a_stuck_data_loader_is_a_warning(tmp_path):
    job = run_watched(stuck_loader, pace=IMPATIENT, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    warning = reports(job.output)[-1]
    assert place(stuck_loader, "loads") in row(warning, "rank 1")
    assert "It waits for its data loader" in warning


LOCK = threading.Lock()


def worker_is_named():
    return any("Worker" in each["message"] for each in incidents("."))


class NeedsALock(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        while index == 1 and os.environ["RANK"] == "1" and not worker_is_named():
            LOCK.acquire(timeout=0.05)
        return torch.tensor(torch.initial_seed())


def seed_worker(number):
    torch.manual_seed(100 + number)


def stuck_worker(method):
    LOCK.acquire()
    options = {"num_workers": 2, "multiprocessing_context": method, "worker_init_fn": seed_worker}
    loader, seeds = torch.utils.data.DataLoader(NeedsALock(), **options), []
    for batch in loader:
        seeds.append(batch.item())
        dist.barrier()
    assert loader.worker_init_fn is seed_worker
    return seeds


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
def test_a_stuck_worker_is_named_with_its_line(tmp_path, method):
    job = run_watched(stuck_worker, method, pace=IMPATIENT, cwd=tmp_path, deadline_s=240)
    assert job.results == [[100, 101] * 3] * 2, job.output
    warning = " ".join(next(each for each in reports(job.output) if "Worker" in each).split())
    assert re.search(r"Worker 1 of rank 1 \(pid \d+\) is at \w+\.py:\d+ in", warning)
    assert ('multiprocessing_context="spawn"' in warning) == (method == "fork")


def stopped_rank():
    dist.barrier()
    if dist.get_rank() == 1:
        resume = "until grep -qs stopped safestep-logs/*/incidents.jsonl; do sleep 0.1; done"
        waker = subprocess.Popen(["sh", "-c", f"{resume}; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), signal.SIGSTOP)
        waker.wait()
    dist.all_reduce(torch.ones(1))  # awaits


def test_a_stopped_process_is_a_warning(tmp_path):
    job = run_watched(stopped_rank, pace=IMPATIENT, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    warning = reports(job.output)[0]
    assert "for rank 1" in warning
    assert "is stopped" in row(warning, "rank 1")
    assert place(stopped_rank, "awaits") in row(warning, "rank 0")
    assert "kill -CONT" in warning


def crossed_but_asynchronous():
    groups = [dist.new_group(), dist.new_group()]
    first, second = groups if dist.get_rank() == 0 else reversed(groups)
    work = dist.all_reduce(torch.ones(1), group=first, async_op=True)
    wait_until(lambda: len(incidents(".")) >= 2)
    dist.all_reduce(torch.ones(1), group=second)
    work.wait()


@needs_recorder
def test_asynchronous_collectives_in_crossed_order_are_only_slow(tmp_path):
    job = run_watched(crossed_but_asynchronous, pace=IMPATIENT, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    assert {each["kind"] for each in incidents(tmp_path)} == {"stall"}


def uneven_sends_then_a_slow_rank():
    # Sends and receives advance gloo's sequence number on two ranks only.
    if dist.get_rank() == 0:
        dist.send(torch.ones(1), 1)
        dist.all_reduce(torch.ones(1))
        dist.barrier()
    elif dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0)
        wait_until(lambda: len(incidents(".")) >= 2)
        dist.all_reduce(torch.ones(1))
        dist.barrier()
    else:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        dist.barrier()
        work.wait()


def crossed_with_a_background_thread():
    side = dist.new_group()

    def serve():
        dist.all_reduce(torch.ones(1), group=side)
        wait_until(lambda: len(incidents(".")) >= 2)
        dist.all_reduce(torch.ones(1), group=side)

    if dist.get_rank() == 0:
        for _ in range(2):
            dist.all_reduce(torch.ones(1), group=side)
        dist.barrier()
    else:
        thread = threading.Thread(target=serve)
        thread.start()
        dist.barrier()
        thread.join()


@pytest.mark.parametrize(
    ("scene", "world"),
    [
        (uneven_sends_then_a_slow_rank, 3),
        pytest.param(crossed_with_a_background_thread, 2, marks=needs_recorder),
    ],
)
def test_schedules_that_only_look_stuck_finish(tmp_path, scene, world):
    job = run_watched(scene, world=world, pace=IMPATIENT, cwd=tmp_path)
    assert not any(job.exit_codes), job.output
    assert {each["kind"] for each in incidents(tmp_path)} == {"stall"}


def past_the_timeout():
    group = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() == 1:
        while not incidents("."):
            time.sleep(5)  # tokenizing
        return
    dist.barrier(group)  # awaits


@pytest.mark.slow
def test_the_state_is_told_when_the_timeout_strikes(tmp_path):
    job = run_watched(past_the_timeout, cwd=tmp_path)
    assert "Timed out waiting 2000ms" in str(job.errors[0])
    report = only_report(job)
    assert "the timeout struck while rank 0 waited for rank 1" in report
    assert place(past_the_timeout, "awaits") in row(report, "rank 0")
    assert place(past_the_timeout, "tokenizing") in row(report, "rank 1")
    assert "safestep.set_timeout" in report


def queued_behind_the_timeout():
    group = dist.new_group(timeout=timedelta(seconds=1))
    if dist.get_rank() == 1:
        return wait_until(lambda: failures("."))
    # More than gloo runs at once, as DDP's buckets may be.
    queued = [dist.all_reduce(torch.ones(1), group=group, async_op=True) for _ in range(4)]
    return queued[-1].wait()


def test_a_collective_that_fails_by_anothers_timeout_has_timed_out_too(tmp_path):
    job = run_watched(queued_behind_the_timeout, cwd=tmp_path)
    assert "Timed out" not in str(job.errors[0])
    assert " timed out" in failures(tmp_path)[0]["message"]


def aborted_by_a_timer():
    """NCCL's watchdog thread ends a rank this way when its timeout strikes."""

    def strike():
        wait_until(lambda: incidents("."))
        ctypes.CDLL(None).abort()

    if dist.get_rank() == 0:
        threading.Thread(target=strike).start()
        dist.barrier()  # awaits
    wait_until(lambda: failures("."))


def test_the_state_is_repeated_when_the_timeout_is_an_abort(tmp_path):
    job = run_watched(aborted_by_a_timer, pace=IMPATIENT, cwd=tmp_path)
    assert job.exit_codes == [-signal.SIGABRT, 0]
    assert "safestep: the job failed while rank 0 waited for rank 1" in job.output
    death = reports(job.outputs[0])[-1]
    assert "died of SIGABRT" in death and "The last stall warning" in death
    assert place(aborted_by_a_timer, "awaits") in death
