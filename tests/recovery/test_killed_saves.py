"""A two-rank save is killed at a file operation. The next run ends as the unbroken one does."""

import signal
from functools import partial

import pytest

from tests.harness import run_job, run_ranks
from tests.recovery import saving_jobs as jobs
from tests.recovery.saving_jobs import resume_each, run_and_die

# Without a watchdog a job starts sooner, and nothing here depends on one.
quiet_run = partial(run_and_die, watchdog="off")

# For each front end, a few (rank, operation) at which a run without safestep loses most.
WORST_POINTS = {
    jobs.trainer: [(0, "write optimizer.pt"), (1, "open rng_state_1.pth")],
    jobs.trainer_on_zero2: [],
    jobs.accelerate_numbered: [(0, "write model.safetensors")],
    jobs.accelerate_named: [(1, 0)],
    jobs.engine: [(0, "open safestep-done-0.json")],
    jobs.lightning: [],
    jobs.lightning_on_zero2: [(1, "write zero_pp_rank_1_mp_rank_00_optim_states.pt")],
    jobs.torch_save: [(0, "write step_4.pt")],
    jobs.distributed_checkpoint: [],
    jobs.distributed_checkpoint_in_place: [(1, "open __1_0.distcp")],
}


def name_of(front):
    return front.__name__


def kill_and_resume(front, tmp_path, points=None):
    unbroken = run_ranks(quiet_run, front, str(tmp_path / "unbroken"))
    if points is None:
        points = [(rank, n) for rank, (_, seen) in enumerate(unbroken) for n in range(len(seen))]
        print(f"{name_of(front)}: {len(points)} points", [seen for _, seen in unbroken])
    folders = [str(tmp_path / f"killed-{number}" / "out") for number in range(len(points))]
    for folder, (rank, operation) in zip(folders, points, strict=True):
        job = run_job(quiet_run, front, folder, rank, operation)
        # The ranks race to make the folder, so a rank's last number may not come up.
        may_live = isinstance(operation, int) and operation >= len(unbroken[rank][1]) - 2 > 0
        assert job.exit_codes[rank] in (-signal.SIGKILL, *[0] * may_live), (operation, job.output)
    resumed = run_ranks(resume_each, front, folders, deadline_s=900)
    # A save over the only checkpoint can leave nothing to resume from.
    first_steps = (1, 3, 5) if front is jobs.distributed_checkpoint_in_place else (3, 5)
    first_steps += (None,)  # after a run that lived
    for (expected, _), outcomes in zip(unbroken, resumed, strict=True):
        for point, (weights, first_step) in zip(points, outcomes, strict=True):
            assert first_step in first_steps, point
            assert weights == expected, point
    return points


@pytest.mark.parametrize("front", [f for f, points in WORST_POINTS.items() if points], ids=name_of)
def test_at_the_worst_points(front, tmp_path):
    kill_and_resume(front, tmp_path, WORST_POINTS[front])


@pytest.mark.exhaustive
@pytest.mark.parametrize("front", WORST_POINTS, ids=name_of)
def test_at_every_file_operation(front, tmp_path):
    assert kill_and_resume(front, tmp_path)
