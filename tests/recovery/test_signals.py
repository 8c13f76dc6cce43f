"""should_stop() in hand-written loops, and what a handler of ours must not change."""

import ctypes
import multiprocessing
import os
import re
import runpy
import signal
import subprocess
import threading
import time

import pytest
import torch
import torch.distributed as dist

import safestep
from safestep.recovery.stopping.stops import Deadline, deadline_of
from safestep.runtime import runtime
from tests.harness import run_job, run_ranks
from tests.harness.launchers import ROOT


def run_example(front, signal_at):
    calls, should_stop = iter(range(1, 100)), safestep.should_stop

    def signalling():
        if next(calls) == signal_at and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return should_stop()

    safestep.should_stop, runtime.timing.hung_rank_s = signalling, 600
    runpy.run_path(str(ROOT / "examples" / f"stopping_{front}.py"), run_name="__main__")


@pytest.mark.parametrize("front", ["pytorch", "fabric", "accelerate", "deepspeed"])
def test_each_example_stops_and_ends_as_if_unbroken(front, tmp_path):
    options = {"backend": None, "env": {"STEPS": "6"}}
    stopped = run_job(run_example, front, 2, cwd=tmp_path, **options)
    assert stopped.exit_codes == [75, 75], stopped.output
    assert stopped.output.count("rank 1 got SIGTERM. should_stop() is True after step 3.") == 1
    assert safestep.latest_checkpoint(tmp_path / "checkpoints") is not None
    # It would not end if it had more than the last three steps to do.
    resumed = run_job(run_example, front, 4, cwd=tmp_path, **options)
    unbroken = run_job(run_example, front, None, **options)
    biases = [re.findall(r"final bias (\S+)", job.output) for job in (resumed, unbroken)]
    assert len(biases[0]) == 2, resumed.output
    assert biases[0] == biases[1]
    assert not list(tmp_path.glob("safestep-logs/*/*fail*"))


def guarded_step(is_ddp=True, **options):
    model = torch.nn.Linear(2, 1)
    model = torch.nn.parallel.DistributedDataParallel(model) if is_ddp else model
    safestep.patch_all(**options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(value=1.0):
        model(torch.full((2,), value)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


def count_collectives_and_answers():
    step, counts, answers = guarded_step(recover=True), [], []
    for number in range(2, 7):
        if (number, dist.get_rank()) == (4, 0):
            signal.raise_signal(signal.SIGUSR1)
        before = dist.group.WORLD._get_sequence_number_for_group()
        step(torch.nan if number == 4 else 1.0)
        answers.append(safestep.should_stop())
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return answers, counts


def test_the_request_rides_on_the_vote_even_of_a_skipped_step():
    for answers, counts in run_ranks(count_collectives_and_answers):
        assert answers == [False, False, True, True, True]
        assert counts[1] == counts[-1] == 2  # DDP's and the vote


def loop_that_cannot_stop(asks):
    runtime.timing.hung_rank_s = 600
    step = guarded_step(is_ddp=not asks, recover=True)
    signal.raise_signal(signal.SIGTERM)
    for _ in range(20):
        step()
        assert not (asks and safestep.should_stop())


@pytest.mark.parametrize(
    ("asks", "why"),
    [(False, "does not call safestep.should_stop()"), (True, "the ranks hold no vote together")],
)
def test_a_loop_that_cannot_stop_still_dies_of_the_signal(asks, why):
    job = run_job(loop_that_cannot_stop, asks)
    assert -signal.SIGTERM in job.exit_codes, job.output
    assert why in job.output


def ask_without_recover():
    guarded_step()
    assert not safestep.should_stop()
    return signal.getsignal(signal.SIGTERM)


def test_without_recover_nothing_listens_and_should_stop_says_so():
    job = run_job(ask_without_recover, world=1)
    assert job.results == [signal.SIG_DFL]
    assert "should_stop() is always False without a guard that has recover=True" in job.output


def hang(how):
    runtime.timing.hung_rank_s, runtime.timing.held_gil_s = 1, 0 if how == "gil" else 200
    guarded_step(recover=True, watchdog="off")
    safestep.should_stop()
    if how == "gil":  # a signal may come just before the GIL is taken
        runtime.timing.hung_rank_s = 200
    if how == "python":
        signal.raise_signal(signal.SIGTERM)
        time.sleep(200)
    # Locking a mutex twice waits for ever, and no signal interrupts it.
    libc, mutex = (ctypes.PyDLL if how == "gil" else ctypes.CDLL)(None), ctypes.c_buffer(64)
    libc.pthread_mutex_lock(mutex)
    subprocess.Popen(["sh", "-c", f"while kill -TERM {os.getpid()}; do sleep 1; done"])
    libc.pthread_mutex_lock(mutex)


@pytest.mark.parametrize("how", ["python", "native", "gil"])
def test_a_hung_rank_dies_of_sigterm(how):
    job = run_job(hang, how, world=1, deadline_s=150)
    assert not job.timed_out
    assert job.exit_codes == [-signal.SIGKILL if how == "gil" else -signal.SIGTERM], job.output
    assert "safestep: rank 0 got SIGTERM" in job.output


def terminate_children():
    step = guarded_step(recover=True)
    codes = []
    for _ in range(5):
        child = multiprocessing.Process(target=time.sleep, args=(200,))
        child.start()
        child.terminate()
        child.join()
        codes.append(child.exitcode)
    step()
    return codes, safestep.should_stop()


def test_a_forked_child_dies_of_its_own_sigterm_and_the_job_goes_on():
    assert run_ranks(terminate_children, world=1) == [([-signal.SIGTERM] * 5, False)]


class StartsAProgram(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, row):
        if row > 1:
            time.sleep(600)
        program = subprocess.Popen(["sleep", "600"])
        program.terminate()
        return program.wait()


kept = []


def leave_a_stuck_worker():
    safestep.patch_all(recover=True)
    loader = torch.utils.data.DataLoader(StartsAProgram(), num_workers=1)
    kept.append(iter(loader))
    assert loader.worker_init_fn is None
    return next(kept[0]).item()


def test_a_shielded_worker_can_end_its_programs_and_does_not_hold_up_the_exit():
    assert run_ranks(leave_a_stuck_worker, world=1) == [-signal.SIGTERM]


def keep_own_handlers():
    heard, (reader, writer) = [], os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)  # as an event loop does
    handler = lambda number, _: heard.append(number)  # noqa: E731
    signal.signal(signal.SIGUSR1, handler)
    guarded_step(recover=True)
    signal.raise_signal(signal.SIGUSR1)
    woken_by = os.read(reader, 1)[0]
    safestep.unpatch_all()
    assert signal.getsignal(signal.SIGUSR1) is handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert signal.set_wakeup_fd(-1) == writer
    assert "safestep-signals" not in [thread.name for thread in threading.enumerate()]
    return heard, woken_by


def test_the_scripts_own_handler_still_runs_and_all_is_put_back():
    assert run_ranks(keep_own_handlers, world=1) == [([signal.SIGUSR1], signal.SIGUSR1)]


@pytest.mark.parametrize(
    ("left_s", "gap_s", "save_s", "is_near"),
    [(301, 0, 0, False), (300, 0, 0, True), (500, 100, 0, True), (900, 0, 450, True)],
)
def test_the_deadline_leaves_time_for_two_steps_and_a_save(left_s, gap_s, save_s, is_near):
    assert Deadline(86_400, 86_400).is_near(86_400 - left_s, gap_s, save_s) is is_near


def test_the_deadline_is_slurms_unless_one_is_given(monkeypatch):
    end = int(time.time()) + 3600
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(end))
    assert deadline_of(None).ends_at == end
    assert deadline_of(10**6).ends_at > end
    for text in ("", "UNLIMITED", "1000"):
        monkeypatch.setenv("SLURM_JOB_END_TIME", text)
        assert deadline_of(None) is None


def test_the_options_and_their_variables(monkeypatch):
    with pytest.raises(safestep.PolicyError, match="deadline=60 needs recover=True"):
        safestep.Policy(deadline=60)
    monkeypatch.setenv("SAFESTEP_RECOVER", "1")
    monkeypatch.setenv("SAFESTEP_DEADLINE", "3600")
    assert (safestep.Policy().recover, safestep.Policy().deadline) == (True, 3600)
    monkeypatch.setenv("SAFESTEP_DEADLINE", "1:00:00")
    with pytest.raises(safestep.PolicyError, match="Use a number of seconds"):
        safestep.Policy()
