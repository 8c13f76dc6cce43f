"""What every adapter does with its guard when training starts, and at a checkpoint."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from safestep import job
from safestep.incidents import warn, warn_once
from safestep.integrations.preflight import run_preflight
from safestep.runtime import start_job
from safestep.step import out_of_memory
from safestep.step.guard import Guard
from safestep.step.indices import lookups
from safestep.step.models import is_sharded
from safestep.watch.lifecycle import watch_lone_process

STATE_FILE = "safestep_state.json"
STATE_KEY = "safestep"


@torch._disable_dynamo
def start_training(
    guard: Guard,
    *,
    runs_forward: bool = False,
    can_replay: bool = False,
    tokenizer: Any = None,
    loader: Any = None,
    deepspeed_config: Mapping[str, Any] | None = None,
) -> None:
    """Call on every rank. Only a guard's first call does anything.

    ``runs_forward`` says that the framework, and not the user's loop, calls the model.
    """
    if guard.has_started:
        return
    policy, model = guard.policy, guard.models.first
    start_job(policy)
    watch_lone_process()
    guard.start()
    if tokenizer is not None:
        lookups.note_tokenizer(tokenizer)

    sharded = is_sharded(model)
    guard.diagnosis.replays_backward = not sharded
    if policy.locate and not can_replay:
        say_unguarded("locate=True needs Trainer, or Lightning's automatic optimization")
    elif policy.locate and sharded:
        say_unguarded("with sharded parameters, locate=True replays the forward pass only")
    if policy.on_out_of_memory == "skip":
        obstacle = out_of_memory.obstacle(model, runs_forward, deepspeed_config is not None)
        guard.survives_out_of_memory = obstacle is None
        if obstacle:
            say_unguarded(f'on_out_of_memory="skip" has no effect here, as {obstacle}')
    run_preflight(
        policy,
        model,
        gather=guard.gather,
        tokenizer=tokenizer,
        loader=loader,
        deepspeed_config=deepspeed_config,
        sharded=sharded and deepspeed_config is None,
    )


def say_unguarded(what: str) -> None:
    """Tell the job, once, of something that the user might count on and does not get."""
    if job.rank() == 0:
        warn_once(f"{what}.")


def say_out_of_data(is_dry: list[bool]) -> None:
    """Given each rank's answer, tell the job who ended the epoch, unless all did."""
    if job.rank() == 0 and not all(is_dry):
        ranks = job.describe_ranks(rank for rank, dry in enumerate(is_dry) if dry)
        warn(f"{ranks} ran out of data first, so all ranks end the epoch here.")


def save_state(guard: Guard, checkpoint_dir: str | os.PathLike[str]) -> None:
    """Write a file of our own, which a run without safestep never opens."""
    try:
        Path(checkpoint_dir, STATE_FILE).write_text(json.dumps(guard.state_dict()))
    except OSError as error:
        warn(f"cannot save the skip counters ({error}). The checkpoint is otherwise whole.")


def load_state(guard: Guard, checkpoint_dir: str | os.PathLike[str]) -> None:
    path = Path(checkpoint_dir, STATE_FILE)
    try:
        guard.load_state_dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        pass  # written without safestep
    except (OSError, ValueError) as error:
        warn(f"cannot read the skip counters in {path} ({error}). They start afresh.")
