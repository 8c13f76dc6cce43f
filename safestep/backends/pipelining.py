"""``torch.distributed.pipelining``: all stages vote together, at the end of a schedule's step."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.backends.optimizers import layout_of
from safestep.backends.reductions import begin_vote
from safestep.backends.wrappers import wrapper_chain
from safestep.comm.voters import Voters
from safestep.patches import Patch, disable_dynamo
from safestep.runtime import runtime
from safestep.step.evidence import BackwardPass
from safestep.step.guard import Guard, Guards
from safestep.step.model import ThisThread


def _schedule_step(wrapped: Any, schedule: Any, args: Any, kwargs: Any) -> Any:
    if runtime[ThisThread].is_in_pipeline or runtime.policy is None:
        return wrapped(*args, **kwargs)
    runtime[ThisThread].is_in_pipeline = True
    try:
        result = wrapped(*args, **kwargs)
    finally:
        runtime[ThisThread].is_in_pipeline = False
    if schedule._has_backward:
        _begin_vote(getattr(schedule, "_stages", None) or [schedule._stage])
    return result


@disable_dynamo
def _begin_vote(stages: list[Any]) -> None:
    parameters = [each for stage in stages for each in stage.submod.parameters()]
    ids = set(map(id, parameters))
    guards = [
        guard
        for guard in runtime[Guards].here()
        if not guard.is_passive and not ids.isdisjoint(map(id, guard.backend.parameters()))
    ]
    if any(guard.update_plan().all_ranks_call_step for guard in guards):
        return
    voters = Voters(*_replica_groups(stages[0].submod), stages[0].group or job.world_group())
    if voters.size > 1:
        _join_steps(guards, voters)
        begin_vote(voters, guards, torch.device(stages[0].device), has_equal_gradients=False)


def _replica_groups(module: Any) -> list[Any]:
    """The groups over which one stage is replicated or sharded."""
    for wrapper in wrapper_chain(module):
        if isinstance(wrapper, DistributedDataParallel):
            return [wrapper.process_group]
    layout = layout_of(list(module.parameters()))
    groups = [each.process_group for each in getattr(layout, "wrappers", list)()]
    return groups[:1] or (layout.voters.process_groups() if layout.voters else [])


def _join_steps(guards: list[Guard], voters: Voters) -> None:
    """A rank's stages may have an optimizer each. They saw one batch, and skip as one."""
    backward = BackwardPass(is_shared=len(guards) > 1)
    losses = list(dict.fromkeys(loss for guard in guards for loss in guard.step.losses))
    for guard in guards:
        step = guard.step
        step.backwards, step.losses = [backward], list(losses)
        step.reduced_over, step.is_pipelined = voters, True


PATCHES = [
    Patch(
        "torch.distributed.pipelining.schedules",
        f"{name}.step",
        _schedule_step,
        "All stages of a pipeline skip together.",
        optional=True,
    )
    for name in ("PipelineScheduleSingle", "PipelineScheduleMulti")
]
