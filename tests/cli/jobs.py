"""Small jobs for `safestep status` and `safestep report`, each with a state folder of its own."""

import json
import math
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import safestep
from safestep.cli import main
from safestep.runtime import runtime
from tests.harness import run_job


class Rows(torch.utils.data.Dataset):
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 8

    def __getitem__(self, row):
        x = torch.tensor([math.nan if row in self.bad else row / 8, 1.0])
        return {"x": x, "path": f"clips/{row}.flac"}


def train(steps=12, bad=(), fault=None):
    """Saves every fifth step, and goes on from there. ``fault``: a step, a rank, a function."""
    runtime.timing.last_status_s = 60
    sys.argv[1:] = ["--token=hunter2"]
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters())
    guard, start = safestep.protect(model, optimizer), 0
    rank = dist.get_rank() if dist.is_initialized() else 0
    if Path("last.pt").exists():
        start, weights, moments = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    loader, batches = torch.utils.data.DataLoader(Rows(bad), batch_size=2), []
    for step in range(start + 1, steps + 1):
        if (batch := next(iter(batches), None)) is None:
            batch = next(batches := iter(loader))
        guard.check(model(batch["x"]).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0 and rank == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), "last.pt")
        if fault and fault[:2] == (step, rank):
            fault[2]()


def die(number):
    os.kill(os.getpid(), number)
    time.sleep(600)


def terminate():
    die(signal.SIGTERM)


def run(folder, function=train, *args, world=None):
    """Without ``world`` it has no process group."""
    options = {"world": world or 1, "backend": "gloo" if world else None}
    state = {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
    return run_job(function, *args, cwd=folder, env=state, **options)


def output(capsys, *words):
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


def jobs(capsys):
    return json.loads(output(capsys, "status", "--json"))["jobs"]
