"""`safestep report` names the host that failed first, and how it ended."""

import json

import pytest

from safestep.cli import main

WRITER = {"version": 1, "time": 100.0, "host": "healthy", "world_size": 2, "message": "text"}
SILENT = {"kind": "host", "cause": "silent", "culprit_hosts": ["lost"], "since": 40.0}
HANG = {"kind": "hang", "cause": "stall_limit", "culprit_hosts": ["lost"], "time": 200.0}
CUT_OFF = {**SILENT, "host": "lost", "culprit_hosts": ["healthy"], "since": 39.0}


@pytest.mark.parametrize(
    ("incidents", "host", "end"),
    [
        ([HANG], "Host: healthy", "failed: hang"),
        ([{**HANG, "culprit_end": "killed"}], "Failed first: lost", "failed: killed"),
        ([SILENT], "Failed first: lost", "unknown"),
        ([SILENT, {**SILENT, "cause": "back"}], "Host: healthy", "unknown"),
        (
            [CUT_OFF, {**SILENT, "has_store": True}, {**HANG, "culprit_end": "silent"}],
            "Failed first: lost",
            "failed: silent host",
        ),
        ([{**SILENT, "culprit_hosts": 7, "since": "x"}], "Host: healthy", "unknown"),
    ],
)
def test_the_blame(incidents, host, end, tmp_path, capsys):
    lines = (json.dumps(WRITER | incident) + "\n" for incident in incidents)
    (tmp_path / "incidents.jsonl").write_text("".join(lines))
    assert main(["report", str(tmp_path)]) == 0
    report = capsys.readouterr().out
    assert f"  {host}\n" in report and f"  End: {end}" in report
