"""`safestep status`, and the records behind it, for real jobs."""

import functools
import json
import os
import re
import signal
import stat
import sys
import threading
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import safestep
from safestep.cli.runs.view import recorded_runs
from safestep.events import progress, state_folder
from safestep.runtime import runtime
from tests.cli.jobs import die, jobs, output, run, terminate, train
from tests.watch.support import wait_until
from tests.watch.test_deaths import needs_exit_status
from tests.watch.test_report import values

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks at processes")


@pytest.mark.parametrize("world", [None, 2])
def test_a_healthy_job_is_listed_and_leaves_nothing_in_its_folder(tmp_path, state, capsys, world):
    assert not any(run(tmp_path, world=world).exit_codes)
    (job,) = jobs(capsys)
    assert (job["state"], job["step"], job["skipped"]) == ("finished", 12, 0)
    assert job["world_size"] == (world or 1) and job["seconds_per_step"] > 0
    assert (job["checkpoint"]["path"], job["checkpoint"]["step"]) == (f"{tmp_path}/last.pt", 10)
    assert os.listdir(tmp_path) == ["last.pt"]
    text = output(capsys, "status")
    assert ": finished at step 12\n" in text and "  Guarded     Linear " in text

    (record,) = state.iterdir()
    assert "hunter2" not in record.read_text()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (state, record)] == [0o700, 0o600]
    report = output(capsys, "report", tmp_path / "safestep-logs")
    assert ": finished at step 12\n" in report and "  Next        Nothing.\n" in report


def await_state(*wanted):
    wait_until(lambda: [(each.state, each.end.step) for each in recorded_runs()] == [wanted])


def stall_and_go_on():
    runtime.timing.tick_s = runtime.timing.status_s = 0.02

    def pause():
        await_state("running", 3)
        runtime.timing.warn_s = 0.1
        await_state("stalled", 3)

    train(4, fault=(3, 0, pause))


def test_a_job_is_seen_to_run_and_to_stall(tmp_path, state, capsys):
    job = run(tmp_path, stall_and_go_on)
    assert job.exit_codes == [0], job.output
    assert " stalled" in output(capsys, "report", tmp_path / "safestep-logs")


def killed_once_on_record():
    runtime.timing.status_s = 0.02
    await_state("running", 7)
    die(signal.SIGKILL)


def test_a_job_that_was_killed_does_not_run_for_ever(tmp_path, state, capsys):
    run(tmp_path, train, 12, (), (7, 0, killed_once_on_record))
    assert "failed: killed, with no record of how, last seen in step 7" in output(capsys, "status")
    assert "2 steps since the checkpoint" in output(capsys, "report", tmp_path / "safestep-logs")

    (path,) = state.glob("*.json")
    record = json.loads(path.read_text()) | {"process": "another host 1"}
    for age_s, expected in [(0, "running"), (200, "stalled"), (3600, "failed")]:
        then = time.time() - age_s
        path.write_text(json.dumps(record | {"time": then, "moved": then}))
        assert [job["state"] for job in jobs(capsys)] == [expected]


def fail():
    raise KeyError


def test_an_error_skips_and_a_resume(tmp_path, state, capsys):
    run(tmp_path, train, 6)
    run(tmp_path, train, 12, [3], (8, 0, fail))
    first, second = jobs(capsys)
    assert (first["state"], first["step"]) == ("finished", 6)
    told = [second[key] for key in ("state", "cause", "step", "skipped")]
    assert told == ["failed", "KeyError", 8, 1]
    report = output(capsys, "report", tmp_path / "safestep-logs")
    assert f"{tmp_path}/last.pt (step 5, complete)" in report
    assert "3 steps since the checkpoint, 1 step skipped" in report
    assert "Skipped for loss: once, in step 7" in report

    for path in state.iterdir():  # as for a colleague
        path.unlink()
    assert "failed: KeyError in step 8\n" in output(capsys, "report", tmp_path / "safestep-logs")


def test_steps_that_the_optimizer_has_not_counted_are_still_the_jobs(tmp_path, state, capsys):
    for step in (8, 14, 17):
        run(tmp_path, train, 20, [3], (step, 0, fail))
    assert [job["step"] for job in jobs(capsys)] == [8, 14, 17]
    report = output(capsys, "report", tmp_path / "safestep-logs")
    assert "2 steps since the checkpoint, 5 steps taken again after restarts" in report


@needs_exit_status
def test_a_rank_that_is_preempted_has_not_hung(tmp_path, state, capsys):
    run(tmp_path, train, 6, world=2)
    run(tmp_path, train, 12, (), (8, 1, terminate), world=2)
    report = output(capsys, "report", tmp_path / "safestep-logs")
    assert report.splitlines()[0].endswith(": stopped by SIGTERM in step 8")
    assert "rank 1 got SIGTERM" in report and not re.search(r"\bhang\b", report, re.IGNORECASE)
    assert [job["state"] for job in jobs(capsys)] == ["finished", "stopped"]


def with_home(home):
    os.environ["XDG_STATE_HOME"] = home
    train()


def with_a_home_that_hangs():
    state_folder.make_room = lambda _: threading.Event().wait()
    train()
    runtime.timing.last_status_s = 0.1


@pytest.mark.parametrize("job", [functools.partial(with_home, "/proc/no"), with_a_home_that_hangs])
def test_a_home_that_cannot_be_written_costs_nothing(tmp_path, state, capsys, job):
    done = run(tmp_path, job)
    assert done.exit_codes == [0] and done.output.count("safestep:") == 1, done.output
    assert os.listdir(tmp_path) == ["last.pt"]
    assert "No job is on record" in output(capsys, "status")


def fill_the_record():
    train()
    for number in range(300):
        progress.note_notice("unguarded", f"{number} at s3://me:hunter2@host/x?key=hunter2 " * 99)
        progress.note_save(f"s3://me:hunter2@host/{number}?key=hunter2", time.monotonic())
        progress.note_curve(progress.LOSS, f"Model{number}", ((n, n / 7) for n in range(50_000)))


def test_records_are_bounded_and_hold_no_login(tmp_path, state, capsys):
    state.mkdir(parents=True)
    for number in range(300):
        (old := state / f"old-{number}.json").write_text("{")
        os.utime(old, (number, number))
    assert run(tmp_path, fill_the_record).exit_codes == [0]
    newest, *others = state_folder.record_paths()
    assert len(others) == 199 and others[-1].name == "old-101.json"
    assert newest.stat().st_size < 2**17 and "hunter2" not in newest.read_text()
    (job,) = jobs(capsys)
    assert job["checkpoint"]["path"] == "s3://host/299" and len(job["unguarded"]) == 8
    assert "  Not guarded  0 at s3://host/x 0 at" in output(capsys, "status")


def test_a_full_curve_keeps_its_mean_and_its_highest_value():
    curve = progress.Curve()
    for step in range(1, 100_001):
        curve.add(step, 1e6 if step == 777 else 1.0)
    assert 256 <= len(curve.points) <= 512 and curve.points[-1][0] == 100_000
    assert max(point[2] for point in curve.points) == 1e6
    assert sum(mean * count for _, mean, _, count in curve.points) == pytest.approx(1e6 + 99_999)


def test_unpatch_all_ends_the_thread(in_this_process, state, capsys, monkeypatch):
    monkeypatch.setattr(runtime.timing, "last_status_s", 60)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    train()
    safestep.unpatch_all()
    assert "safestep-status" not in [thread.name for thread in threading.enumerate()]
    assert [job["step"] for job in jobs(capsys)] == [12]


KEYS = "script pid process started began moved stall_s step first_step step_offset pace_s skipped"
KEYS += " stalled_s guarded saves curves ending world_size"


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(fields=st.fixed_dictionaries({}, optional=dict.fromkeys(KEYS.split(), values)))
def test_any_values_give_a_status(tmp_path, state, capsys, fields):
    state.mkdir(parents=True, exist_ok=True)
    record = {"version": 1, "time": 5, "folder": str(tmp_path / "run"), **fields}
    (state / "run.1.json").write_text(json.dumps(record))
    assert len(jobs(capsys)) == 1
    assert "  Checkpoint" in output(capsys, "status")
    assert "  Checkpoint" in output(capsys, "report", tmp_path)
