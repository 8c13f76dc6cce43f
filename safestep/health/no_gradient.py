"""Trainable parameters that never get a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from safestep.backends.deepspeed_parameters import engine_of
from safestep.events import notices
from safestep.health.check import Check, Measurements, Moment
from safestep.health.findings import Finding, list_names
from safestep.health.tensors import named_parameters, trained_parameters
from safestep.step.guard import Guard

_UPDATES = 32
# For one of several alternatives, as under LayerDrop or with a head for each task.
_UPDATES_FOR_A_BRANCH = 1024


class _Arrivals:
    """For an engine, which takes gradients away as they come. A hook goes once it has been run."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._arrived: set[int] = set()
        self._hooks: dict[int, RemovableHandle] = {
            id(each): each.register_hook(self._noter(id(each))) for each in parameters
        }

    def take(self) -> set[int]:
        arrived, self._arrived = self._arrived, set()
        for key in arrived & self._hooks.keys():
            self._hooks.pop(key).remove()
        return arrived

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _noter(self, key: int) -> Callable[[Tensor], None]:
        return torch._disable_dynamo(lambda _: self._arrived.add(key))


class NoGradient(Check):
    def __init__(self) -> None:
        # The ids of the optimizer's parameters that have had none. A gradient of zeros counts.
        self._waiting: set[int] | None = None
        self._has_seen_any = False
        self._arrivals: _Arrivals | None = None
        self._updates_unseen = 0

    def observe(self, moment: Moment) -> None:
        guard = moment.guard
        if self._waiting is None:
            parameters = trained_parameters(guard)
            if engine_of(guard) is not None:
                parameters = [each for each in parameters if each.requires_grad]
                self._arrivals, self._updates_unseen = _Arrivals(parameters), moment.updates
                guard.undo.callback(self._arrivals.close)
            self._waiting = set(map(id, parameters))
        if self._waiting and moment.updates <= _UPDATES_FOR_A_BRANCH:
            if self._arrivals is None:
                seen = {id(p) for p in guard.backend.parameters() if p.grad is not None}
            else:
                seen = self._arrivals.take()
            self._waiting -= seen
            self._has_seen_any |= bool(seen)
            return
        self.observes_updates = False
        if self._arrivals is not None:
            self._arrivals.close()

    def measure(self, moment: Moment) -> Any:
        if not (self._waiting and _UPDATES <= moment.updates <= _UPDATES_FOR_A_BRANCH):
            return None
        if not self._has_seen_any:
            return None  # its turn may not have come, as for a discriminator that starts late
        waiting = self._waiting
        if moment.updates < _UPDATES_FOR_A_BRANCH:
            waiting = waiting - _untaken_branches(moment.guard, waiting)
        return [
            name
            for name, parameter in named_parameters(moment.guard).items()
            if id(parameter) in waiting and parameter.requires_grad and "expert" not in name.lower()
        ]

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        first, *others = measurements.values()
        everywhere = set(first).intersection(*others)
        names = [name for name in first if name in everywhere]
        if not names or len(measurements) < moment.vote.voters.size or moment.vote.is_isolated:
            return None
        steps = moment.updates - self._updates_unseen
        text = (
            f"no gradient has reached {list_names(names)} in {steps} steps.\n"
            "  The loss does not depend on them, or the graph is cut on the way. If that is "
            "meant, freeze them with requires_grad_(False)."
        )
        return Finding(notices.NO_GRADIENT, text, details={"parameter": names[0]})


def _untaken_branches(guard: Guard, waiting: set[int]) -> set[int]:
    """The parameters of those members of a list or dict of modules that have never been used."""
    found: set[int] = set()
    for module in filter(lambda each: each is not None, (m.module for m in guard.models)):
        for holder in module.modules():  # type: ignore[union-attr]
            if isinstance(holder, nn.ModuleList | nn.ModuleDict):
                members = [
                    {id(p) for p in each.parameters() if p.requires_grad}
                    for each in holder.children()
                ]
                if any(member - waiting for member in members):
                    found.update(*(member for member in members if member <= waiting))
    return found
