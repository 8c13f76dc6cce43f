"""The checkpoint that the report tells a job to go on from."""

import json
import time

import pytest
import torch

from tests.cli.jobs import output

RISE = {"kind": "health", "cause": "divergence", "action": "raise", "step": 35, "good_step": 24}
ROLLBACK = {**RISE, "kind": "rollback", "action": "rollback", "checkpoint_step": 20}


@pytest.mark.parametrize(
    ("incident", "change", "told"),
    [
        ({}, None, "30.pt (step 30, complete)"),
        ({}, "cut", "20.pt (step 20, complete)"),
        ({}, "move", "30.pt (step 30, not found from here)"),
        ({}, "rename", "last.pt (complete)"),
        (RISE, None, "20.pt (step 20, complete), the last from before the loss rose (step 24)"),
        ({**RISE, "checkpoint": "out/10.pt"}, None, "10.pt (step 10, complete), the last from"),
        ({**RISE, "good_step": 5}, None, "none from before the loss rose (step 5) is on record"),
        (ROLLBACK, None, "30.pt (step 30, complete)\n"),
    ],
)
def test_the_checkpoint_to_use(tmp_path, state, capsys, incident, change, told):
    (out := tmp_path / "out").mkdir()
    (run := tmp_path / "run").mkdir()
    now, steps = time.time(), [30] if change == "rename" else [10, 20, 30]
    for step in steps:
        torch.save(torch.ones(100), out / f"{step}.pt")
    saves = [{"path": f"{out}/{n}.pt", "step": n, "time": now + n / 100} for n in steps]
    record = {"folder": str(run), "working_folder": str(tmp_path), "saves": saves, "step": 35}
    record |= {"version": 1, "time": now, "ending": {"how": "raised", "cause": "KeyError"}}
    (run / "progress.json").write_text(json.dumps(record))
    (run / "incidents.jsonl").write_text(json.dumps({"version": 1, "time": now, **incident}))
    if change == "cut":
        (out / "30.pt").write_bytes((out / "30.pt").read_bytes()[:-100])
    elif change == "move":
        out.rename(tmp_path / "elsewhere")
    elif change == "rename":
        (out / "30.pt").rename(out / "last.pt")
    report = output(capsys, "report", run)
    assert told in report.partition("  Checkpoint  ")[2].partition("  Next")[0]
    assert ("15 steps rolled back" in report) == (incident is ROLLBACK)
