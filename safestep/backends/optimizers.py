"""A torch optimizer as a guard's back end."""

from __future__ import annotations

import functools
import inspect
import operator
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from safestep.backends import fsdp
from safestep.backends.ddp import DataParallelLayout
from safestep.backends.wrappers import holds_any
from safestep.runtime import runtime
from safestep.step.gradients import Gradients, total_norm
from safestep.step.model import Models
from safestep.step.names import is_a
from safestep.step.plan import Backend, Layout

_gradient_of, _is_given = operator.attrgetter("grad"), functools.partial(operator.is_not, None)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs_step(step: Any) -> bool:
    """torch's own optimizers apply whatever gradients they are given."""
    return getattr(inspect.unwrap(step), "__module__", "").startswith("torch.")


class OptimizerGradients(Gradients):
    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters, self._gradients = parameters, list(map(_gradient_of, parameters))

    def by_parameter(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._parameters, self._gradients, strict=True)
        return [pair for pair in pairs if pair[1] is not None]

    def norm(self) -> Tensor | None:
        return total_norm(list(filter(_is_given, self._gradients)))

    def discard(self) -> None:
        # Zeros, not None: the loop's own zero_grad() decides which of the two it wants.
        for gradient in filter(_is_given, self._gradients):
            gradient.detach().zero_()


class OptimizerBackend(Backend):
    def __init__(self, optimizer: Any) -> None:
        self.name = type(optimizer).__name__
        # Whether its step() moves weights before or between calls of a closure. None: not known.
        self.moves_weights_early: bool | None = True if is_a(optimizer, "LBFGS") else None
        # How often its step() has stayed finite on non-finite gradients. None: it cannot.
        self.survived_trials: int | None = (
            None if is_torchs_step(getattr(type(optimizer), "step", None)) else 0
        )
        self.has_counted_collectives = False
        self._optimizer = weakref.ref(optimizer)

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def parameters(self) -> list[Tensor]:
        parameters: list[Tensor] = []
        for group in getattr(self._optimizer(), "param_groups", ()):
            parameters += group["params"]
        return parameters

    def gradients(self) -> Gradients:
        return OptimizerGradients(self.parameters())

    def device(self) -> torch.device:
        parameters = self.parameters()
        is_real = parameters and not parameters[0].is_meta
        return parameters[0].device if is_real else torch.device("cpu")

    def layout(self) -> Layout:
        return layout_of(self.parameters())


def layout_of(parameters: list[Tensor]) -> Layout:
    ids = set(map(id, parameters))
    kinds = "DistributedDataParallel", "FullyShardedDataParallel"
    wrappers = [
        each for each in runtime[Models].wrappers if is_a(each, *kinds) and holds_any(each, ids)
    ]
    replicated = [each for each in wrappers if isinstance(each, DistributedDataParallel)]
    if replicated:
        return DataParallelLayout(replicated)
    if wrappers:
        return fsdp.FlatParameterLayout(max(wrappers, key=lambda each: each.process_group.size()))
    if distributed := list(filter(fsdp.is_distributed_tensor, parameters)):
        modules = (
            model.module for model in runtime[Models].by_module.values() if model.module is not None
        )
        is_fsdp = any(holds_any(each, ids) and fsdp.uses_fsdp(each) for each in modules)
        return fsdp.MeshLayout(distributed, is_fsdp)
    return Layout()
