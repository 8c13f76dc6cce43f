"""Stops and resumes under real launchers, which pass signals on and end ranks in their own ways."""

import dataclasses
import itertools
import json
import sys

import pytest

from tests.harness import launch
from tests.harness.launchers import launcher_command
from tests.recovery.preempted import PHASES, Spec, finish
from tests.recovery.test_stop_and_resume import SAVED

MODULE = "tests.recovery.preempted"
SPECS = {
    "torchrun": Spec("trainer"),
    "deepspeed": Spec("trainer", "zero2"),
    "lightning": Spec("lightning", options={"devices": 2}),
}
# torchrun has one code for every failure.
EXIT_CODES = {"torchrun": 1, "deepspeed": 75, "lightning": 75}


def run(launcher, spec, folder):
    folder.mkdir(exist_ok=True)
    is_own = launcher == "lightning"
    words = [sys.executable, "-m"] if is_own else launcher_command(launcher, module=True)
    return launch([*words, MODULE, json.dumps(dataclasses.asdict(spec))], folder)


def check(launcher, tmp_path, *signals, epochs):
    # Each start has other arguments, and the last has another script.
    spec = SPECS[launcher].but(epochs=epochs, policy={"recover": True, "job_name": "preempted"})
    for each in signals:
        done = run(launcher, spec.but(signals=[each]), tmp_path / "run")
        assert len(SAVED.findall(done.stdout)) == 1, done.stdout
        assert "the rest of the script" not in done.stdout
        assert done.returncode == (1 if each[1] == "launcher" else EXIT_CODES[launcher]), (
            done.stdout
        )
    assert not list(tmp_path.glob("run/safestep-logs/*/*fail*"))
    # The harness starts ranks much faster.
    spec = spec.but(options={})
    unbroken = finish(spec.stock(), tmp_path / "stock")
    last = finish(spec, tmp_path / "run")
    assert "resuming after step" in last.output
    assert last.results == unbroken.results


@pytest.mark.slow
def test_torchrun_passes_its_sigterm_on(tmp_path):
    check("torchrun", tmp_path, ("SIGTERM", "launcher", "forward", 3), epochs=2)


@pytest.mark.exhaustive
def test_deepspeeds_launcher_passes_its_sigterm_on_to_one_rank_at_a_time(tmp_path):
    check("deepspeed", tmp_path, ("SIGTERM", "launcher", "forward", 3), epochs=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", SPECS)
@pytest.mark.parametrize("phase", PHASES)
def test_each_signal_to_one_rank_and_to_all(launcher, phase, tmp_path):
    count = 3 if phase == "evaluation" else 1
    pairs = itertools.product(("SIGTERM", "SIGUSR1"), (1, "all"))
    check(launcher, tmp_path, *((*pair, phase, count) for pair in pairs), epochs=9)


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", SPECS)
def test_one_stop_under_each_launcher(launcher, tmp_path):
    check(launcher, tmp_path, ("SIGTERM", 0, "backward", 3), epochs=2)
