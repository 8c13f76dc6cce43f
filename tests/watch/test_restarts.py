"""`safestep report` joins a job's restarts, here those of hand-written loops."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import safestep
from safestep.cli import main
from tests.harness import run_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="failure records need Linux")


def loop(fails_at, kind, keeps_guard, arguments):
    """Saves every third of 12 steps, and goes on from its checkpoint."""
    sys.argv[1:] = arguments
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    parts = {"model": model, "optimizer": getattr(torch.optim, kind)(model.parameters(), lr=0.1)}
    guard = safestep.protect(model, parts["optimizer"])
    parts |= {"guard": guard} if keeps_guard else {}
    saved = torch.load("last.pt") if Path("last.pt").exists() else {"step": 0}
    for name in saved.keys() & parts.keys():
        parts[name].load_state_dict(saved[name])
    for step in range(saved["step"] + 1, 13):
        loss = model(torch.ones(2)).sum()
        if step == fails_at:
            raise ZeroDivisionError
        guard.check(loss).backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
        if step % 3 == 0:
            torch.save({"step": step, **{k: v.state_dict() for k, v in parts.items()}}, "last.pt")


def with_exit_record(*args):
    """The harness catches the error that a script would die of."""
    try:
        loop(*args)
    except ZeroDivisionError as error:
        sys.last_value = error
        raise


def run(folder, fails_at, kind="Adam", keeps_guard=False, arguments=(), **env):
    call = with_exit_record, fails_at, kind, keeps_guard, list(arguments)
    job = run_job(*call, world=1, cwd=folder, env=env)
    assert job.exit_codes == [int(fails_at is not None)], job.output


def report(capsys, folder, *words):
    assert main(["report", str(folder), *words]) == 0
    return capsys.readouterr().out


def histories(capsys, folder):
    told = json.loads(report(capsys, folder, "--json"))["histories"]
    return [[(a["resumed_from"], a["steps_lost"]) for a in each["attempts"]] for each in told]


@pytest.mark.parametrize(("kind", "keeps_guard"), [("Adam", False), ("SGD", True)])
def test_each_restart_is_told_with_the_steps_that_it_lost(tmp_path, capsys, kind, keeps_guard):
    for fails_at in (5, 9, None):
        run(tmp_path, fails_at, kind, keeps_guard)
    logs = tmp_path / "safestep-logs"
    assert histories(capsys, logs) == [[(None, 2), (3, 3), (6, None)]]
    text = report(capsys, logs)
    assert text.splitlines()[0].endswith("finished at step 12, after 2 restarts")
    assert "5 steps taken again after restarts" in text
    assert "failed: ZeroDivisionError in step 9 " in text
    assert f"{tmp_path / 'last.pt'} (step 12, complete)" in text


def test_steps_that_nothing_counts_are_not_guessed(tmp_path, capsys):
    run(tmp_path, 5, "SGD")
    run(tmp_path, None, "SGD", TORCHELASTIC_RESTART_COUNT="1")
    assert histories(capsys, tmp_path / "safestep-logs") == [[(None, None), (None, None)]]
    text = report(capsys, tmp_path / "safestep-logs")
    assert "finished at step 9 (counted from this start)" in text
    assert "an unknown number of steps taken again" in text


def test_another_job_and_a_fresh_start_are_no_restarts_and_leave_nothing(tmp_path):
    run(tmp_path, 5)
    run(tmp_path, None, arguments=["--lr=1"])
    os.remove(tmp_path / "last.pt")
    run(tmp_path, None)
    assert len(list((tmp_path / "safestep-logs").iterdir())) == 1


def test_records_that_are_damaged_or_go_round_in_a_circle_still_open(tmp_path, capsys):
    links = {"a": "b", "b": "a", "c": "c", "d": "gone", "e": "d", "f": "d", "g": 7}
    for name, previous in links.items():
        (tmp_path / name).mkdir()
        record = {"version": 1, "time": 1, "previous": previous, "first_step": 3}
        (tmp_path / name / "restart.json").write_text(json.dumps(record | {"resumed_from": "x"}))
    assert histories(capsys, tmp_path) == [[(None, None), (None, None)]]
    assert "Damaged or of another version: restart.json" in report(capsys, tmp_path)
