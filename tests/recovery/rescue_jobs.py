"""Jobs with `recover=True` in which something goes wrong at a chosen point."""

import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import safestep
from tests.contract import fronts
from tests.contract.runs import digest
from tests.contract.toy import Plan, Setup
from tests.harness import run_job
from tests.harness.devices import BACKEND
from tests.watch.support import incidents, set_pace, wait_until

# Two epochs of three steps, each of two micro-batches.
STEPS_IN_AN_EPOCH, STEPS = 3, 6
PLAN = Plan(windows=(1, 2, 3), policy={"recover": True})


@dataclass(frozen=True)
class Mishap:
    step: int
    # "forward" (of the second micro-batch), "update" (just after it), "validation" or "save".
    phase: str = "forward"
    rank: int = 1
    # "kill", "deadlock", "raise", "kill its worker" or "outlast the timeout".
    what: str = "kill"

    def strike(self, step, phase):
        if (step, phase) != (self.step, self.phase):
            return
        if self.what == "outlast the timeout":
            safestep.set_timeout(1)  # only now, since a healthy step may take longer
        if int(os.environ["RANK"]) != self.rank:
            return
        if self.what == "kill":
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.what == "deadlock":
            dist.barrier()
        elif self.what == "kill its worker":
            multiprocessing.active_children()[0].kill()
            time.sleep(60)  # torch's handler of SIGCHLD raises here
        elif self.what == "outlast the timeout":
            wait_until(lambda: rescues("."))
        raise ZeroDivisionError


def train(setup, plan, mishap, prepare, options):
    """`prepare(trainer, parts)` may change things before training. Returns digests by name."""
    set_pace()
    parts, forwards = fronts.Parts(), []
    if setup.front == "trainer":
        options = {"max_steps": STEPS, "logging_steps": 2, **options}
        made = fronts.make_trainer(setup, plan, parts, **options)
    else:
        made = fronts.make_lightning(setup, plan, parts, **{"max_epochs": 2, **options})

    def strike(phase):
        if mishap is not None:
            mishap.strike(parts.steps() + (phase not in ("save", "validation")), phase)

    def after_forward(*_):
        forwards.append(parts.steps())
        if forwards.count(parts.steps()) == plan.accumulation:
            strike("forward")

    toy = getattr(parts.model, "toy", parts.model)
    toy.norm.register_forward_hook(after_forward)
    toy.norm._register_state_dict_hook(lambda *_: strike("save"))
    parts.validates = lambda: strike("validation")
    register_optimizer_step_post_hook(lambda *_: strike("update"))
    if prepare is not None:
        prepare(made, parts)
    if setup.front == "trainer":
        made.train()
    else:
        made.fit(parts.model, fronts.loader_of(plan))
    values = {**dict(toy.named_parameters()), **dict(toy.named_buffers())}
    local = {name: getattr(each, "ds_tensor", each) for name, each in values.items()}
    state = {name: digest(getattr(each, "_local_tensor", each)) for name, each in local.items()}
    return state | {"steps": parts.steps(), "first step": forwards[0] + 1}


def run(folder, setup, mishap=None, plan=PLAN, prepare=None, world=2, **options):
    folder.mkdir(exist_ok=True)
    setup = Setup(*setup.split("-"))
    call = train, setup, plan, mishap, prepare, options
    job = run_job(*call, cwd=folder, world=world, backend=BACKEND)
    assert not job.timed_out, job.output
    return job


def rescues(folder):
    found = [each for each in incidents(folder) if each["kind"] == "rescue"]
    return sorted(found, key=lambda incident: incident["time"])


def checkpoints(folder):
    found = [*Path(folder).glob("out/checkpoint-*"), *Path(folder).rglob("*.ckpt")]
    return sorted(path.name for path in found)
