"""Fresh ranks for every test, forked from a server that has imported the frameworks once."""

import faulthandler
import fcntl
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from safestep.cli.demos.stage import loopback_store
from tests.harness.devices import ON_CUDA, placement
from tests.harness.hosts import INTERFACE
from tests.harness.launchers import kill_tree

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.harness.preload"])


@dataclass
class Job:
    """How a job ended. The lists have one entry for each rank."""

    results: list
    errors: list
    exit_codes: list
    outputs: list
    timed_out: bool

    @property
    def output(self):
        return "\n".join(f"--- rank {rank}\n{text}" for rank, text in enumerate(self.outputs))


def start_fork_server():
    """Returns at once. Without this, the first job starts it."""
    multiprocessing.forkserver.ensure_running()


def run_ranks(function, *args, **options):
    """Like run_job, but insists that every rank succeeds, and returns what they returned."""
    job = run_job(function, *args, **options)
    assert not job.timed_out, f"the job missed its deadline\n{job.output}"
    assert not any(job.exit_codes), f"exit codes {job.exit_codes}\n{job.output}"
    return job.results


def run_job(
    function, *args, world=2, deadline_s=240, backend="gloo", env=None, cwd=None, hosts=None
):
    """Call `function(*args)`, a module-level function, on each of `world` new processes.

    They get torchrun's variables, with the store outside the ranks, and start in `cwd` or an
    empty folder. With `backend=None` the function makes the world group itself, or does without.
    `hosts` has a host of a test cluster for each rank. Rank 0 then serves the store.
    """
    store, world = loopback_store(), len(hosts) if hosts else world
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch)
        (files / "cwd").mkdir()
        variables = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "WORLD_SIZE": str(world),
            "TORCHELASTIC_RUN_ID": files.name,
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            **(_across(hosts) if hosts else {}),
            **(env or {}),
        }
        call = (function, args, backend, variables, cwd or files / "cwd", files, deadline_s, hosts)
        ranks = [_context.Process(target=_rank_main, args=(rank, *call)) for rank in range(world)]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + deadline_s
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
            timed_out = any(process.is_alive() for process in ranks)
        finally:
            for process in ranks:
                if process.is_alive():
                    kill_tree(process.pid)
                    process.join()
            del store
        for rank in range(world):
            if ranks[rank].exitcode:
                _await_last_writer(files / f"{rank}.log")
        outcomes = [_outcome(files / f"{rank}.pickle") for rank in range(world)]
        return Job(
            results=[result for result, _ in outcomes],
            errors=[error for _, error in outcomes],
            exit_codes=[process.exitcode for process in ranks],
            outputs=[_text(files / f"{rank}.log") for rank in range(world)],
            timed_out=timed_out,
        )


def _across(hosts):
    return {
        "MASTER_ADDR": hosts[0].address,
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "GLOO_SOCKET_IFNAME": INTERFACE,
    }


def _place_on(hosts, rank):
    host = hosts[rank]
    node = list(dict.fromkeys(hosts)).index(host)
    place = {"LOCAL_RANK": hosts[:rank].count(host), "LOCAL_WORLD_SIZE": hosts.count(host)}
    return {name: str(value) for name, value in (place | {"GROUP_RANK": node}).items()}


def _await_last_writer(log, patience_s=10):
    """A rank's sidecar reports after the rank's death. It shares the rank's lock on the log."""
    deadline = time.monotonic() + patience_s
    with log.open("a") as file:
        while time.monotonic() < deadline:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)


def _outcome(path):
    # A rank may be ended between opening the file and writing it.
    written = path.read_bytes() if path.exists() else b""
    return pickle.loads(written) if written else (None, None)


def _text(path):
    return path.read_text(errors="replace") if path.exists() else ""


def _rank_main(rank, function, args, backend, variables, cwd, files, deadline_s, hosts):
    if hosts:
        hosts[rank].enter()
    log = os.open(files / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    fcntl.flock(log, fcntl.LOCK_SH)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(cwd)
    place = placement(rank, int(variables["WORLD_SIZE"]), ON_CUDA or backend == "nccl")
    place |= _place_on(hosts, rank) if hosts else {}
    os.environ.update(place | variables, RANK=str(rank))
    multiprocessing.set_start_method("fork", force=True)  # as in a script, for loader workers
    faulthandler.dump_traceback_later(max(1, deadline_s - 1))
    outcome = files / f"{rank}.pickle"
    try:
        if backend == "nccl":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if backend:
            dist.init_process_group(backend, timeout=timedelta(seconds=613))
        outcome.write_bytes(pickle.dumps((function(*args), None)))
    except Exception as error:
        traceback.print_exc()
        outcome.write_bytes(pickle.dumps((None, _portable(error))))
        sys.exit(1)


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
