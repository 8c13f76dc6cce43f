"""Seconds from each hang and death to its explanation, at the default pace, beside stock.

The scenes are those of the tests. The clock starts with the scene, a moment before its fault.
"""

import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")

import torch
import torch.distributed as dist

import safestep
from tests.harness import run_job
from tests.watch import support
from tests.watch import test_deaths as deaths
from tests.watch import test_hangs as hangs
from tests.watch.advice import test_sharded as sharded
from tests.watch.advice import test_trainers as trainers

PATIENCE_S, PATIENCE_FOR_WARNINGS_S = 20, 75


def stand_still(stopped):
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP) if stopped else time.sleep(3600)
    dist.all_reduce(torch.ones(1))


FAULTS = {
    "`continue` on one rank": (hangs.ddp_loop, 1),
    "A collective on rank 0 only": (hangs.logging_on_rank_zero,),
    "A collective on another group": (hangs.wrong_group, False),
    "Gathers of different lengths": (hangs.uneven_gather,),
    "Different metric keys": (hangs.uneven_metrics,),
    "A rank runs out of data": (hangs.ddp_loop, None, 1),
    "A rank exits with 0": (hangs.early_exit, "exit"),
    "ZeRO-3: no image on one rank": (sharded.has_an_odd_batch, {"image": None}, [2], {}),
    "ZeRO-3: LayerDrop": (sharded.has_an_odd_batch, {"dropped": 1}, [2], {}),
    "ZeRO-3: a save on rank 0": (sharded.on_rank_zero, sharded.save),
    "ZeRO-3: a load in `main_process_first`": (trainers.loads_under_zero3, "model", True),
    "SIGBUS": (deaths.dies_in_step_7, deaths.read_truncated),
    "SIGSEGV": (deaths.dies_in_step_7, deaths.read_null),
    "SIGABRT": (deaths.dies_in_step_7, deaths.abort),
    "SIGKILL": (deaths.dies_in_step_7, deaths.kill),
    "A data-loader worker's SIGBUS": (deaths.load,),
    "A stuck rank (a warning)": (stand_still, False),
    "SIGSTOP (a warning)": (stand_still, True),
}


def play(guarded, scene, *args):
    if guarded:
        safestep.patch_all()
    dist.barrier()
    if dist.get_rank() == 0:
        Path("started").write_text(str(time.time()))
    scene(*args)


def outcome(guarded, call):
    patience_s = PATIENCE_FOR_WARNINGS_S if call[0] is stand_still else PATIENCE_S
    with tempfile.TemporaryDirectory() as folder:
        job = run_job(play, guarded, *call, world=3, cwd=folder, deadline_s=patience_s)
        started = float(Path(folder, "started").read_text())
        records = [*support.incidents(folder), *support.failures(folder).values()]
        if told := [record["time"] for record in records if not record.get("victim")]:
            return f"{min(told) - started:.1f} s"
    if job.timed_out:
        return f"still silent after {patience_s} s"
    return f"exit codes {', '.join(map(str, job.exit_codes))}"


if __name__ == "__main__":
    run_job(time.sleep, 0)  # starts the fork server, which no deadline should pay for
    print("| fault | stock | explained by safestep after |\n|---|---|---|")
    with ThreadPoolExecutor(2) as pool:
        for name, call in FAULTS.items():
            stock, ours = pool.map(outcome, (False, True), (call, call))
            print(f"| {name} | {stock} | {ours} |", flush=True)
