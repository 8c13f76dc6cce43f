"""Accelerate: guards what an ``Accelerator`` has prepared."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from safestep.backends.deepspeed_engine import config_of, is_engine
from safestep.backends.optimizers import parameters_of
from safestep.backends.wrappers import holds_any
from safestep.comm.voters import Voters
from safestep.events import Event, emit, notices
from safestep.integrations import attach
from safestep.integrations.checkpoints import load_state, save_state
from safestep.integrations.deepspeed.engine import add_engine
from safestep.integrations.plain_loops import leave_alone
from safestep.integrations.saving.patches import watch_saves
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.step.decision import Action
from safestep.step.guard import Adapter, Facts, Guards

_UNGUARDED_BACKENDS = ("XLA", "MEGATRON_LM")


class _Preparation(threading.local):
    is_running = False


class AcceleratorAdapter(Adapter):
    name = "Accelerate"

    def __init__(self, accelerator: Any, policy: Policy | None = None) -> None:
        super().__init__(policy)
        # Weak, since the optimizers that it holds keep this adapter alive.
        self._accelerator = weakref.ref(accelerator)

    def facts(self) -> Facts:
        return Facts(
            loader=next(iter(self._prepared("_dataloaders")), None),
            deepspeed_config=next(filter(None, map(config_of, self._prepared("_models"))), None),
        )

    def on_step(self, optimizer: Any, action: Action) -> None:
        """Make ``optimizer_step_was_skipped`` tell the truth."""
        for prepared in self._prepared("_optimizers"):
            if hasattr(prepared, "__has_overflow__"):
                prepared.__has_overflow__ = True
            elif prepared.scaler is None and unwrapped(prepared, "optimizer") is optimizer:
                prepared._is_overflow = action is Action.SKIP

    def _prepared(self, name: str) -> list[Any]:
        return getattr(self._accelerator(), name, [])


def add_prepared(
    adapter: Adapter,
    accelerator: Any,
    models: Iterable[nn.Module] = (),
    optimizers: Iterable[Any] = (),
    voters: Voters | None = None,
) -> bool:
    """Guard the prepared objects and the given ones. Returns whether any of them trains."""
    models = [*models, *accelerator._models]
    optimizers = [unwrapped(each, "optimizer") for each in (*optimizers, *accelerator._optimizers)]
    if engines := list(filter(is_engine, models)):
        is_guarded = any([add_engine(adapter, engine) for engine in engines])  # noqa: C419
    elif why := _why_unguarded(accelerator, optimizers):
        emit(Event(f"{why}.", notices.UNGUARDED))
        for model in models:
            leave_alone(model)
        return False
    else:
        for model in models:
            attach.add_model(adapter, model)
        # Ranks that optimize only tensors of their own, such as latents, need not keep in step.
        trained = [each for each in optimizers if _trains_any(each, models)]
        for optimizer in trained:
            attach.add_optimizer(adapter, optimizer, voters)
        is_guarded = bool(trained)
    for scheduler in accelerator._schedulers if is_guarded else ():
        attach.add_scheduler(adapter, unwrapped(scheduler, "scheduler"))
    return is_guarded


def prepare_guarded(accelerator: Any, prepare: Callable[[], Any]) -> Any:
    """Run a ``prepare`` method, then guard. They call each other, and only the outermost counts."""
    if runtime[_Preparation].is_running:
        return prepare()
    runtime[_Preparation].is_running = True
    try:
        prepared = prepare()
    finally:
        runtime[_Preparation].is_running = False
    adapter = runtime[Guards].by_accelerator.get(accelerator) or _new_adapter(accelerator)
    add_prepared(adapter, accelerator, voters=_alone_or_none(accelerator))
    return prepared


def with_counters(accelerator: Any, values: dict[str, Any]) -> dict[str, Any]:
    """They join the script's own entries, since an entry of ours would move a tracker's step."""
    adapter = runtime[Guards].by_accelerator.get(accelerator)
    metrics = {} if adapter is None else adapter.metrics()
    return {**values, **metrics} if metrics else values


def unwrapped(value: Any, attribute: str) -> Any:
    """Look through Accelerate's wrappers, whose ``step()`` does nothing while it accumulates."""
    while type(value).__module__.startswith("accelerate.") and attribute in vars(value):
        value = getattr(value, attribute)
    return value


def voters_of(accelerator: Any) -> Voters:
    return Voters(alone=accelerator.num_processes == 1)


def _alone_or_none(accelerator: Any) -> Voters | None:
    return voters_of(accelerator) if accelerator.num_processes == 1 else None


def _trains_any(optimizer: Any, models: list[nn.Module]) -> bool:
    ids = set(map(id, parameters_of(optimizer)))
    return any(holds_any(model, ids) for model in models)


def _why_unguarded(accelerator: Any, optimizers: list[Any]) -> str | None:
    if accelerator.distributed_type.name in _UNGUARDED_BACKENDS:
        return f"steps under Accelerate's {accelerator.distributed_type.name} are not guarded"
    names = [type(optimizer).__name__ for optimizer in optimizers]
    if getattr(accelerator, "has_lomo_optimizer", False) or "LayerWiseDummyOptimizer" in names:
        return "steps are not guarded, as this optimizer updates during the backward pass"
    return None


class _StateHook:
    """For ``save_state`` and ``load_state``, which give a hook the folder as its last argument."""

    def __init__(self, function: Callable[[Any, str], object], adapter: Adapter) -> None:
        self._function, self._adapter = function, weakref.ref(adapter)

    def __call__(self, *args: Any) -> None:
        if adapter := self._adapter():
            self._function(adapter, args[-1])

    def __reduce__(self) -> Any:
        """A copy of the Accelerator needs no safestep: it gets a built-in that has no effect."""
        return getattr, ("", "format")


def _new_adapter(accelerator: Any) -> Adapter:
    watch_saves()
    adapter = runtime[Guards].by_accelerator[accelerator] = AcceleratorAdapter(accelerator)
    save, load = _StateHook(save_state, adapter), _StateHook(load_state, adapter)
    if accelerator.is_main_process:
        adapter.undo.enter_context(accelerator.register_save_state_pre_hook(save))
    adapter.undo.enter_context(accelerator.register_load_state_pre_hook(load))
    return adapter
