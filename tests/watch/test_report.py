"""`safestep report`, on the files of real jobs and on damaged ones."""

import contextlib
import importlib.machinery
import json
import math
import os
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel

import safestep
from safestep.cli import main
from tests.watch.support import IMPATIENT, incidents, place, run_watched, wait_until
from tests.watch.test_deaths import needs_exit_status, read_truncated
from tests.watch.test_hangs import uneven_gather


def skips_stall_and_crash():
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = safestep.protect(model, optimizer)
    for step in range(1, 9):
        poison = math.nan if (step, dist.get_rank()) in [(2, 1), (4, 1), (5, 0)] else 1.0
        loss = model(torch.ones(2)).sum() * poison
        if (step, dist.get_rank()) == (6, 0):
            wait_until(lambda: any(each["kind"] == "stall" for each in incidents(".")))
        if (step, dist.get_rank()) == (8, 1):
            read_truncated()
        guard.check(loss).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run_watched(skips_stall_and_crash, pace=IMPATIENT, cwd=folder)
    run_watched(uneven_gather, world=3, cwd=folder)
    return folder / "safestep-logs"


def report(capsys, *words):
    assert main(["report", *map(str, words)]) == 0
    return capsys.readouterr().out


def test_what_happened_in_each_run(two_runs, capsys):
    crashed, mismatched = (report(capsys, run) for run in sorted(two_runs.iterdir()))
    assert ": failed: SIGBUS in step 8 " in crashed.splitlines()[0]
    assert "Lost          8 steps since this start, 3 steps skipped" in crashed
    assert "Skipped for loss: 3 times, in steps 2 to 5; 2 from rank 1, 1 from rank 0" in crashed
    assert "Stall (wait)" in crashed
    first_failure = crashed.split("First failure")[1].splitlines()[1]
    assert "died of SIGBUS in step 8 (forward)" in first_failure
    assert place(read_truncated, "bus error") in first_failure
    assert "rank 0  a victim of another rank's end" in crashed
    assert "deadlock at collective 1" in mismatched.split("First failure")[1].splitlines()[1]
    assert "Skipped" not in mismatched
    both = report(capsys, two_runs)
    assert both.startswith(mismatched.splitlines()[0]) and crashed.splitlines()[0] in both


def test_as_json_and_for_one_runs_folder(two_runs, capsys):
    told = json.loads(report(capsys, two_runs, "--json"))
    assert told["version"] == 1
    crashed, mismatched = told["runs"]
    assert crashed["steps"][0]["by_rank"] == {"1": 2, "0": 1}
    assert (crashed["first_failure"]["cause"], crashed["first_failure"]["ranks"]) == ("SIGBUS", [1])
    assert (mismatched["world_size"], mismatched["first_failure"]["ranks"]) == (3, [2])
    assert json.loads(report(capsys, two_runs / crashed["name"], "--json"))["runs"] == [crashed]


def skip_and_end(how):
    sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec("my.train", None)
    sys.argv.append("--token=hunter2")
    safestep.should_skip(True)
    if how == "exception":
        raise KeyError("hunter2")
    if how == "Ctrl-C":
        raise KeyboardInterrupt
    if how == "SIGTERM":
        os.kill(os.getpid(), signal.SIGTERM)
    if how == "caught":
        safestep.patch_all(max_consecutive_skips=0)
        with contextlib.suppress(safestep.SkipBudgetError):
            safestep.should_skip(True)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("return", "finished"),
        ("caught", "finished"),
        ("exception", "failed: KeyError"),
        ("Ctrl-C", "stopped by Ctrl-C"),
        pytest.param("SIGTERM", "stopped by SIGTERM", marks=needs_exit_status),
    ],
)
def test_whose_run_it_was_and_how_it_ended(tmp_path, capsys, how, words):
    variables = {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "2", "HF_TOKEN": "hunter2"}
    run_watched(skip_and_end, how, world=1, cwd=tmp_path, env=variables)
    text = report(capsys, tmp_path / "safestep-logs")
    host = os.uname().nodename
    assert text.startswith(f"-m my.train: {words}") and f"1 rank, host {host}, job 40_2" in text
    assert not any("hunter2" in path.read_text() for path in tmp_path.glob("*/*/*"))


def test_one_run_among_fifty(tmp_path, capsys):
    for number in range(50):
        run = tmp_path / f"20260101-0000{number:02}-abcdef"
        run.mkdir()
        incident = {"version": 1, "kind": "step", "script": f"s{number}.py", "job_id": f"j{number}"}
        lines = [{**incident, "message": f"skip {n}", "parameter": f"w{n}"} for n in range(9)]
        (run / "incidents.jsonl").write_text("\n".join(map(json.dumps, lines)))
    text = report(capsys, tmp_path)
    *_, table, hint = text.split("\n\n")
    rows = [row.split() for row in table.splitlines()[1:]]
    assert len(rows) == 50
    assert rows[17] == ["20260101-000017-abcdef", "j17", "-", "9", "unknown", "s17.py"]
    assert text.startswith("s49.py: unknown") and "... 6 more" in text and "skip 5" not in text
    assert "skip 5" in report(capsys, hint.split()[-1])


def test_half_written_files_and_missing_ranks(two_runs, tmp_path, capsys):
    run = shutil.copytree(min(two_runs.iterdir()), tmp_path / "run")
    for name in ("incidents.jsonl", "failure-rank-1.json"):
        (run / name).write_bytes((run / name).read_bytes()[:-20])
    text = report(capsys, run)
    assert "Skipped for loss: 3 times" in text
    assert "No first failure is on record" in text
    assert "1 line of incidents.jsonl, failure-rank-1.json" in text


def test_text_from_files_stays_text(tmp_path, capsys):
    message = "[bold red]\x1b[2J\x1b]0;title\x07\r\u202e\ud800\nRun forged"
    lines = [
        {"version": 1, "kind": "stall", "message": message},
        {"version": 1, "kind": "from\nthe future"},
        {"version": 2, "kind": "step"},
    ]
    (tmp_path / "incidents.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    text = report(capsys, tmp_path)
    assert "[bold red]\\x1b[2J\\x1b]0;title\\x07\\r\\u202e\\ud800\n      Run forged" in text
    assert "From\\nthe future: once" in text
    assert "1 line of incidents.jsonl" in text


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
KEYS = ["time", "action", "cause", "ranks", "step", "message", "world_size", "signal", "victim"]
KEYS += ["script", "job_id", "how", "losses", "checkpoint", "good_step", "stacks", "fields"]
KINDS = ["step", "stall", "hang", "stop", "sample", "rollback"]
odd_records = st.fixed_dictionaries(
    {"version": st.just(1), "kind": st.sampled_from(KINDS), "rank": values},
    optional=dict.fromkeys(KEYS, values),
)


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(records=st.lists(odd_records, min_size=1, max_size=3))
def test_any_values_give_a_report(tmp_path, capsys, records):
    (tmp_path / "incidents.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "failure-rank-0.json").write_text(json.dumps(records[0]))
    (tmp_path / "ending.json").write_text(json.dumps(records[-1]))
    (tmp_path / "signals.log").write_text(json.dumps(records[-1]))
    assert "\n  Next  " in report(capsys, tmp_path)
    assert len(json.loads(report(capsys, tmp_path, "--json"))["runs"]) == 1


def test_no_folder_and_an_empty_one(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "`safestep status` lists" in report(capsys)
    assert json.loads(report(capsys, "--json"))["runs"] == []
    assert main(["report", str(tmp_path / "nothing")]) == 2
    assert "A healthy run leaves no folder" in capsys.readouterr().err
    assert "No run has left a record" in report(capsys, tmp_path)
