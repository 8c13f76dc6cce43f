"""Begins a vote at the end of each backward pass in which ranks have worked together.

Whether a rank begins one must not depend on its optimizers: under DDP, only some may have one.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from safestep.backends.ddp import DataParallelLayout, collectives_of
from safestep.backends.wrappers import wrapper_chain
from safestep.comm.voters import Voters
from safestep.runtime import runtime
from safestep.step.early_vote import EarlyVote, meeting_point
from safestep.step.gradients import total_norm
from safestep.step.guard import Guard
from safestep.step.model import Models
from safestep.step.plan import Plan
from safestep.step.step import GradientMark, Step, have_changed, marks_of
from safestep.step.stop_requests import StopRequests
from safestep.step.vote import ballot, with_square

_READY = {"_module_parameters", "reducer"}


class _VotingWrappers:
    """The DDP wrappers whose backward passes begin a vote. Found again when a wrapper changes."""

    def __init__(self) -> None:
        self.date: object = None
        self.layouts: list[tuple[weakref.ref[Any], DataParallelLayout]] = []
        # The last plan that was compared with them, and whether its optimizer has exactly the
        # parameters of the one wrapper.
        self.plan: Plan | None = None
        self.is_covered = False

    def update(self, date: object) -> None:
        # Without patch_all(), each guard comes from an entry point at which all ranks step.
        wrappers = filter(_needs_early_vote, runtime[Models].wrappers) if runtime.policy else ()
        self.layouts = [(weakref.ref(ddp), DataParallelLayout([ddp])) for ddp in wrappers]
        self.date, self.plan = date, None

    def compare_with(self, guard: Guard) -> None:
        plan, wrappers = guard.plan, [reference() for reference, _ in self.layouts]
        self.plan, self.is_covered = plan, False
        if len(wrappers) == 1 and wrappers == getattr(plan.layout, "wrappers", list)():
            own = set(map(id, vars(wrappers[0]).get("_module_parameters", ())))
            is_same = own == set(map(id, guard.backend.parameters()))
            self.is_covered = is_same and not plan.all_ranks_call_step


class Reductions:
    """Made before a backward pass on several ranks, once the guards' plans are up to date."""

    def __init__(self, guards: list[Guard]) -> None:
        known = runtime[_VotingWrappers]
        if (date := (runtime[Models].generation, runtime.policy is None)) != known.date:
            known.update(date)
        if len(guards) == 1 and guards[0].plan is not known.plan:
            known.compare_with(guards[0])
        # Then what that guard sees of the backward pass is all that there is to see.
        self._is_direct = len(guards) == 1 and known.is_covered
        self._before: list[tuple[Any, DataParallelLayout, list[GradientMark], int]] = []
        for reference, layout in () if self._is_direct else known.layouts:
            # Without a reducer, its constructor has not finished.
            if (ddp := reference()) is not None and vars(ddp).keys() >= _READY:
                marks = marks_of(ddp._module_parameters)
                self._before.append((ddp, layout, marks, collectives_of(ddp.process_group)))

    def begin_votes(self, reached: list[Guard]) -> None:
        """``reached``: the guards whose gradients the backward pass has changed."""
        if self._is_direct and reached:
            backward, plan = reached[0].step.backwards[-1], reached[0].plan
            if backward.reduced_over is not None and plan.can_vote:
                begin_vote(backward.reduced_over, reached, plan.device, has_equal_gradients=True)
            return
        replicated: list[Guard] = []
        sharded: dict[object, tuple[Voters, list[Guard]]] = {}
        for guard in reached:
            if guard.plan.all_ranks_call_step:
                continue
            if guard.step.reduced_over is not None:
                replicated.append(guard)
            if (voters := guard.plan.layout.voters) is not None and voters.size > 1:
                sharded.setdefault(voters.key, (voters, []))[1].append(guard)
        if self._before:
            self._begin_replicas_vote(replicated)
        for voters, members in sharded.values():
            begin_vote(voters, members, members[0].plan.device, has_equal_gradients=False)

    def _begin_replicas_vote(self, guards: list[Guard]) -> None:
        wrappers, counts, layout = [], [], None
        for ddp, own_layout, marks, count in self._before:
            if have_changed(ddp._module_parameters, marks):
                wrappers.append(ddp)
                counts.append(count)
                layout = own_layout
        if layout is None:
            return
        layout = layout if len(wrappers) == 1 else DataParallelLayout(wrappers)
        voters = layout.reduced_over(counts)
        if voters is not None and layout.can_vote():
            device = wrappers[0]._module_parameters[0].device
            begin_vote(voters, guards, device, has_equal_gradients=True)


def begin_vote(
    voters: Voters, guards: list[Guard], device: torch.device, has_equal_gradients: bool
) -> None:
    """Every voter must call this. Equal gradients need no vote: each rank checks them itself."""
    last = guards[0].early_vote if guards else None
    point = last.point if last and last.voters is voters else meeting_point(voters, device)
    if point is None:
        return
    requests = runtime[StopRequests]
    # Whether the vote must lead to reports, whatever the steps' evidence shows.
    has_news = bool(requests.polls and requests.own.difference(requests.agreed))
    for guard in guards:
        is_shared = guard.history.shared_with in (None, point.key)
        has_news |= guard.step.inherits_skip or guard.observer.is_checkup_due or not is_shared
    is_simple = len(guards) == 1 and not guards[0].step.is_pipelined
    evidence = guards[0].step if is_simple else _joined_evidence(guards)
    norm = None if has_equal_gradients else total_norm(_gradients_of(guards))
    mine = ballot(evidence, norm, device, has_news)
    if not has_equal_gradients and runtime.policy and runtime.policy.spike_factor is not None:
        mine = with_square(mine, norm)
    vote = EarlyVote(voters, point, mine, device)
    for guard in guards:
        guard.early_vote, guard.step.is_in_early_vote = vote, True


def _joined_evidence(guards: list[Guard]) -> Step:
    evidence = Step()
    evidence.losses = list(dict.fromkeys(loss for each in guards for loss in each.step.losses))
    for guard in guards:
        evidence.add_forwards([*guard.step.forwards, *guard.forwards()])
    return evidence


def _gradients_of(guards: list[Guard]) -> list[Tensor]:
    parameters = (each for guard in guards for each in guard.backend.parameters())
    return [each.grad for each in parameters if each.grad is not None]


def _needs_early_vote(wrapper: object) -> bool:
    if not isinstance(wrapper, DistributedDataParallel):
        return False
    module = wrapper_chain(wrapper)[-1]
    models = (
        runtime[Models].by_module.get(module),
        (runtime[Models].place_of(module) or (None,))[0],
    )
    return not any(model is not None and model.all_ranks_step() for model in models)
