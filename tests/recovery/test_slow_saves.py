"""With recover, SIGTERM never ends a save, however long it takes and whatever writes it."""

import ctypes
import os
import signal
import subprocess
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import safestep
from safestep.comm.store import polls
from safestep.runtime import runtime
from safestep.watch.sidecar.hung_rank import saves_announced
from tests.harness import run_job
from tests.recovery.test_signals import guarded_step

# A rank that counted as hung would be ended well within this time.
SLOW_S = 3


def sleep_with_the_gil():
    """SIGTERM comes meanwhile. A slow disk does this to pickle, NumPy and safetensors up to 0.7."""
    command = f"kill -TERM {os.getpid()}; sleep {SLOW_S}".encode()
    ctypes.PyDLL(None).system(command)


def sleep_without_the_gil():
    subprocess.run(f"kill -TERM {os.getpid()}; sleep {SLOW_S}", shell=True, check=True)


class SlowToPickle:
    def __init__(self, sleep):
        self.sleep = sleep

    def __reduce__(self):
        self.sleep()
        return int, ()


def start(own_handler=None):
    runtime.timing.hung_rank_s, runtime.timing.held_gil_s = 1, 0.5
    if own_handler == "before":
        signal.signal(signal.SIGTERM, lambda *_: None)
    step = guarded_step(recover=True, watchdog="off")
    if own_handler == "after":
        signal.signal(signal.SIGTERM, lambda *_: None)
        step()
    return step


def with_own_handler(when, sleep):
    start(own_handler=when)
    sleep()


@pytest.mark.parametrize(
    ("when", "sleep"), [("before", sleep_without_the_gil), ("after", sleep_with_the_gil)]
)
def test_a_script_with_its_own_handler_is_never_ended(when, sleep):
    job = run_job(with_own_handler, when, sleep, world=1)
    assert job.exit_codes == [0], job.output


def with_open(sleep):
    with open("weights.pkl", "wb"):
        sleep()


def with_torch(sleep):
    with open(os.devnull, "wb") as stream:
        torch.save(SlowToPickle(sleep), stream)


def with_safetensors(_):
    safetensors.torch.save_file({"weight": torch.ones(2)}, "model.safetensors")


def save_periodically(save, sleep):
    # A disk that is slow to open the file.
    safetensors.torch.serialize_file = lambda *_, **__: sleep()
    step = start()
    safestep.should_stop()
    if dist.get_rank() == 0:
        save(sleep)
        runtime.timing.hung_rank_s = 600
    else:
        assert any(saves_announced()[0] for _ in polls(100))
        signal.raise_signal(signal.SIGTERM)
    dist.barrier()
    runtime.timing.hung_rank_s = 600
    step()
    return safestep.should_stop()


@pytest.mark.parametrize(
    ("save", "sleep", "world"),
    [
        (with_open, sleep_with_the_gil, 1),
        (with_open, sleep_without_the_gil, 2),
        (with_torch, sleep_with_the_gil, 1),
        (with_safetensors, sleep_with_the_gil, 2),
    ],
)
def test_a_periodic_save_is_not_ended_nor_is_a_rank_that_waits_for_it(save, sleep, world):
    job = run_job(save_periodically, save, sleep, world=world)
    assert job.results == [True] * world, job.output


def save_after_should_stop():
    step = start()
    runtime.timing.hung_rank_s = 600
    signal.raise_signal(signal.SIGTERM)
    step()
    assert safestep.should_stop()
    runtime.timing.hung_rank_s = 1
    sleep_with_the_gil()


def test_nothing_ends_a_script_that_has_been_told_to_stop():
    job = run_job(save_after_should_stop, world=1)
    assert job.exit_codes == [0], job.output


def hang_after_a_save():
    start()
    safestep.should_stop()
    torch.save(1, "a.pt")
    dist.barrier()
    with open("train.log", "a"):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(200)


def test_ranks_that_hang_after_a_save_still_die_with_their_log_open():
    job = run_job(hang_after_a_save, deadline_s=150)
    assert -signal.SIGTERM in job.exit_codes, job.output
    assert not job.timed_out
