"""Jobs that release 597e035 stopped go on, though they recorded no identity."""

import json
import os
import runpy
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import safestep
from safestep.cli import main
from tests.harness import run_job

RELEASED = Path(__file__).parent / "597e035"
# A framework need not load what a later release of itself has saved.
pytestmark = pytest.mark.skipif(
    Version(version("transformers")).major < 5, reason="the fixtures are from transformers 5"
)


def play(name, recover, stop_in):
    if recover:
        safestep.patch_all(recover=True)
    return runpy.run_path(str(RELEASED / "program.py"))[name](stop_in)


def start(name, folder, recover=True, stop_in=None):
    folder.mkdir(exist_ok=True)
    layout = {"world": 2} if name == "trainer" else {"world": 1, "backend": None}
    job = run_job(play, name, recover, stop_in, cwd=folder, **layout)
    assert set(job.exit_codes) == {75 if stop_in else 0}, job.output
    return job


def copy_of(name, tmp_path):
    """With new times, as git and cp leave it."""
    folder = shutil.copytree(RELEASED / name, tmp_path / "job", copy_function=shutil.copyfile)
    for path in [folder, *folder.rglob("*")]:
        os.utime(path)
    return folder


def assert_same_weights(one, other):
    # The first steps were taken by another build of torch.
    torch.testing.assert_close(one[0], other[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_a_stopped_job_ends_with_the_weights_of_an_unbroken_one(name, tmp_path):
    folder = copy_of(name, tmp_path)
    first = start(name, folder, stop_in=1)
    assert "resuming after step 5," in first.output
    last = start(name, folder)
    assert "differs from a run that was never stopped" not in first.output + last.output
    assert last.results[0][1] == 2
    assert_same_weights(last.results[0], start(name, tmp_path / "stock", False).results[0])
    assert not list(folder.rglob(".safestep-attempt.json"))


@pytest.mark.parametrize("keeps_times", [True, False])
def test_each_call_of_a_stopped_script_goes_on_from_its_own(keeps_times, tmp_path):
    folder = copy_of("folds", tmp_path)
    owners = json.loads((folder / "out/.safestep-runs.json").read_text())["owners"]
    for name, (time, *_) in owners.items() if keeps_times else ():
        os.utime(folder / name, ns=(time, time))
    (results,) = start("folds", folder).results
    assert [steps for _, steps in results] == [0 if keeps_times else 8, 5]
    for pair in zip(results, start("folds", tmp_path / "stock", False).results[0], strict=True):
        assert_same_weights(*pair)


@pytest.mark.parametrize(
    ("folder", "newest"),
    [("trainer/out", "checkpoint-5"), ("lightning/lightning_logs/checkpoints", "step=5.ckpt")],
)
def test_its_checkpoints_are_complete(folder, newest):
    assert safestep.latest_checkpoint(RELEASED / folder).endswith(newest)


@pytest.mark.parametrize("name", ["trainer", "lightning"])
def test_the_report_joins_its_runs(name, capsys):
    main(["report", str(RELEASED / name / "safestep-logs"), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [(run["end"]["how"], run["end"]["step"]) for run in report["runs"]] == [
        ("stopped", 3),
        ("stopped", 5),
    ]
    (history,) = report["histories"]
    assert [attempt["resumed_from"] for attempt in history["attempts"]] == [None, 3]
