"""Guards optimizers that nobody has pointed out: all under ``patch_all()``, else later ones.

Their steps are decided by the ranks that reduced the gradients together, and by no others.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from safestep.backends import autograd, ddp, pipelining, updates
from safestep.backends.optimizers import OptimizerBackend, parameters_of
from safestep.backends.wrappers import guarded_model, holds_any, models_holding, wrapper_chain
from safestep.events import Event, emit, notices
from safestep.health import loads
from safestep.integrations import attach
from safestep.patches import disable_dynamo, on_removal, patch
from safestep.runtime import runtime
from safestep.step.guard import Adapter, Guard, Guards
from safestep.step.model import GuardedModel, Models, ThisThread
from safestep.step.schedulers import SchedulerHolds, hold_on_skips

_FOUND_LATE = torch.optim.Optimizer, LRScheduler


class _PlainLoop(Adapter):
    is_implicit = True


def watch_optimizers(and_existing: bool = False) -> None:
    """From now on, see every torch optimizer being made and stepped."""
    if and_existing:
        _adopt_existing()
    if _new_optimizer.active:
        return
    # A rank that has no optimizer takes part in the votes that backward passes begin.
    for each in (_new_optimizer, *autograd.PATCHES, *ddp.PATCHES, *pipelining.PATCHES):
        each.apply()
    loads.load_state_dict.apply()
    runtime[Guards].adopt_optimizer = _adopt_at_step
    on_removal(lambda: setattr(runtime[Guards], "adopt_optimizer", None))
    for kind in _subclasses_of(torch.optim.Optimizer):
        if getattr(vars(kind).get("step"), "hooked", False):  # torch's mark of a class in use
            updates.watch_steps(kind)


def adopt(optimizer: Any) -> Guard | None:
    """Guard ``optimizer`` if it trains a model that is guarded, or any under ``patch_all()``."""
    parameters = parameters_of(optimizer)
    ids = set(map(id, parameters))
    known = (each.module for each in dict.fromkeys(runtime[Models].by_module.values()))
    modules = [each for each in known if each is not None and holds_any(each, ids)]
    if runtime.policy is not None:
        held = {id(parameter) for each in modules for parameter in each.parameters()}
        modules[:0] = models_holding(each for each in parameters if id(each) not in held)
    models = {runtime[Models].by_module.get(each) or guarded_model(each): each for each in modules}
    if any(model.is_left_alone for model in models):
        return None
    for model, module in models.items():
        if runtime.policy is not None and not any(each.is_implicit for each in model.adapters):
            attach.add_model(_PlainLoop(), module)
        for adapter in list(model.adapters):
            attach.add_optimizer(adapter, optimizer)
    return runtime[Guards].by_optimizer.get(optimizer)


def hold_scheduler(scheduler: Any) -> None:
    optimizer: Any = getattr(scheduler, "optimizer", None)
    while runtime[Guards].by_optimizer.get(optimizer) is None and "optimizer" in getattr(
        optimizer, "__dict__", ()
    ):
        optimizer = optimizer.optimizer  # Accelerate's and Fabric's wrappers
    if guard := runtime[Guards].by_optimizer.get(optimizer) or updates.guard_within(optimizer):
        hold_on_skips(scheduler, [guard.counts])


def close_optimizers_guards(module: nn.Module) -> None:
    for model in _models_overlapping(module):
        for guard in model.guards:
            if isinstance(guard, Guard) and isinstance(guard.backend, OptimizerBackend):
                guard.close()


def leave_alone(module: nn.Module) -> None:
    """For a model that trains in a way that cannot be guarded. A bad index still raises at once."""
    close_optimizers_guards(module)
    for model in (guarded_model(module), *_models_overlapping(module)):
        model.is_left_alone = True


def _models_overlapping(module: nn.Module) -> list[GuardedModel]:
    ids = set(map(id, wrapper_chain(module)[-1].parameters()))
    models = dict.fromkeys(runtime[Models].by_module.values())
    return [each for each in models if each.module is not None and holds_any(each.module, ids)]


def _adopt_existing() -> None:
    """For a ``patch_all()`` that comes after the script's set-up."""
    existing = [each for each in gc.get_objects() if issubclass(type(each), _FOUND_LATE)]
    for each in existing:
        # Wrappers, such as Accelerate's, have no groups of their own.
        if "param_groups" in vars(each) and runtime[Guards].by_optimizer.get(each) is None:
            adopt(each)
    for each in existing:
        if isinstance(each, LRScheduler) and runtime[SchedulerHolds].get(each) is None:
            hold_scheduler(each)


def _subclasses_of(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses_of(subclass)


def _adopt_at_step(optimizer: Any) -> Guard | None:
    """For one that was copied or made before safestep started, or whose parameters were swapped."""
    if not hasattr(optimizer, "param_groups") or optimizer in runtime[Guards].unguarded_optimizers:
        return None
    guard = adopt(optimizer)
    if guard is None:
        runtime[Guards].unguarded_optimizers.add(optimizer)
        if runtime.policy is not None and not models_holding(parameters_of(optimizer)):
            name = type(optimizer).__name__
            emit(
                Event(
                    f"{name} is not guarded, as it optimizes tensors that are in no model.",
                    notices.UNGUARDED,
                )
            )
    return guard


@patch("torch.optim.optimizer", "Optimizer.__init__", "Guards optimizers that are made later.")
def _new_optimizer(wrapped: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    _notice(optimizer)


@disable_dynamo
def _notice(optimizer: Any) -> None:
    runtime[Guards].optimizers.add(optimizer)
    updates.watch_steps(type(optimizer))
    # One that keeps its groups elsewhere may not be ready yet, and is adopted at its step.
    if not runtime[ThisThread].is_updating and "param_groups" in vars(optimizer):
        adopt(optimizer)
