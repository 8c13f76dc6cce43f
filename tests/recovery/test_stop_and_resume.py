"""With recover, all ranks save one step on a signal, and the same command ends as if unbroken."""

import itertools
import json
import os
import re
import time

import pytest
import torch

from tests.contract.setups import stock_cannot_run
from tests.harness import run_job, run_ranks
from tests.recovery import preempted
from tests.recovery.preempted import PHASES, Spec, finish, start, train

FRONTS = ["trainer", "lightning"]
DIFFERS = "differs from a run that was never stopped"
SAVED = re.compile(r"[Ss]aved step (\d+) to (.*)\. Run the same command to go on\.")


def stop(spec, folder, *signals, **options):
    """Returns the step that was saved, and the job."""
    job = start(spec.but(signals=signals), folder, **options)
    assert set(job.exit_codes) == {75}, job.output
    ((step, path),) = SAVED.findall(job.output)
    assert (folder / path).exists()
    assert "the rest of the script" not in job.output
    assert "Traceback" not in job.output, job.output
    return int(step), job


def check_stops(spec, tmp_path, *signals):
    """One job goes through each stop in turn. Returns the steps that were saved."""
    if why := stock_cannot_run(spec.setup):
        pytest.skip(why)
    unbroken = finish(spec.stock(), tmp_path / "stock")
    stops = [stop(spec, tmp_path / "run", each) for each in signals]
    last = finish(spec, tmp_path / "run")
    assert f"resuming after step {stops[-1][0]}, from " in last.output
    assert last.results == unbroken.results, last.output
    for job in [*(job for _, job in stops), last]:
        assert DIFFERS not in job.output, job.output
    assert not list(tmp_path.glob("run/safestep-logs/*/*fail*"))
    return [step for step, _ in stops]


@pytest.mark.slow
@pytest.mark.parametrize("front", FRONTS)
def test_a_job_goes_through_a_stop_in_each_phase(front, tmp_path):
    steps = check_stops(
        Spec(front, epochs=5),
        tmp_path,
        ("SIGTERM", 1, "forward", 1),
        ("SIGUSR1", 0, "backward", 6),  # in the epoch's last step
        ("SIGTERM", "all", "loading", 1),
        ("SIGUSR1", "all", "evaluation", 4),
        ("SIGTERM", 0, "saving", 1),
    )
    assert steps == {"trainer": [1, 4, 5, 7, 11], "lightning": [1, 4, 5, 9, 13]}[front]
    logs = sorted(tmp_path.glob("run/safestep-logs/*/incidents.jsonl"))
    incidents = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    assert sorted((e["step"], e["cause"], e["ranks"]) for e in incidents if e["kind"] == "stop")[
        :2
    ] == [(1, "SIGTERM", [1]), (4, "SIGUSR1", [0])]


@pytest.mark.exhaustive
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("phase", PHASES)
def test_each_signal_to_each_target(front, phase, tmp_path):
    count = 3 if phase == "evaluation" else 1
    pairs = itertools.product(("SIGTERM", "SIGUSR1"), (0, 1, "all"))
    spec = Spec(front, epochs=8 if phase in ("evaluation", "saving") else 2)
    check_stops(spec, tmp_path, *((*pair, phase, count) for pair in pairs))


@pytest.mark.parametrize(
    ("front", "back"),
    [
        ("trainer", "zero3"),
        ("lightning", "fsdp2"),
        pytest.param("trainer", "fsdp2", marks=pytest.mark.stand_in),
        pytest.param("lightning", "zero3", marks=pytest.mark.exhaustive),
        *(
            pytest.param(front, back, marks=pytest.mark.exhaustive)
            for front, back in itertools.product(FRONTS, ("zero1", "zero2"))
        ),
    ],
)
@pytest.mark.slow
def test_sharded_state(front, back, tmp_path):
    signals = ("SIGTERM", 1, "backward", 3), ("SIGUSR1", 0, "forward", 4)
    assert check_stops(Spec(front, back, epochs=2), tmp_path, *signals) == [2, 4]


@pytest.mark.exhaustive
@pytest.mark.parametrize("finds_unused", [True, False])
def test_three_ranks_are_exact_or_told_that_rounding_may_differ(finds_unused, tmp_path):
    spec = Spec("trainer", epochs=1, options={"ddp_find_unused_parameters": finds_unused})
    stop(spec, tmp_path / "run", ("SIGTERM", 2, "forward", 3), world=3)
    last = finish(spec, tmp_path / "run", world=3)
    assert ("On ranks 0-2: rounding" in last.output) is not finds_unused
    weights = last.results[0][0]
    unbroken = finish(spec.stock(), tmp_path / "stock", world=3).results[0][0]
    assert weights == unbroken or not finds_unused
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=1e-5)


@pytest.mark.exhaustive
def test_the_process_that_has_forked_lightnings_ranks_exits_with_75_too(tmp_path):
    spec = Spec("lightning", "single", options={"start_method": "fork", "devices": 2})
    assert stop(spec, tmp_path, ("SIGTERM", 1, "forward", 3))[0] == 2
    assert "resuming after step 2," in finish(spec, tmp_path).output


@pytest.mark.parametrize("front", FRONTS)
def test_workers_that_get_the_signal_too_and_their_random_transforms(front, tmp_path):
    spec = Spec(front, "single", workers=2, epochs=2)
    assert check_stops(spec, tmp_path, ("SIGTERM", "all", "forward", 11)) == [6]


@pytest.mark.parametrize("front", FRONTS)
def test_a_long_evaluation_is_left_and_held_again(front, tmp_path):
    spec = Spec(front, epochs=2, cuts_evaluation=True)
    steps = check_stops(spec, tmp_path, ("SIGTERM", 0, "evaluation", 4))
    assert steps == [3 if front == "trainer" else 4]


@pytest.mark.parametrize("front", FRONTS)
def test_a_signal_in_the_last_step_adds_no_step(front, tmp_path):
    spec = Spec(front, "single", options={"max_steps": 6})
    assert check_stops(spec, tmp_path, ("SIGTERM", 0, "forward", 12)) == [6]


@pytest.mark.parametrize("front", FRONTS)
def test_a_stream_in_its_second_pass(front, tmp_path):
    spec = Spec(front, "single", streams=True, options={"max_steps": 11})
    signals = ("SIGTERM", 0, "forward", 10), ("SIGTERM", 0, "forward", 6)
    assert check_stops(spec, tmp_path, *signals) == [5, 8]


@pytest.mark.parametrize("front", FRONTS)
def test_rows_are_skipped_where_loading_them_again_takes_too_long(front, tmp_path):
    spec = Spec(front, "single", accumulation=1, epochs=2, jumps=True)
    assert check_stops(spec, tmp_path, ("SIGTERM", 0, "forward", 15)) == [15]


@pytest.mark.parametrize("front", FRONTS)
def test_persistent_workers_keep_the_order_and_their_streams_are_said_to_differ(front, tmp_path):
    spec = Spec(front, "single", workers=1, persistent=True, random_transforms=False)
    spec = spec.but(options={"eval_strategy": "no"} if front == "trainer" else {})
    unbroken = finish(spec.stock(), tmp_path / "stock")
    stop(spec, tmp_path / "run", ("SIGTERM", "all", "forward", 11))
    last = finish(spec, tmp_path / "run")
    assert last.results == unbroken.results
    assert "On rank 0: random transforms in loader workers, as these are persistent" in last.output


@pytest.mark.parametrize("front", FRONTS)
def test_a_killed_job_goes_on_from_its_periodic_checkpoint(front, tmp_path):
    # Lightning saves to a new folder at each start, and before a plateau scheduler's step.
    options = {"logger": True} if front == "lightning" else {}
    spec = Spec(front, "single", plateau=False, options=options)
    unbroken = finish(spec.stock(), tmp_path / "stock")
    killed = start(spec.but(signals=[("SIGKILL", 0, "forward", 14)]), tmp_path / "run")
    assert killed.exit_codes == [-9]
    last = finish(spec, tmp_path / "run")
    assert f"resuming after step {5 if front == 'trainer' else 4}," in last.output
    assert last.results == unbroken.results


def train_two_folds(stop_in_second):
    """Returns how many steps each call of train() took."""
    steps = []
    for signals in ((), [("SIGTERM", 0, "forward", 3)] * stop_in_second):
        train(Spec("trainer", "single", epochs=2, signals=signals))
        steps.append(preempted.alarm.counts["forward"] // 2)
        os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
    return steps


def test_a_second_training_into_the_same_folder_does_not_resume_from_the_first(tmp_path):
    options = {"world": 1, "backend": None, "cwd": tmp_path}
    assert run_job(train_two_folds, True, **options).exit_codes == [75]
    assert (tmp_path / "out" / "checkpoint-2").exists()
    (steps,) = run_ranks(train_two_folds, False, **options)
    assert steps[0] < 8  # old releases save nothing at the end
    assert steps[1] == 6


@pytest.mark.parametrize("front", FRONTS)
def test_a_stock_checkpoint_resumes_and_what_differs_is_said(front, tmp_path):
    spec = Spec(front, "single")
    start(spec.stock().but(signals=[("SIGKILL", 0, "forward", 14)]), tmp_path)
    last = finish(spec, tmp_path, env={"SAFESTEP_JOB_NAME": "unnamed-0"})  # as a message advises
    assert last.results[0][1] == 12
    assert DIFFERS in last.output


def test_a_named_checkpoint_is_the_start_and_the_same_command_goes_on(tmp_path):
    spec = Spec("trainer", "single")
    unbroken = finish(spec, tmp_path)
    again = spec.but(named_checkpoint="out/checkpoint-5")
    assert stop(again, tmp_path, ("SIGTERM", 0, "forward", 3))[0] == 7
    last = finish(again, tmp_path)
    assert "resuming after step 7," in last.output
    assert last.results == unbroken.results


@pytest.mark.parametrize("front", FRONTS)
def test_the_deadline(front, tmp_path):
    step, job = stop(Spec(front, policy={"recover": True, "deadline": 0.001}), tmp_path)
    assert step == 1
    assert "safestep: the deadline is near. All ranks saved step 1" in job.output
    far = {"SLURM_JOB_END_TIME": str(int(time.time()) + 10**5)}
    assert finish(Spec(front), tmp_path, env=far).results[0][1] == 12


@pytest.mark.parametrize("front", FRONTS)
def test_a_healthy_run_is_as_in_stock(front, tmp_path):
    spec = Spec(front, epochs=2)
    job = finish(spec, tmp_path / "run")
    assert job.results == finish(spec.stock(), tmp_path / "stock").results
    assert [line for line in job.output.splitlines() if "safestep:" in line][1:] == []
    assert not (tmp_path / "run" / "safestep-logs").exists()
