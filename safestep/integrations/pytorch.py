"""The ways in for a loop written in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from safestep import job
from safestep.errors import SetupError
from safestep.integrations.accelerate import unwrapped
from safestep.integrations.deepspeed.engine import is_engine
from safestep.integrations.guarding import start_training
from safestep.policy import Policy, effective_policy
from safestep.runtime import job_has_started, start_job
from safestep.step.guard import Guard, guard_for
from safestep.step.models import wrapper_chain
from safestep.step.should_skip import agree_to_skip
from safestep.step.voters import Voters


def protect(
    model: nn.Module,
    optimizer: Any,
    scheduler: Any = None,
    *,
    policy: Policy | None = None,
    group: Any = None,
) -> Guard:
    """Make ``optimizer.step()`` a vote of all ranks. Every rank must call this, once it is set up.

    Pass each loss through ``guard.check(loss)`` before its backward pass.

    Args:
        model: The model, best with its DDP, FSDP or ``torch.compile`` wrapper.
        optimizer: Its optimizer, or a list of them.
        scheduler: A learning-rate scheduler to hold still on a skip, or a list of them.
        policy: By default that of ``patch_all()``, else that of the environment.
        group: The process group whose ranks step together. By default, all ranks.
    """
    optimizers = [unwrapped(each, "optimizer") for each in _as_list(optimizer)]
    schedulers = [unwrapped(each, "scheduler") for each in _as_list(scheduler)]
    _check_arguments(model, optimizers, schedulers, group)
    guard = guard_for(model, effective_policy(policy), Voters(group))
    guard.adopt(policy)
    for each in optimizers:
        guard.add_optimizer(each)
    for each in schedulers:
        guard.add_scheduler(each)
    start_training(guard)
    return guard


@torch._disable_dynamo
def should_skip(value: Tensor | float | bool, *, group: Any = None) -> bool:
    """Return True on every rank if ``value`` is a non-finite loss, or True, on any of them.

    Every rank of ``group`` (by default, all ranks) must call it at the same point. The skip is
    logged and counts against the budget.
    """
    if not job_has_started():
        start_job(effective_policy())
    return agree_to_skip(value, Voters(group))


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _check_arguments(model: Any, optimizers: list[Any], schedulers: list[Any], group: Any) -> None:
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise SetupError("safestep: protect() needs a torch optimizer as its second argument.")
    if not all(hasattr(each, "step") and not hasattr(each, "param_groups") for each in schedulers):
        raise SetupError(
            "safestep: the third argument of protect() is a scheduler. "
            "Pass several optimizers as a list."
        )
    for wrapper in wrapper_chain(model):
        if is_engine(wrapper):
            raise SetupError("safestep: for a DeepSpeed engine, call safestep.wrap_engine(engine).")
        if (
            isinstance(wrapper, nn.parallel.DistributedDataParallel)
            and group is None
            and wrapper.process_group.size() < job.world_size()
        ):
            raise SetupError(
                "safestep: this DDP model spans only some ranks, so protect() cannot tell who "
                "should vote. Pass group=, with all the ranks that step together."
            )
