"""The job's own output, under each real launcher."""

import re
import shlex
import sys

import pytest

from tests.events.support import appending_command, await_alerts
from tests.harness import launch, launcher_command
from tests.watch.support import failures, reports

PRELUDE = """
import ctypes, mmap, os, signal, sys
import safestep
from safestep.runtime import runtime
from safestep.timing import Timing

runtime.timing = Timing(tick_s=0.1, stall_s=0.3, answer_s=1.0, confirm_s=0.2)
safestep.patch_all()

def SIGBUS():
    with open("shard.bin", "wb+") as file:
        file.truncate(8192)
        data = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        data[-1]

def SIGSEGV():
    ctypes.string_at(0)

def SIGABRT():
    os.abort()

def SIGKILL():
    os.kill(os.getpid(), signal.SIGKILL)

def hang():
    dist.barrier()
"""

PLAIN = """
import torch, torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

@record
def main():
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == int(sys.argv[-2]):
        globals()[sys.argv[-1]]()
    dist.all_reduce(torch.ones(1))

main()
"""

LIGHTNING = """
import lightning.pytorch as pl, torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        if index == 2 and self.global_rank == int(sys.argv[-2]):
            globals()[sys.argv[-1]]()
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(16, 1)))
"""


def run_under(launcher, rank, fault, folder):
    (folder / "train.py").write_text(PRELUDE + (LIGHTNING if launcher == "lightning" else PLAIN))
    command = [sys.executable] if launcher == "lightning" else launcher_command(launcher)
    # Without LOCAL_SIZE, an old deepspeed asks numactl how many CPU devices there are.
    env = {"LOCAL_SIZE": "2", "SAFESTEP_ALERT_COMMAND": shlex.join(appending_command(folder))}
    result = launch([*command, "train.py", rank, fault], folder, env=env)
    assert result.returncode != 0, result.stdout
    assert len(await_alerts(folder)) == 1
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "rank", "name"),
    [
        ("torchrun", 1, "SIGSEGV"),
        ("deepspeed", 0, "SIGBUS"),  # the rank that hosts the store
        ("accelerate", 1, "SIGKILL"),
        ("lightning", 1, "SIGABRT"),
    ],
)
def test_a_death_is_explained(tmp_path, launcher, rank, name):
    output = run_under(launcher, rank, name, tmp_path)
    deaths = [report for report in reports(output) if " died of " in report]
    assert len(deaths) == 1, output
    assert re.match(rf"safestep: rank {rank} on \S+ \(pid \d+\) died of {name}", deaths[0])
    assert name == "SIGKILL" or re.search(rf"at train.py:\d+ in {name}\n", deaths[0])
    assert name != "SIGBUS" or f"shrank: {tmp_path}/shard.bin" in deaths[0]
    assert launcher != "lightning" or "in step " in deaths[0]
    assert [r for r, record in failures(tmp_path).items() if not record["victim"]] == [rank]


@pytest.mark.slow
def test_a_verdict_reaches_torchruns_summary(tmp_path):
    output = run_under("torchrun", 1, "hang", tmp_path)
    (report,) = reports(output)
    assert re.search(r"rank 1  barrier +train.py:\d+ in hang", report)
    root_cause = output.split("Root Cause")[1]
    assert "safestep: deadlock at collective 2" in root_cause
    assert "in hang" in root_cause
