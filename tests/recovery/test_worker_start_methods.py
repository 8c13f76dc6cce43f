"""Loader workers outlive a signal to the whole process group, however they were started."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import safestep
from tests.harness import run_job, run_ranks
from tests.watch.support import wait_until


def batches_from_a_worker(method):
    os.setpgid(0, 0)
    multiprocessing.set_forkserver_preload([])  # not all the frameworks
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    safestep.protect(model, optimizer, policy=safestep.Policy(recover=True))
    model(torch.ones(1)).backward()
    optimizer.step()
    assert not safestep.should_stop()
    return iter(DataLoader(range(20), num_workers=1, multiprocessing_context=method))


def signal_the_group(method):
    batches, seen = batches_from_a_worker(method), []
    os.killpg(0, signal.SIGTERM)  # while the worker starts
    for batch in batches:
        seen.append(batch.item())
        if len(seen) == 2:
            os.killpg(0, signal.SIGUSR1)
    # The script's own processes can still be ended.
    own = multiprocessing.get_context(method).Process(target=time.sleep, args=(200,))
    own.start()
    own.terminate()
    own.join()
    return seen, own.exitcode


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_go_on_loading_after_a_signal_to_the_group(method):
    (result,) = run_ranks(signal_the_group, method, world=1, backend=None)
    assert result == (list(range(20)), -signal.SIGTERM)


def die_with_a_worker(file):
    batches = batches_from_a_worker("forkserver")
    next(batches)
    (worker,) = multiprocessing.active_children()
    file.write_text(f"{worker.pid} {psutil.Process(worker.pid).ppid()}")
    os.kill(os.getpid(), signal.SIGKILL)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_worker_and_its_fork_server_end_with_their_rank(tmp_path):
    job = run_job(die_with_a_worker, tmp_path / "pids", world=1, backend=None)
    assert job.exit_codes == [-signal.SIGKILL], job.output
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    wait_until(lambda: all(map(has_ended, pids)))
