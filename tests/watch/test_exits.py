"""A healthy job ends cleanly, and leaves nothing behind that a next world group would meet."""

import gc
import os
import socket
import sys
import time
import weakref
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import safestep
from tests.harness import launch, run_ranks
from tests.watch.support import (
    IMPATIENT,
    failures,
    init_with_the_store_on_rank_zero,
    only_report,
    place,
    reports,
    run_watched,
    watch,
)


def destroy_while_handling(error):
    try:
        raise error
    except type(error):
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.parametrize("error", [StopIteration(), FileNotFoundError()], ids=repr)
def test_a_destroy_inside_except_is_no_failure(tmp_path, error):
    job = run_watched(destroy_while_handling, error, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    assert "safestep" not in job.output
    assert list(tmp_path.iterdir()) == []


def fail_and_destroy(how):
    dist.barrier()
    try:
        if dist.get_rank() == 1:
            raise ValueError  # fails
    except ValueError:
        if how == "exit":
            dist.destroy_process_group()
            os._exit(3)
        raise
    finally:
        dist.destroy_process_group()


def test_an_error_that_passes_through_a_destroy_is_still_reported(tmp_path):
    job = run_watched(fail_and_destroy, "raise", cwd=tmp_path)
    assert job.exit_codes == [0, 1]
    assert place(fail_and_destroy, "fails") in only_report(job)
    assert failures(tmp_path)[1]["error"] == "ValueError"


def test_an_error_that_is_handled_by_exiting_is_still_recorded(tmp_path):
    job = run_watched(fail_and_destroy, "exit", cwd=tmp_path)
    assert job.exit_codes == [0, 3]
    failure = failures(tmp_path)[1]
    assert (failure["error"], failure["exit_code"]) == ("ValueError", 3)
    assert place(fail_and_destroy, "fails") in failure["message"]


def slow_at_shutdown(rank):
    init_with_the_store_on_rank_zero()
    dist.barrier()
    time.sleep(2.5 * (dist.get_rank() == rank))
    dist.destroy_process_group()


@pytest.mark.parametrize("rank", [0, 1])
def test_the_last_rank_may_take_its_time(tmp_path, rank):
    job = run_watched(slow_at_shutdown, rank, backend=None, pace=IMPATIENT, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    assert not reports(job.output)
    # torch complains of a call that is under way when the store closes, and of no later one.
    assert job.output.count("Exception raised from") <= 1


STORE_WAKES_DURING_SHUTDOWN = """
import os, signal, socket, sys, time
import torch.distributed as dist
import safestep
from safestep.runtime import runtime
from safestep.timing import Timing

runtime.timing = Timing(tick_s=0.1, answer_s=1.0)
safestep.patch_all()
listener = socket.create_server(("127.0.0.1", 0))
port, host = listener.getsockname()[1], os.fork()
serving = {} if host else {"is_master": True, "master_listen_fd": listener.detach()}
store = dist.TCPStore("127.0.0.1", port, use_libuv=False, **serving)
dist.init_process_group("gloo", store=store, rank=int(bool(host)), world_size=2)
dist.barrier()
if not host:
    time.sleep(60)
os.kill(host, signal.SIGSTOP)
time.sleep(2)

class SlowShutdown:
    def __del__(self, kill=os.kill, sleep=time.sleep, host=host, go=int(signal.SIGCONT)):
        kill(host, go)
        sleep(1)
        kill(host, 15)

sys.teardown = SlowShutdown()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_store_that_answers_while_python_shuts_down_aborts_nothing(tmp_path):
    result = launch([sys.executable, "-c", STORE_WAKES_DURING_SHUTDOWN], tmp_path)
    assert result.returncode == 0, result.stdout


def own_connections():
    process = psutil.Process()
    return (getattr(process, "net_connections", None) or process.connections)()


def connections_to_the_store():
    port = int(os.environ["MASTER_PORT"])
    return sum(bool(each.raddr) and each.raddr.port == port for each in own_connections())


def count_added_connections():
    stock = connections_to_the_store()
    watch()
    model = torch.nn.Linear(1, 1)
    safestep.protect(model, torch.optim.SGD(model.parameters(), lr=0.1))
    time.sleep(0.5)
    watched = connections_to_the_store()
    safestep.unpatch_all()
    return watched - stock, connections_to_the_store() - stock


def test_a_rank_opens_one_more_connection_to_the_store():
    assert run_ranks(count_added_connections) == [(1, 0)] * 2


def folds_on_one_port(port):
    def is_listening():
        return any(each.laddr.port == port and not each.raddr for each in own_connections())

    gc.disable()
    rank, freed = int(os.environ["RANK"]), []
    usual = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    for fold in range(3):
        identity = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=30)}
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", **identity)
        kept = [weakref.ref(dist.group.WORLD), weakref.ref(dist.new_group())]
        time.sleep(0.6 * ((rank + fold) % 2))  # long enough for a round of snapshots
        dist.barrier()
        dist.destroy_process_group()
        freed.append(not any(reference() for reference in kept) and not is_listening())
        if rank == 0:
            usual.set(f"fold {fold}", "over")
        usual.get(f"fold {fold}")
    return freed


def test_a_world_group_can_be_made_again_on_the_same_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = run_watched(folds_on_one_port, port, backend=None, cwd=tmp_path)
    assert job.results == [[True] * 3] * 2, job.output
    assert "safestep" not in job.output
