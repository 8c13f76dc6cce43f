"""Jobs that stand still with no collective pending, and the user's limit on any stall."""

import time

import pytest
import torch
import torch.distributed as dist

import safestep
from safestep.watch import verdict
from safestep.watch.snapshot import LEFT, Snapshot
from tests.harness import run_job
from tests.watch.support import (
    IMPATIENT,
    incidents,
    only_report,
    place,
    reports,
    row,
    run_watched,
    wait_until,
    watch,
)


class StuckStorage(torch.utils.data.Dataset):
    def __init__(self, warnings):
        self.warnings = warnings

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 3:
            wait_until(lambda: len(incidents(".")) >= self.warnings)
        return torch.ones(1)


def train_on_stuck_storage(warnings):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = safestep.protect(model, optimizer)
    for batch in torch.utils.data.DataLoader(StuckStorage(warnings), num_workers=1):  # loads
        guard.check(model(batch).sum()).backward()
        optimizer.step()


def test_loaders_that_all_stall_get_warnings_with_their_line(tmp_path):
    job = run_watched(train_on_stuck_storage, 3, pace=IMPATIENT, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    last = incidents(tmp_path)[-1]
    assert (last["kind"], last["cause"]) == ("stall", "stall")
    assert last["message"] + "\n" in reports(job.output)
    assert "no step and no collective on any rank for" in last["message"]
    assert "waits" in row(last["message"], "ranks 0-1")
    assert place(train_on_stuck_storage, "loads") in row(last["message"], "ranks 0-1")
    assert "data loader" in last["message"] and "the job goes on" in last["message"]


@pytest.mark.parametrize(
    ("world", "backend", "who"), [(2, "gloo", "ranks 0-1"), (1, None, "rank 0")]
)
def test_the_limit_ends_a_stalled_job_and_says_that_it_was_the_limit(tmp_path, world, backend, who):
    options = {"options": {"stall_limit": 4}, "world": world, "backend": backend}
    job = run_watched(train_on_stuck_storage, 99, cwd=tmp_path, **options)
    assert job.exit_codes == [1] * world
    (incident,) = incidents(tmp_path)
    assert (incident["kind"], incident["cause"]) == ("hang", "stall_limit")
    report = incident["message"]
    assert report + "\n" in reports(job.output)
    assert place(train_on_stuck_storage, "loads") in row(report, who)
    assert report.endswith("because it has reached stall_limit=4 s. A deadlock is not proven.")
    assert "goes on" not in report


def receive_what_is_never_sent():
    dist.recv(torch.ones(1), 1 - dist.get_rank())  # receives


def test_the_limit_ends_a_wait_that_has_no_proof_even_if_proofs_only_warn(tmp_path):
    options = {"stall_limit": 1, "watchdog": "warn"}
    job = run_watched(receive_what_is_never_sent, options=options, cwd=tmp_path)
    assert job.exit_codes == [1, 1]
    report = only_report(job)
    assert place(receive_what_is_never_sent, "receives") in row(report, "ranks 0-1")
    assert "stall_limit=1 s" in report and "goes on" not in report


def one_rank_trains_alone():
    alone = dist.new_group([0])
    deadline = time.monotonic() + 5
    while dist.get_rank() == 0 and time.monotonic() < deadline:
        dist.all_reduce(torch.ones(1), group=alone)
        time.sleep(0.01)
    dist.barrier()


@pytest.mark.slow
def test_the_limit_spares_a_job_in_which_any_rank_moves(tmp_path):
    job = run_watched(one_rank_trains_alone, options={"stall_limit": 1.5}, cwd=tmp_path)
    assert job.exit_codes == [0, 0], job.output


def wait_for_a_rank_without_safestep():
    if dist.get_rank() == 0:
        watch(IMPATIENT)
    else:
        wait_until(lambda: incidents("."))
    dist.barrier()


def test_a_rank_that_has_not_started_safestep_is_not_taken_for_dead(tmp_path):
    assert run_job(wait_for_a_rank_without_safestep, cwd=tmp_path).exit_codes == [0, 0]
    message = incidents(tmp_path)[0]["message"]
    assert "has not started safestep" in row(message, "rank 1")
    assert "missing or off on rank 1" in message and "dead," not in message


def rest():
    time.sleep(3)


@pytest.mark.parametrize(
    "setup",
    [
        {"options": {"silence": ["no-progress"]}},
        {"options": {"stall_limit": 0.5}, "backend": None, "world": 1},
    ],
    ids=["silenced", "a launcher, which never trains"],
)
def test_a_rest_that_is_none_of_our_business(tmp_path, setup):
    job = run_watched(rest, pace=IMPATIENT, cwd=tmp_path, **setup)
    assert not any(job.exit_codes)
    assert "safestep" not in job.output


def test_a_limit_without_a_watchdog_is_not_passed_over_in_silence(tmp_path):
    options = {"stall_limit": 9, "watchdog": "off"}
    job = run_watched(int, options=options, cwd=tmp_path)
    assert "stall_limit does nothing" in only_report(job)


@pytest.mark.parametrize(
    ("other", "is_warned"),
    [
        ({"idle_s": 61, "resting": True}, True),
        ({"idle_s": 59, "resting": True}, False),
        ({"idle_s": 479, "step": 7}, False),
        ({"idle_s": 480, "step": 7}, True),
        ({"idle_s": 9999}, False),  # it tokenizes, or the job only runs inference
        ({"ending": LEFT}, False),
    ],
)
def test_when_a_stall_is_worth_a_warning(other, is_warned):
    snapshots = {0: Snapshot(0, idle_s=9999, resting=True), 1: Snapshot(1, **other)}
    assert bool(verdict.quiet_stall(snapshots, warn_s=60)) == is_warned
