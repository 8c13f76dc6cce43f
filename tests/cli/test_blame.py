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
        ([HANG], "host healthy", "failed: hang"),
        ([{**HANG, "culprit_end": "killed"}], "Failed first  lost", "failed: killed"),
        ([SILENT], "Failed first  lost", "unknown"),
        ([SILENT, {**SILENT, "cause": "back"}], "host healthy", "unknown"),
        (
            [CUT_OFF, {**SILENT, "has_store": True}, {**HANG, "culprit_end": "silent"}],
            "Failed first  lost",
            "failed: silent host",
        ),
        ([{**SILENT, "culprit_hosts": 7, "since": "x"}], "host healthy", "unknown"),
    ],
)
def test_the_blame(incidents, host, end, tmp_path, capsys):
    lines = (json.dumps(WRITER | incident) + "\n" for incident in incidents)
    (tmp_path / "incidents.jsonl").write_text("".join(lines))
    assert main(["report", str(tmp_path)]) == 0
    report = capsys.readouterr().out
    assert host in report and report.startswith(f"The job: {end}")
    assert ("Failed first" in report) == ("lost" in host)


GONE = {"kind": "hang", "cause": "departure", "ranks": [1], "time": 200.0}


@pytest.mark.parametrize(
    ("hang", "rank", "time", "end"),
    [
        ({**GONE, "culprit_end": "left"}, 1, 199, "stopped by SIGTERM"),
        ({**GONE, "culprit_end": "killed"}, 1, 201, "stopped by SIGTERM"),
        ({**GONE, "cause": "mismatch", "ranks": []}, 0, 199, "stopped by SIGTERM"),
        # The launcher's answer to a failure.
        ({**GONE, "culprit_end": "left"}, 1, 201, "failed: hang"),
        ({**GONE, "culprit_end": "killed"}, 0, 199, "failed: killed"),
        ({**GONE, "cause": "mismatch", "ranks": []}, 0, 201, "failed: hang"),
        # The script has handled it, and gone on for an hour.
        ({**GONE, "time": 4000.0}, 1, 199, "failed: hang"),
    ],
)
def test_a_hang_is_a_stop_only_if_the_signal_came_first(hang, rank, time, end, tmp_path, capsys):
    (tmp_path / "incidents.jsonl").write_text(json.dumps(WRITER | hang))
    signal = {"version": 1, "time": time, "rank": rank, "cause": "SIGTERM"}
    (tmp_path / "signals.log").write_text(json.dumps(signal))
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith(f"The job: {end}\n")
