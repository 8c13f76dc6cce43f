"""The models under one guard, seen through whatever wraps them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from safestep.incidents import warn_once
from safestep.step.indices.functional import check_lookups
from safestep.step.indices.lookups import WatchedModel, plain_name
from safestep.step.voters import ALONE, Voters


def is_a(value: Any, *class_names: str) -> bool:
    """``isinstance`` by name, for classes that are slow to import or may not be installed."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def wrapper_chain(model: nn.Module) -> list[nn.Module]:
    """``model``, then what it wraps, down to the user's own module."""
    if is_a(model, "OptimizedModule"):
        return [model, *wrapper_chain(model._orig_mod)]  # type: ignore[arg-type]
    if isinstance(model, DistributedDataParallel | DataParallel) or is_a(model, "DeepSpeedEngine"):
        return [model, *wrapper_chain(model.module)]  # type: ignore[arg-type]
    return [model]


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward pass gathers parameters, as under FSDP and ZeRO-3."""
    under_fsdp = any(is_a(m, "FSDPModule", "FullyShardedDataParallel") for m in model.modules())
    return under_fsdp or any(hasattr(parameter, "ds_id") for parameter in model.parameters())


class _ForwardListener:
    """A forward pre-hook that keeps no guard alive, and does nothing in a copy of the model."""

    def __init__(self, on_forward: Callable[[bool, Any], None]) -> None:
        self._on_forward = WeakMethod(on_forward)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and (on_forward := self._on_forward()):
            batch = {**dict(enumerate(args)), **kwargs} if kwargs or len(args) != 1 else args[0]
            on_forward(module.training and torch.is_grad_enabled(), batch)

    def __reduce__(self) -> Any:
        # Something from the standard library that takes any arguments and returns None.
        return getattr, (contextlib.nullcontext(), "__exit__")


class GuardedModels:
    def __init__(self, on_forward: Callable[[bool, Any], None]) -> None:
        self._listener = _ForwardListener(on_forward)
        self.data_parallel_wrappers: list[DistributedDataParallel] = []
        self._chains: list[list[nn.Module]] = []
        self._hooks: list[RemovableHandle] = []
        self._watched: list[WatchedModel] = []
        self._listens = True
        self._a_parameter: Tensor | None = None

    def __iter__(self) -> Iterator[nn.Module]:
        return (chain[-1] for chain in self._chains)

    def __contains__(self, model: nn.Module) -> bool:
        return any(wrapper_chain(model)[-1] is known for known in self)

    @property
    def first(self) -> nn.Module:
        return self._chains[0][-1]

    def add(self, model: nn.Module) -> bool:
        """Returns whether the model is new, and not a known one in other wrappers."""
        chain = wrapper_chain(model)
        known = next((known for known in self._chains if known[-1] is chain[-1]), None)
        if known is None:
            self._chains.append(chain)
        elif len(chain) > len(known):
            known[:] = chain
        modules = (module for chain in self._chains for module in chain)
        self.data_parallel_wrappers = [m for m in modules if isinstance(m, DistributedDataParallel)]
        if self._a_parameter is None:
            self._a_parameter = next(model.parameters(), None)
        self.release()
        for chain in self._chains:
            self._watched.append(check_lookups(chain[-1]))
            if self._listens:
                self._watched[-1].voters.add(self)
                # DataParallel copies hooks into its threads, and compiled code skips ours: so
                # the outermost module is the one to listen to.
                if not isinstance(chain[0], torch.jit.ScriptModule):
                    self._hooks.append(
                        chain[0].register_forward_pre_hook(self._listener, with_kwargs=True)
                    )
        return known is None

    def stop_listening(self) -> None:
        """For a framework that announces its micro-batches itself."""
        self._listens = False
        self.release()

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        while self._watched:
            self._watched.pop().voters.discard(self)

    def device(self) -> torch.device:
        parameter = self._a_parameter
        return torch.device("cpu") if parameter is None or parameter.is_meta else parameter.device

    def voters_now(self, voters: Voters) -> Voters:
        """Under ``Join``, a rank that has run out of data would never come to a vote."""
        if not any(ddp._join_config.enable for ddp in self.data_parallel_wrappers):
            return voters
        warn_once(
            "under DDP's Join, ranks cannot vote. Steps with non-finite gradients are still "
            "skipped on all of them, but a non-finite loss with finite gradients is not."
        )
        return ALONE

    def first_of(self, parameters: list[Tensor]) -> tuple[int, str] | None:
        """The place and name of whichever of ``parameters`` comes first in the models."""
        wanted = {id(parameter) for parameter in parameters}
        named = (pair for model in self for pair in model.named_parameters()) if wanted else ()
        for place, (name, parameter) in enumerate(named):
            if id(parameter) in wanted:
                return place, plain_name(name)
        return None
