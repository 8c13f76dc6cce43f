"""Runs a plan on real ranks, and brings back all that a run could have changed."""

import hashlib
import json
import random
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import safestep
from safestep.backends.fsdp import is_sharded
from tests.contract.fronts import FRONTS, UNCHANGED, Parts
from tests.harness import run_job
from tests.harness.devices import BACKEND, ON_CUDA


@dataclass
class Run:
    """The lists have one entry for each rank."""

    states: list
    random_states: list
    errors: list
    extras: list
    finite: bool
    has_finite_weights: bool
    steps: int
    scale: float | None
    logs: list
    incidents: list
    output: str

    def summary(self):
        return [(each["step"], each["action"], each["cause"]) for each in self.incidents]

    def log_lines(self):
        lines = [line for line in self.output.splitlines() if "safestep: " in line]
        # On old gloo, a group that is older than the guard rightly gets this warning.
        lines = [line for line in lines if "does not enforce a new timeout" not in line]
        return [line for line in lines if "safestep: guarding " not in line]

    def start_lines(self):
        return re.findall("safestep: guarding (.*)", self.output)


def train(setup, plan, world=2, may_raise=False, probe=None, cwd=None):
    """`probe` is a module-level context manager around the training, and yields the extras."""
    world = 1 if setup.back == "single" else world
    with tempfile.TemporaryDirectory() as scratch:
        cwd = cwd or scratch
        backend = None if setup.back == "single" else BACKEND
        job = run_job(_on_rank, setup, plan, probe, world=world, backend=backend, cwd=cwd)
        assert not job.timed_out, f"the job missed its deadline\n{job.output}"
        assert not any(job.exit_codes), f"exit codes {job.exit_codes}\n{job.output}"
        incidents = read_incidents(cwd)
        assert incidents or not Path(cwd, "safestep-logs").exists(), job.output
    ranks = job.results
    errors = [rank["error"] for rank in ranks]
    assert may_raise or not any(errors), job.output
    return Run(
        states=[rank["state"] for rank in ranks],
        random_states=[rank["random"] for rank in ranks],
        errors=errors,
        extras=[rank["extras"] for rank in ranks],
        finite=all(rank["finite"] for rank in ranks),
        has_finite_weights=all(rank["has_finite_weights"] for rank in ranks),
        steps=ranks[0]["steps"],
        scale=ranks[0]["scale"],
        logs=ranks[0]["logs"],
        incidents=incidents,
        output=job.output,
    )


def read_incidents(cwd):
    files = sorted(Path(cwd).glob("safestep-logs/*/incidents.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def _on_rank(setup, plan, probe):
    random.seed(0)
    if plan.way_in in ("patch_all", "both") or (plan.way_in and setup.front in UNCHANGED):
        safestep.patch_all(**plan.policy)
    parts, error, extras = Parts(), None, None
    try:
        if probe is None:
            FRONTS[setup.front](setup, plan, parts)
        else:
            with probe() as extras:
                FRONTS[setup.front](setup, plan, parts)
    except safestep.SafeStepError as raised:
        error = raised
    # A framework may quietly fall back on DDP where it finds no GPU.
    assert is_sharded(parts.model) or setup.back not in ("fsdp2", "zero3")
    assert setup.back != "fsdp1" or all(p._fsdp_flattened for p in parts.model.parameters())
    assert "DeepSpeed" in type(parts.optimizer).__name__ or setup.back not in ("zero1", "zero2")
    tensors = _tensors(parts)
    scale = _scale(parts)
    return {
        "state": {name: digest(tensor) for name, tensor in tensors.items()}
        | {"lr": parts.scheduler.get_last_lr(), "epoch": parts.scheduler.last_epoch}
        | {"scale": parts.scaler.state_dict() if parts.scaler else scale}
        | {"scaler steps": getattr(getattr(parts.optimizer, "loss_scaler", None), "cur_iter", 0)},
        "random": [*map(digest, _generator_states()), random.random()],
        "finite": all(tensor.isfinite().all() for tensor in tensors.values()),
        "has_finite_weights": all(
            tensors[name].isfinite().all() for name, _ in parts.model.named_parameters()
        ),
        "steps": parts.steps(),
        "scale": scale,
        "logs": parts.logs,
        "error": error,
        "extras": extras,
    }


def _tensors(parts):
    """This rank's weights, buffers, master weights and optimizer state."""
    tensors = dict(parts.model.named_buffers())
    tensors |= {name: getattr(p, "ds_tensor", p) for name, p in parts.model.named_parameters()}
    optimizer = getattr(parts.optimizer, "optimizer", parts.optimizer)
    for index, state in enumerate(optimizer.state.values()):
        tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
    tensors |= {f"master.{index}": master for index, master in enumerate(optimizer.state)}
    return {name: getattr(tensor, "_local_tensor", tensor) for name, tensor in tensors.items()}


def _generator_states():
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if ON_CUDA else [])]


def _scale(parts):
    if parts.scaler:
        return parts.scaler.get_scale()
    config = getattr(parts.optimizer, "loss_scale_config", parts.optimizer)
    return getattr(parts.optimizer, "loss_scale", getattr(config, "cur_scale", None))


def digest(tensor):
    values = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:12]
