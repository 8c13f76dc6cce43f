"""Accelerate: guards what an ``Accelerator`` has prepared. Trainer is guarded through it too."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from safestep.integrations.deepspeed import engine as deepspeed
from safestep.integrations.guarding import load_state, save_state, say_unguarded, start_training
from safestep.patches import patch, require_attributes
from safestep.policy import Policy, effective_policy
from safestep.step.guard import Guard, guard_for, live_guards
from safestep.step.models import wrapper_chain
from safestep.step.outcome import Outcome
from safestep.step.voters import Voters

_UNGUARDED_BACKENDS = ("XLA", "MEGATRON_LM")

# Weak on both sides: after accelerator.free_memory(), the model must be free to go.
_guards: weakref.WeakKeyDictionary[Any, weakref.ref[Guard]] = weakref.WeakKeyDictionary()
_preparing: weakref.WeakSet[Any] = weakref.WeakSet()
_wrapped_models: weakref.WeakKeyDictionary[Any, weakref.WeakSet[nn.Module]]
_wrapped_models = weakref.WeakKeyDictionary()
# Schedulers made under patch_all(), as loops often step one that they did not prepare.
loose_schedulers: weakref.WeakSet[Any] = weakref.WeakSet()


def guard_accelerator(
    accelerator: Any, policy: Policy, models: Iterable[Any], optimizers: Iterable[Any] = ()
) -> Guard | None:
    """Guard the prepared models and optimizers and the given ones, once there are both.

    Free of collectives.
    """
    require_attributes(accelerator, "_models", "_optimizers", "_schedulers", "_dataloaders")
    trained = [
        model
        for model in (*accelerator._models, *models)
        if deepspeed.is_engine(model) or any(p.requires_grad for p in model.parameters())
    ]
    optimizers = [unwrapped(each, "optimizer") for each in (*accelerator._optimizers, *optimizers)]
    if engines := list(filter(deepspeed.is_engine, trained)):
        guard = next(filter(None, [deepspeed.guard_engine(e, policy) for e in engines]), None)
    elif _can_guard(accelerator, optimizers) and _is_training(trained, optimizers):
        guard = guard_for(trained[0], policy, voters_of(accelerator))
        for model in trained[1:]:
            guard.add_model(model)
        for optimizer in optimizers:
            guard.add_optimizer(optimizer)
    else:
        guard = None
    if guard is None:
        return None
    if _guard_of(accelerator) is not guard:
        _guards[accelerator] = weakref.ref(guard)
        _connect(accelerator, guard)
    for scheduler in accelerator._schedulers:
        guard.add_scheduler(unwrapped(scheduler, "scheduler"))
    return guard


def prepare_guarded(accelerator: Any, prepare: Callable[[], Any]) -> Any:
    """Run a ``prepare`` method, then guard. They call each other, and only the outermost counts."""
    if accelerator in _preparing:
        return prepare()
    _preparing.add(accelerator)
    try:
        prepared = prepare()
    finally:
        _preparing.discard(accelerator)
    # Only what prepare() returns has its DDP wrapper, and the optimizer may come in a later call.
    wrapped = _wrapped_models.setdefault(accelerator, weakref.WeakSet())
    results = prepared if isinstance(prepared, tuple) else [prepared]
    wrapped.update(each for each in results if isinstance(each, nn.Module))
    inner = [wrapper_chain(model)[-1] for model in accelerator._models]
    guard_accelerator(
        accelerator, effective_policy(), [m for m in wrapped if wrapper_chain(m)[-1] in inner]
    )
    return prepared


def unwrapped(value: Any, attribute: str) -> Any:
    """Look through Accelerate's wrappers, whose ``step()`` does nothing while it accumulates."""
    while type(value).__module__.startswith("accelerate.") and attribute in vars(value):
        value = getattr(value, attribute)
    return value


def voters_of(accelerator: Any) -> Voters:
    return Voters(alone=accelerator.num_processes == 1)


def deepspeed_config_of(accelerator: Any) -> dict[str, Any] | None:
    return next(filter(None, map(deepspeed.config_of, accelerator._models)), None)


def _is_training(models: list[Any], optimizers: list[Any]) -> bool:
    """Ranks that optimize only tensors of their own, such as latents, need not keep in step."""
    owned = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    return any(id(parameter) in owned for model in models for parameter in model.parameters())


def _can_guard(accelerator: Any, optimizers: list[Any]) -> bool:
    if accelerator.distributed_type.name in _UNGUARDED_BACKENDS:
        say_unguarded(
            f"steps under Accelerate's {accelerator.distributed_type.name} are not guarded"
        )
        return False
    names = [type(optimizer).__name__ for optimizer in optimizers]
    if getattr(accelerator, "has_lomo_optimizer", False) or "LayerWiseDummyOptimizer" in names:
        say_unguarded("steps are not guarded, as this optimizer updates during the backward pass")
        return False
    return True


def _connect(accelerator: Any, guard: Guard) -> None:
    _backward.apply()
    accelerator = weakref.proxy(accelerator)
    live = weakref.ref(guard)

    def report_skip(outcome: Outcome) -> None:
        """Make ``optimizer_step_was_skipped`` tell the truth."""
        for prepared in accelerator._optimizers:
            if hasattr(prepared, "__has_overflow__"):
                prepared.__has_overflow__ = True
            elif prepared.scaler is None:
                prepared._is_overflow = outcome is Outcome.SKIP

    def save(models: Any, weights: Any, folder: str) -> None:
        if (guard := live()) and accelerator.is_main_process:
            save_state(guard, folder)

    def load(models: Any, folder: str) -> None:
        if guard := live():
            load_state(guard, folder)

    guard.listeners.append(report_skip)
    guard.undo.enter_context(accelerator.register_save_state_pre_hook(save))
    guard.undo.enter_context(accelerator.register_load_state_pre_hook(load))


def _guard_of(accelerator: Any) -> Guard | None:
    guard = _guards[accelerator]() if accelerator in _guards else None
    return guard if guard in live_guards else None


@patch("accelerate.accelerator", "Accelerator.backward", "Records each loss for the vote.")
def _backward(wrapped: Any, accelerator: Any, args: Any, kwargs: Any) -> Any:
    _record(accelerator, args[0] if args else kwargs.get("loss"))
    return wrapped(*args, **kwargs)


@torch._disable_dynamo
def _record(accelerator: Any, loss: Any) -> None:
    guard = _guard_of(accelerator)
    if guard is None:
        return
    if not guard.has_started:
        _start(accelerator, guard)
    # An engine records for itself: there may be several, each with its own guard.
    if accelerator.distributed_type.name != "DEEPSPEED":
        guard.check(loss)


def _start(accelerator: Any, guard: Guard) -> None:
    optimizers = [unwrapped(each, "optimizer") for each in accelerator._optimizers]
    for scheduler in list(loose_schedulers):
        if any(unwrapped(scheduler.optimizer, "optimizer") is each for each in optimizers):
            guard.add_scheduler(scheduler)
    loader = next(iter(accelerator._dataloaders), None)
    start_training(guard, loader=loader, deepspeed_config=deepspeed_config_of(accelerator))
