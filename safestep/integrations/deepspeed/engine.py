"""Puts a guard on an engine: the vote goes before its update."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from safestep.errors import SetupError
from safestep.integrations.deepspeed.gradients import gradients_kind
from safestep.integrations.guarding import STATE_KEY, say_unguarded, start_training
from safestep.job import progress
from safestep.patches import require_attributes, wrap_method
from safestep.policy import Policy, effective_policy
from safestep.runtime import start_job
from safestep.step.guard import Guard, guard_for
from safestep.step.indices.functional import check_lookups
from safestep.step.models import is_a
from safestep.step.voters import Voters

_Engine = TypeVar("_Engine")
_guarded_engines: weakref.WeakSet[Any] = weakref.WeakSet()


def wrap_engine(engine: _Engine, *, policy: Policy | None = None) -> _Engine:
    """Guard a DeepSpeed engine, and return it. Every rank must call this."""
    if not is_engine(engine):
        raise SetupError(
            "safestep: wrap_engine() takes the engine, the first thing that "
            f"deepspeed.initialize() returns, and not a {type(engine).__name__}."
        )
    start_job(effective_policy(policy))
    if guard := guard_engine(engine, effective_policy(policy)):
        guard.adopt(policy)
        start_training(guard, deepspeed_config=config_of(engine))
    return engine


def is_engine(model: Any) -> bool:
    return is_a(model, "DeepSpeedEngine")


def config_of(model: Any) -> dict[str, Any] | None:
    return model._config._param_dict if is_engine(model) else None


def guard_engine(engine: Any, policy: Policy) -> Guard | None:
    """Put a guard on ``engine`` without a collective. ``None`` if it cannot train under one."""
    if not hasattr(engine.optimizer, "step") or is_a(engine.optimizer, "DummyOptim"):
        return None  # an engine for inference
    if kind := _unguardable_kind(engine):
        say_unguarded(
            f"steps of {kind} are not guarded against NaNs. Timeouts and the watchdog are, and "
            "a bad index raises on the rank that meets it"
        )
        check_lookups(engine.module)
        return None
    guard = guard_for(engine, policy, Voters())
    if engine not in _guarded_engines:
        _attach(engine, guard)
    return guard


def _unguardable_kind(engine: Any) -> str | None:
    if is_a(engine, "PipelineEngine"):
        return "DeepSpeed's pipeline engine"
    if getattr(engine, "zenflow", False):
        return "ZenFlow, which updates weights during the backward pass,"
    return None


def _attach(engine: Any, guard: Guard) -> None:
    kind = gradients_kind(engine.optimizer)
    require_attributes(engine, "_take_model_step", "_config")
    require_attributes(engine.optimizer, *kind.needs)

    def backward(method: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        start_training(guard, deepspeed_config=config_of(engine))
        return method(guard.check(loss), *args, **kwargs)

    def take_step(method: Any, *args: Any, **kwargs: Any) -> None:
        # Old releases never lower this flag outside fp16, and plain optimizers do not have it.
        engine.optimizer.overflow = False
        gradients = kind(engine, lambda: method(*args, **kwargs))
        gradients.step(lambda: guard.decide(gradients, engine))
        progress.phase = "between steps"

    def save(
        method: Any,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        state = {STATE_KEY: guard.state_dict(), **(client_state or {})}
        return method(save_dir, tag, state, *args, **kwargs)

    def load(method: Any, *args: Any, **kwargs: Any) -> Any:
        path, client_state = method(*args, **kwargs)
        if client_state and STATE_KEY in client_state:
            guard.load_state_dict(client_state.pop(STATE_KEY))
        return path, client_state

    wrappers: dict[str, Callable[..., Any]] = {
        "backward": backward,
        "_take_model_step": take_step,
        "save_checkpoint": save,
        "load_checkpoint": load,
    }
    if hasattr(type(engine), "scale"):  # engine.scale(loss).backward()
        wrappers["scale"] = backward
    for name, wrapper in wrappers.items():
        guard.undo.callback(wrap_method(engine, name, wrapper))
    guard.step_number = lambda: engine.global_steps + 1
    _guarded_engines.add(engine)
    guard.undo.callback(_guarded_engines.discard, engine)
