"""What the watchdog must leave as it was."""

import collections
import contextlib
import faulthandler
import os
import signal
import socket
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import safestep
from safestep import job as this_job
from tests.harness import launch, run_job, run_ranks
from tests.watch.support import (
    incidents,
    init_with_the_store_on_rank_zero,
    only_report,
    reports,
    run_watched,
    wait_until,
    watch,
)


def our_threads():
    return {thread.name for thread in threading.enumerate()} & {
        "safestep-watchdog",
        "safestep-store",
    }


def sidecars(pid):
    found = []
    for process in psutil.process_iter(["cmdline"]):
        if any(f'"pid": {pid},' in word for word in process.info["cmdline"] or ()):
            found.append(process)
    return found


def healthy():
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.4 * dist.get_rank())
    wait_until(lambda: sidecars(os.getpid()))
    return os.getpid(), this_job.run_name(), dist.group.WORLD._get_sequence_number_for_group()


def test_a_healthy_run_gains_no_collective_and_leaves_nothing(tmp_path):
    job = run_watched(healthy, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    assert "safestep" not in job.output
    assert list(tmp_path.iterdir()) == []
    pids, names, collectives = zip(*job.results, strict=True)
    assert len(set(names)) == 1
    assert collectives == (3, 3)
    wait_until(lambda: not any(map(sidecars, pids)))


def outlives_rank_zero():
    init_with_the_store_on_rank_zero()
    dist.barrier()
    time.sleep(0.3 + 1.5 * dist.get_rank())


def test_the_store_may_end_with_rank_zero_unremarked(tmp_path):
    job = run_watched(outlives_rank_zero, backend=None, cwd=tmp_path)
    assert job.exit_codes == [0, 0]
    assert "safestep" not in job.output


def on_and_off():
    seen = []
    for switch in (watch, watch, safestep.unpatch_all, watch, lambda: watch(watchdog="off")):
        switch()
        seen.append((len(our_threads()), faulthandler.is_enabled()))
        dist.barrier()
    wait_until(lambda: not sidecars(os.getpid()))
    return seen


def test_watching_is_idempotent_and_reversible():
    on, off = (2, True), (0, False)
    assert run_ranks(on_and_off)[0] == [on, on, off, on, off]


class ThreadCount(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        safestep.patch_all()
        return len(our_threads()) + len(sidecars(os.getpid()))


def forked_worker():
    return next(iter(torch.utils.data.DataLoader(ThreadCount(), num_workers=1))).item()


def test_forked_workers_start_no_watchdog(tmp_path):
    job = run_watched(forked_worker, cwd=tmp_path)
    assert job.results == [0, 0]
    assert "safestep" not in job.output


def signalled(number, handled):
    heard = []
    if handled:
        signal.signal(number, lambda *_: heard.append(number))
    elif number == signal.SIGINT:  # a shell's background job starts with it ignored
        signal.signal(number, signal.default_int_handler)
    watch()
    wait_until(lambda: len(sidecars(os.getpid())) == 1)
    dist.barrier()
    os.kill(os.getpid(), number)
    wait_until(lambda: heard)
    return heard


@pytest.mark.parametrize(
    ("number", "handled", "exit_code"),
    [
        (signal.SIGTERM, False, -signal.SIGTERM),
        (signal.SIGTERM, True, 0),
        (signal.SIGINT, False, 1),
        (signal.SIGUSR1, True, 0),  # SLURM's notice to requeue
        (signal.SIGABRT, True, 0),
    ],
)
def test_signals_do_what_they_did_before(tmp_path, number, handled, exit_code):
    job = run_job(signalled, number, handled, cwd=tmp_path)
    assert job.exit_codes == [exit_code] * 2
    assert not reports(job.output)
    assert list(tmp_path.iterdir()) == []
    assert not handled or job.results == [[number]] * 2


def own_faulthandler():
    with open("faults.txt", "w") as file:
        faulthandler.enable(file)
        watch()
        wait_until(lambda: sidecars(os.getpid()))
        os.abort()


def test_a_faulthandler_of_the_users_keeps_its_file(tmp_path):
    job = run_job(own_faulthandler, world=1, cwd=tmp_path)
    assert "in own_faulthandler" in (tmp_path / "faults.txt").read_text()
    assert "died of SIGABRT" in only_report(job)


def raise_everywhere():
    dist.barrier()
    raise safestep.SkipBudgetError("too many skips")


def test_an_error_of_safesteps_on_all_ranks_gets_no_report(tmp_path):
    job = run_watched(raise_everywhere, cwd=tmp_path)
    assert job.exit_codes == [1, 1]
    assert not reports(job.output)
    assert list(tmp_path.iterdir()) == []


def two_lives():
    """As after a restart: the same store, still holding the first life's farewells."""
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    identity = {"rank": int(os.environ["RANK"]), "world_size": 2}
    dist.init_process_group("gloo", store=store, **identity)
    dist.all_reduce(torch.ones(1))
    first = this_job.run_name()
    dist.destroy_process_group()
    assert not our_threads()
    dist.distributed_c10d._world.group_count = 7  # or gloo would read stale addresses
    dist.init_process_group("gloo", store=store, **identity)
    time.sleep(1.5 * dist.get_rank())
    dist.barrier()
    return first, this_job.run_name()


def test_a_store_that_outlives_a_restart_mixes_nothing_up(tmp_path):
    job = run_watched(two_lives, backend=None, cwd=tmp_path)
    assert job.exit_codes == [0, 0], job.output
    assert job.results[0] == job.results[1]
    assert len(set(job.results[0])) == 2


def store_in_a_process_of_its_own(then):
    """Returns its pid. Rank 0 starts it, and the job's usual store carries its port."""
    usual = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    rank, host = int(os.environ["RANK"]), None
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        if (host := os.fork()) == 0:
            _kept = dist.TCPStore(
                "127.0.0.1",
                port,
                is_master=True,
                master_listen_fd=listener.detach(),
                use_libuv=False,
            )
            time.sleep(60)
            os._exit(0)
        listener.close()
        usual.set("port", str(port))
    store = dist.TCPStore("127.0.0.1", int(usual.get("port")))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    try:
        dist.barrier()
        if host:
            os.kill(host, then)
        for _ in range(30):
            dist.barrier()
            time.sleep(0.1)
    finally:
        if host:
            with contextlib.suppress(ProcessLookupError):
                os.kill(host, signal.SIGKILL)


@pytest.mark.parametrize(("fate", "warnings"), [(signal.SIGKILL, 1), (signal.SIGSTOP, 0)])
def test_training_outlives_the_store(tmp_path, fate, warnings):
    job = run_watched(store_in_a_process_of_its_own, fate, backend=None, cwd=tmp_path)
    assert job.exit_codes == [0, 0], job.output
    assert job.output.count("has lost the job's store") == warnings


SCRIPT = """
import atexit, os, sys, time
import safestep
from safestep.runtime import runtime
from safestep.timing import Timing

def slow_goodbye():
    time.sleep(2.5 * dist.get_rank())
    dist.barrier()
    print("said goodbye", flush=True)

atexit.register(slow_goodbye)
sys.excepthook = lambda *_: print("own excepthook", flush=True)
runtime.timing = Timing(tick_s=0.1, stall_s=0.3, answer_s=0.5, confirm_s=0.2)
safestep.patch_all()

import torch.distributed as dist
rank = 0 if os.fork() else 1
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
if dist.get_rank() == 0:
    raise ValueError(os.environ["API_TOKEN"])
"""


@pytest.mark.slow
def test_exit_handlers_and_excepthooks_still_run_and_no_error_text_is_kept(tmp_path):
    command = [sys.executable, "-Walways::ResourceWarning", "-c", SCRIPT]
    result = launch(command, tmp_path, env={"API_TOKEN": "hunter2"})
    assert "unclosed <s" not in result.stdout
    assert result.stdout.count("said goodbye") == 2, result.stdout
    assert result.stdout.count("own excepthook") == 1
    assert "rank 0 on" in result.stdout and "raised ValueError" in result.stdout
    assert not incidents(tmp_path)
    (record,) = tmp_path.glob("safestep-logs/*/failure-rank-0.json")
    assert "hunter2" not in record.read_text()


def test_starting_imports_no_framework(tmp_path):
    script = (
        "import sys; from safestep.integrations.job_start import start_job; import safestep;"
        "start_job(safestep.Policy()); import safestep.watch.sidecar.process;"
        "print('torch' in sys.modules)"
    )
    assert launch([sys.executable, "-c", script], tmp_path).stdout == "False\n"


def prints_while_the_other_waits():
    """torch's printing keeps a guard of the thread's dispatch state in a local variable."""
    weight, deadline = torch.nn.Parameter(torch.ones(3)), time.monotonic() + 4
    freed_by = collections.Counter()

    class Guard:
        def __del__(self):
            freed_by[threading.current_thread().name] += 1

    def show():
        _guard = Guard()
        return repr(weight)

    while dist.get_rank() == 1 and time.monotonic() < deadline:
        show()
    dist.barrier()
    return freed_by["safestep-watchdog"]


def test_a_look_at_a_running_thread_does_not_outlast_its_frames(tmp_path):
    job = run_watched(prints_while_the_other_waits, cwd=tmp_path)
    assert job.exit_codes == [0, 0], job.output
    # Of dozens of looks. Python may switch threads in the microseconds that one takes.
    assert job.results[1] <= 3
