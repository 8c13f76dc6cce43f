"""Each incident reaches each hook once for the job, and no hook can harm the job."""

import contextlib
import copy
import fcntl
import logging
import logging.config
import math
import os
import pickle
import signal
import termios
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safestep
from safestep.events.alerts.hooks import BURST, BurstLimit
from safestep.runtime import runtime
from safestep.watch.sidecar.client import Sidecar
from tests.events.support import (
    SECRET,
    alerts,
    append,
    appending_command,
    await_alerts,
    called,
    slack_command,
    webhook,
)
from tests.harness import run_job, run_ranks
from tests.watch.support import incidents, run_watched, wait_until
from tests.watch.test_deaths import kill, needs_exit_status

LENIENT = {"max_consecutive_skips": 99, "max_skip_rate": 1}


def train(bad_steps, steps=4, **options):
    model = torch.nn.Linear(2, 1)
    model = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = safestep.protect(model, optimizer, policy=safestep.Policy(**options))
    is_last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    for step in range(1, steps + 1):
        poison = math.nan if step in bad_steps and is_last_rank else 1.0
        guard.check(model(torch.ones(2)).sum() * poison).backward()
        optimizer.step()
        optimizer.zero_grad()
    return all(bool(weight.isfinite().all()) for weight in model.parameters())


def train_with_hooks(bad_steps, steps=4, options=()):
    assert safestep.on_incident(append) is safestep.on_incident(append) is append
    return train(bad_steps, steps, alert_command=appending_command("."), **dict(options))


def assert_secret_is_kept(job, folder):
    stored = [path.read_text() for path in Path(folder).rglob("*") if path.is_file()]
    assert SECRET not in job.output + "".join(stored)


def test_both_hooks_get_each_incident_once_as_it_is_logged(tmp_path):
    job = run_job(train_with_hooks, [2, 3], cwd=tmp_path, env={"SLURM_JOB_ID": "77"})
    assert job.results == [True, True], job.output
    assert alerts(tmp_path) == called(tmp_path) == incidents(tmp_path)
    facts = [(each["step"], each["ranks"], each["job_id"]) for each in alerts(tmp_path)]
    assert facts == [(2, [1], "77"), (3, [1], "77")]
    assert_secret_is_kept(job, tmp_path)


def test_a_healthy_run_alerts_nobody_and_leaves_nothing(tmp_path):
    assert run_ranks(train_with_hooks, [], cwd=tmp_path) == [True, True]
    assert list(tmp_path.iterdir()) == []


def test_an_unwritable_log_dir_loses_no_alert(tmp_path):
    run_ranks(train_with_hooks, [2], 4, {"log_dir": "/dev/null/logs"}, cwd=tmp_path)
    assert [each["step"] for each in alerts(tmp_path) + called(tmp_path)] == [2, 2]


def test_a_burst_is_thinned_out_and_counted(tmp_path):
    run_ranks(train_with_hooks, range(1, 41), 41, LENIENT, cwd=tmp_path)
    seen = [(each["step"], each.get("suppressed")) for each in alerts(tmp_path)]
    assert seen == [(1, None), (2, None), (3, None), (4, None), (5, None), (40, 34)]
    assert called(tmp_path) == alerts(tmp_path)
    assert len(incidents(tmp_path)) == 40


def test_what_is_held_back_comes_when_its_time_has_come(monkeypatch):
    monkeypatch.setattr(runtime.timing, "alert_period_s", 0.5)
    sent = []
    limit = BurstLimit(sent.append)
    for step in range(50):
        limit.offer({"step": step})
    wait_until(lambda: sent[-1]["step"] == 49)
    assert sum(1 + each.get("suppressed", 0) for each in sent) == 50 > 4 * len(sent)


def log_to_a_file():
    handlers = {"file": {"class": "logging.FileHandler", "filename": "train.log"}}
    logging.config.dictConfig({"version": 1, "handlers": handlers, "root": {"handlers": ["file"]}})


def exhaust_the_budget():
    log_to_a_file()
    train_with_hooks(range(1, 41), 40)


def test_the_error_that_ends_a_burst_reaches_the_hooks_and_the_logger(tmp_path):
    job = run_job(exhaust_the_budget, cwd=tmp_path)
    assert [type(error) for error in job.errors] == [safestep.SkipBudgetError] * 2
    for seen in (alerts(tmp_path), called(tmp_path)):
        assert sorted(each["step"] for each in seen) == [1, 2, 3, 4, 5, 11]
        assert [each["suppressed"] for each in seen if each["action"] == "raise"] == [5]
    assert (tmp_path / "train.log").read_text().count("safestep: stopped at step 11") == 1


def catch_every_error():
    for _ in range(30):
        with contextlib.suppress(safestep.InvalidStepError):
            train_with_hooks([1], 1, {"on_invalid": "raise"})


def test_errors_that_the_script_catches_are_a_burst_too(tmp_path):
    run_ranks(catch_every_error, world=1, cwd=tmp_path)
    assert len(called(tmp_path)) == 2 * BURST + 1
    assert sum(1 + each.get("suppressed", 0) for each in called(tmp_path)) == 30


def post(incident):
    incident.clear()
    raise SystemExit(f"cannot reach {SECRET}")


def train_with_bad_hooks(words):
    runtime.timing.alert_hooks_s, runtime.timing.alert_command_s = 0.1, 0.5
    logging.basicConfig(filename="train.log", force=True)
    for function in (lambda _: threading.Event().wait(), post, append):
        safestep.on_incident(function)
    is_finite = train([2, 3], alert_command=words)
    wait_until(lambda: len(called(".")) == 2)
    warnings = ("safestep: alert_command", "safestep: the on_incident function")
    wait_until(lambda: all(each in Path("train.log").read_text() for each in warnings))
    return is_finite


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (f"/no/such/{SECRET}", "could not be started (No such file or directory)"),
        (["sh", "-c", "exit 3", SECRET], "exited with code 3"),
        (["sh", "-c", "sleep 600", SECRET], "was killed after 0.5 s"),
    ],
)
def test_a_stuck_or_failing_hook_costs_one_warning(tmp_path, words, problem):
    job = run_job(train_with_bad_hooks, words, cwd=tmp_path)
    assert (job.results, job.exit_codes) == ([True, True], [0, 0]), job.output
    said = (tmp_path / "train.log").read_text()
    assert said.count(f"alert_command {problem}") == 1
    assert said.count("function post raised SystemExit at ") == 1
    assert called(tmp_path) == incidents(tmp_path)
    assert_secret_is_kept(job, tmp_path)


def test_no_shell_reads_the_command(tmp_path):
    variables = {"SAFESTEP_ALERT_COMMAND": "tee '$HOME one' > two"}
    run_ranks(train, [2], world=1, cwd=tmp_path, env=variables)
    for name in ("$HOME one", ">", "two"):
        assert alerts(tmp_path, name) == incidents(tmp_path) != []


def test_the_manuals_slack_script_posts_plain_text(tmp_path):
    with webhook() as (variables, bodies):
        variables |= {"SAFESTEP_ALERT_COMMAND": slack_command(tmp_path), "JOB_ID": "<!channel>"}
        run_ranks(train, [2], cwd=tmp_path, env=variables)
        wait_until(lambda: bodies)
    (body,) = bodies
    assert "(job &lt;!channel&gt;): skipped step 2 on all 2 ranks" in body["text"]


def mismatch(ranks_with_hooks):
    if dist.get_rank() in ranks_with_hooks:
        safestep.on_incident(append)
        log_to_a_file()
    dist.all_reduce(torch.ones(1))
    dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("ranks_with_hooks", [(0,), (1,), (0, 1)], ids=str)
def test_a_hang_reaches_each_hook_once_whichever_rank_has_it(tmp_path, ranks_with_hooks):
    options = {"alert_command": appending_command(tmp_path)}
    job = run_watched(mismatch, ranks_with_hooks, cwd=tmp_path, options=options)
    assert [each["kind"] for each in incidents(tmp_path)] == ["hang"]
    assert await_alerts(tmp_path) == called(tmp_path) == incidents(tmp_path)
    assert (tmp_path / "train.log").read_text().count("safestep: deadlock") == 1
    assert_secret_is_kept(job, tmp_path)


def await_sidecar():
    """Until it has read what it was told. A peer's report could overtake one that still starts."""
    wait_until(
        lambda: fcntl.ioctl(runtime[Sidecar]._socket, termios.TIOCOUTQ, bytes(4)) == bytes(4)
    )


def fail(fault, ranks):
    await_sidecar()
    safestep.on_incident(append)
    log_to_a_file()
    dist.barrier()
    if dist.get_rank() in ranks:
        fault()
    dist.barrier()


def divide():
    raise ZeroDivisionError(SECRET)


@needs_exit_status
@pytest.mark.parametrize("ranks", [(0,), (1,), (0, 1)], ids=str)
def test_the_command_runs_once_after_a_sigkill(tmp_path, ranks):
    options = {"alert_command": appending_command(tmp_path)}
    job = run_watched(fail, kill, ranks, cwd=tmp_path, options=options)
    assert -signal.SIGKILL in job.exit_codes
    (alert,) = await_alerts(tmp_path)
    assert (alert["kind"], alert["cause"]) == ("failure", "SIGKILL")
    assert alert["ranks"][0] in ranks and "died of SIGKILL" in alert["message"]
    assert_secret_is_kept(job, tmp_path)


def test_an_error_of_the_script_on_all_ranks_is_one_alert(tmp_path):
    options = {"alert_command": appending_command(tmp_path)}
    run_watched(fail, divide, (0, 1), cwd=tmp_path, options=options)
    (alert,) = await_alerts(tmp_path)
    assert (alert["kind"], alert["cause"]) == ("failure", "ZeroDivisionError")
    assert called(tmp_path) == [alert]
    assert (tmp_path / "train.log").read_text().count("raised ZeroDivisionError") == 1
    assert SECRET not in str(alert)


def train_alone_and_then(ending):
    train_with_hooks([])
    ending()


@needs_exit_status
@pytest.mark.parametrize(
    ("ending", "causes"), [(kill, ["SIGKILL"]), (divide, ["ZeroDivisionError"]), (int, [])]
)
def test_a_process_without_a_group_alerts_of_its_end_too(tmp_path, ending, causes):
    job = run_job(train_alone_and_then, ending, world=1, backend=None, cwd=tmp_path)
    if causes:
        assert [each["cause"] for each in await_alerts(tmp_path)] == causes
    else:
        assert (job.exit_codes, list(tmp_path.iterdir())) == ([0], [])


async def asynchronous(incident):
    pass


@pytest.mark.parametrize(("hook", "words"), [("x", "a str"), (asynchronous, "an async one")])
def test_what_would_never_run_is_refused(hook, words):
    with pytest.raises(safestep.PolicyError, match=words):
        safestep.on_incident(hook)


def test_a_saved_or_printed_policy_does_not_hold_the_command(monkeypatch):
    policy = safestep.Policy(alert_command=["notify", SECRET], max_consecutive_skips=3)
    saved = pickle.dumps(policy)
    assert SECRET not in f"{saved} {policy} {vars(policy)}"
    assert copy.deepcopy(policy).alert_command == ("notify", SECRET)
    monkeypatch.setenv("SAFESTEP_ALERT_COMMAND", "another one")
    loaded = pickle.loads(saved)
    assert (loaded.alert_command, loaded.max_consecutive_skips) == (("another", "one"), 3)


def skip_once(_):
    safestep.should_skip(True)


def spawn_with_hooks():
    safestep.patch_all(alert_command=appending_command("."))
    safestep.on_incident(append)
    torch.multiprocessing.spawn(skip_once)


@pytest.mark.slow
def test_a_spawned_rank_gets_the_hooks_of_its_parent(tmp_path):
    run_ranks(spawn_with_hooks, world=1, backend=None, cwd=tmp_path, deadline_s=240)
    assert alerts(tmp_path) == called(tmp_path) == incidents(tmp_path) != []
