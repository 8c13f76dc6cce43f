"""Begins a vote at the end of each backward pass in which ranks have worked together.

Whether a rank begins one must not depend on its optimizers: under DDP, only some may have one.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from safestep.backends.ddp import DataParallelLayout
from safestep.backends.wrappers import wrapper_chain
from safestep.comm.voters import Voters
from safestep.policy import job_policy
from safestep.step.early_vote import EarlyVote
from safestep.step.gradients import total_norm
from safestep.step.guard import Guard
from safestep.step.owners import owners
from safestep.step.step import Step, marks_of
from safestep.step.stop_requests import requests
from safestep.step.vote import ballot, with_square


class Reductions:
    """Made before a backward pass, on several ranks."""

    def __init__(self) -> None:
        # Without patch_all(), each guard comes from an entry point at which all ranks step.
        wrappers = filter(_needs_early_vote, owners.wrappers) if job_policy() is not None else ()
        self._before = [
            (ddp, marks_of(ddp._module_parameters), DataParallelLayout([ddp]).count_collectives())
            for ddp in wrappers
        ]

    def begin_votes(self, reached: list[Guard]) -> None:
        """``reached``: the guards whose gradients the backward pass has changed."""
        guards = [guard for guard in reached if not guard.all_ranks_call_step()]
        used = [each for each in self._before if marks_of(each[0]._module_parameters) != each[1]]
        layout = DataParallelLayout([ddp for ddp, _, _ in used])
        voters = layout.reduced_over([count for _, _, (count,) in used]) if used else None
        if voters is not None and voters.size > 1 and layout.can_vote():
            replicated = [guard for guard in guards if guard.step.reduced_over is not None]
            device = used[0][0]._module_parameters[0].device
            begin_vote(voters, replicated, device, has_equal_gradients=True)

        sharded: dict[object, tuple[Voters, list[Guard]]] = {}
        for guard in guards:
            if (voters := guard.backend.layout().voters) is not None and voters.size > 1:
                sharded.setdefault(voters.key, (voters, []))[1].append(guard)
        for voters, members in sharded.values():
            begin_vote(voters, members, members[0].backend.device(), has_equal_gradients=False)


def begin_vote(
    voters: Voters, guards: list[Guard], device: torch.device, has_equal_gradients: bool
) -> None:
    """Every voter must call this. Equal gradients need no vote: each rank checks them itself."""
    evidence = Step()
    evidence.losses = list(dict.fromkeys(loss for each in guards for loss in each.step.losses))
    for guard in guards:
        evidence.add_forwards([*guard.step.forwards, *guard.forwards()])
    norm = None if has_equal_gradients else total_norm(_gradients_of(guards))
    must_stop = bool(requests.polls and requests.own.difference(requests.agreed))
    mine = ballot(evidence, norm, device, must_stop or any(g.has_news(voters) for g in guards))
    if not has_equal_gradients and (policy := job_policy()) and policy.spike_factor is not None:
        mine = with_square(mine, norm)
    vote = EarlyVote(voters, mine, device)
    for guard in guards:
        guard.early_vote = vote


def _gradients_of(guards: list[Guard]) -> list[Tensor]:
    parameters = (each for guard in guards for each in guard.backend.parameters())
    return [each.grad for each in parameters if each.grad is not None]


def _needs_early_vote(wrapper: object) -> bool:
    if not isinstance(wrapper, DistributedDataParallel):
        return False
    if "_module_parameters" not in vars(wrapper) or "reducer" not in vars(wrapper):
        return False  # its constructor has not finished
    module = wrapper_chain(wrapper)[-1]
    models = (owners.models.get(module), (owners.place_of(module) or (None,))[0])
    return not any(model is not None and model.all_ranks_step() for model in models)
