"""Without recover: the frameworks' own saves on a signal finish, and other signals are stock's."""

import os
import re
import signal

import pytest
import transformers

import safestep
from tests.recovery.preempted import Spec, finish, has_save_on_exception, start
from tests.recovery.test_stop_and_resume import stop

OFF = {"policy": {}, "own_save": True}
ONE_RANK = (("SIGTERM", 1, "forward", 3),)
UNEVENLY = (("SIGTERM", 0, "forward", 3), ("SIGTERM", 1, "saving", 1))
has_jit = pytest.mark.skipif(
    "enable_jit_checkpoint" not in transformers.TrainingArguments.__dataclass_fields__,
    reason="this Trainer has no enable_jit_checkpoint",
)


@pytest.fixture
def scontrol(tmp_path):
    """The variables under which Lightning's call of scontrol is written down."""
    program = tmp_path / "bin" / "scontrol"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


@has_jit
@pytest.mark.parametrize("signals", [ONE_RANK, UNEVENLY], ids=["one rank", "unevenly"])
def test_trainers_jit_checkpoint(signals, tmp_path):
    job = finish(Spec("trainer", signals=signals, **OFF), tmp_path)
    assert [step for _, step, _ in job.results] == [2, 2]
    folder = tmp_path / "out" / "checkpoint-2"
    assert safestep.latest_checkpoint(folder.parent) == str(folder)
    assert {"rng_state_0.pth", "rng_state_1.pth", "optimizer.pt"} < set(os.listdir(folder))
    assert not (folder / "checkpoint-is-incomplete.txt").exists()


@has_jit
def test_recover_goes_before_the_jit_checkpoint(tmp_path):
    assert stop(Spec("trainer", own_save=True), tmp_path, *ONE_RANK)[0] == 2


@pytest.mark.parametrize(
    ("signals", "step"),
    [(ONE_RANK, 2), (UNEVENLY, 2), ((("SIGTERM", 0, "evaluation", 3),), 4)],
    ids=["one rank", "unevenly", "in the last validation"],
)
def test_lightnings_sigterm(signals, step, tmp_path):
    if signals is UNEVENLY and not has_save_on_exception():
        pytest.skip("this Lightning does not save on an exception")
    job = start(Spec("lightning", epochs=1, signals=signals, **OFF), tmp_path)
    assert job.exit_codes == [0, 0], job.output
    assert (
        re.findall(r"(\w+) after step (\d+)", job.output) == [("SIGTERMException", str(step))] * 2
    )
    if has_save_on_exception():
        assert safestep.latest_checkpoint(tmp_path / "out").endswith(f"step={step}.ckpt")


def test_lightnings_sigterm_does_not_wait_for_a_long_validation(tmp_path):
    signals = [("SIGTERM", "all", "evaluation", 3)]
    spec = Spec("lightning", signals=signals, cuts_evaluation=True, **OFF)
    job = start(spec, tmp_path)
    assert job.output.count("SIGTERMException after step 4") == 2, job.output


def test_lightnings_requeue_saves_once_and_training_goes_on(tmp_path, scontrol):
    signals = ("SIGUSR1", 1, "forward", 3), ("SIGUSR1", 0, "forward", 6)
    spec = Spec("lightning", epochs=1, signals=signals, options={"requeues": True}, **OFF)
    assert [step for _, step, _ in finish(spec, tmp_path, env=scontrol).results] == [4, 4]
    assert [path.name for path in tmp_path.glob("hpc_*")] == ["hpc_ckpt_1.ckpt"]
    assert (tmp_path / "requeued").read_text() == "requeue 77\n"


def test_with_recover_lightning_still_requeues_and_its_second_save_resumes(tmp_path, scontrol):
    spec = Spec("lightning", epochs=2, own_save=True, options={"requeues": True})
    assert stop(spec, tmp_path / "run", ("SIGUSR1", 1, "forward", 3), env=scontrol)[0] == 2
    assert (tmp_path / "run" / "requeued").read_text() == "requeue 77\n"
    assert not list(tmp_path.glob("run/hpc_*"))
    assert finish(spec, tmp_path / "run").results == finish(spec.stock(), tmp_path / "a").results


@pytest.mark.parametrize(
    ("front", "name"), [("trainer", "SIGTERM"), ("trainer", "SIGUSR1"), ("lightning", "SIGUSR1")]
)
def test_a_signal_that_the_framework_does_not_handle_ends_the_job_as_in_stock(
    front, name, tmp_path
):
    spec = Spec(front, policy={}, signals=[(name, "all", "forward", 1)])
    for guarded in (False, True):
        job = start(spec.but(guarded=guarded), tmp_path)
        # The slower rank may lose its connection first.
        assert -signal.Signals[name] in job.exit_codes, job.output
        assert set(job.exit_codes) <= {-signal.Signals[name], 1}
        assert not list(tmp_path.glob("out/*"))
