"""A DeepSpeed engine as a guard's back end: the vote goes before its update."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safestep import job
from safestep.backends import autograd
from safestep.backends.deepspeed_gradients import gradients_kind
from safestep.backends.zero_loss import (
    awaits_real_loss,
    is_disconnected_zero,
    noted_stand_in,
    say_it_cannot_be_skipped,
)
from safestep.comm.voters import Voters
from safestep.parts.table import DEEPSPEED
from safestep.patches import disable_dynamo, wrap_method
from safestep.runtime import runtime
from safestep.step import history, phase
from safestep.step.backward import check_loss
from safestep.step.decision import Action
from safestep.step.ending import vote_on_step
from safestep.step.gradients import Gradients
from safestep.step.guard import Guard, Guards
from safestep.step.model import ThisThread
from safestep.step.names import is_a
from safestep.step.plan import Backend, Layout

# These take steps of their own on each rank, and agree only now and then.
_LOCAL_OPTIMIZERS = ("ZeroOneAdam", "OnebitAdam", "OnebitLamb")


def is_engine(model: Any) -> bool:
    return is_a(model, "DeepSpeedEngine")


def config_of(model: Any) -> dict[str, Any] | None:
    return model._config._param_dict if is_engine(model) else None


def trains(engine: Any) -> bool:
    return hasattr(engine.optimizer, "step") and not is_a(engine.optimizer, "DummyOptim")


def unguardable_kind(engine: Any) -> str | None:
    if is_a(engine, "PipelineEngine"):
        return "DeepSpeed's pipeline engine"
    if getattr(engine, "zenflow", False):
        return "ZenFlow, which updates weights during the backward pass,"
    for name in ("SuperOffload", "Reflow"):
        if any(name in kind.__name__ for kind in type(engine.optimizer).__mro__):
            return f"{name}, which starts to update before all gradients are known,"
    return None


class _EngineBackend(Backend):
    can_clear_gradients = False

    def __init__(self, engine: Any) -> None:
        self.name = type(getattr(engine, "basic_optimizer", engine.optimizer)).__name__
        self.engine = weakref.ref(engine)
        self._device = torch.device(engine.device)
        stage = int(engine.zero_optimization_stage())
        self._layout = Layout()
        self._layout.name, self._layout.is_sharded = f"ZeRO-{stage}", stage == 3
        self._layout.voters = Voters()
        self._arrivals: dict[int, None] = {}
        self._hooks: list[RemovableHandle] | None = None if stage in (1, 2) else []

    def watch_first_backward(self, engine: Any) -> None:
        """ZeRO fills its buckets with the gradients that come, so a stand-in must give the same."""
        if self._hooks is None:
            trained = (each for each in engine.module.parameters() if each.requires_grad)
            self._hooks = [each.register_hook(self._noter(id(each))) for each in trained]
        else:
            self.stop_watching()

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def gradient_order(self, engine: Any) -> list[Tensor] | None:
        by_id = {id(each): each for each in engine.module.parameters()}
        return [by_id[key] for key in self._arrivals if key in by_id] or None

    def _noter(self, key: int) -> Callable[[Tensor], None]:
        return lambda _: self._arrivals.setdefault(key)

    def parameters(self) -> list[Tensor]:
        return []  # it takes gradients away from them as they come

    def gradients(self) -> None:
        return None

    def layout(self) -> Layout:
        return self._layout

    def device(self) -> torch.device:
        return torch.device("cpu") if self._device.type == "cpu" else self._device


def guard_of(engine: Any) -> Guard:
    """The engine's one guard, made now if it has none. An entry point must then join it."""
    if (known := runtime[Guards].by_optimizer.get(engine)) is not None:
        return known
    guard = runtime[Guards].by_optimizer[engine] = Guard(backend := _EngineBackend(engine))
    guard.undo.callback(backend.stop_watching)
    for each in autograd.PATCHES:
        each.apply()
    wrappers: dict[str, Callable[..., Any]] = {
        "backward": _backward,
        "_take_model_step": _take_step,
        "save_checkpoint": _save,
        "load_checkpoint": _load,
    }
    if hasattr(type(engine), "scale"):  # engine.scale(loss).backward()
        wrappers["scale"] = _backward
    reference = weakref.ref(engine)
    for name, wrapper in wrappers.items():
        guard.undo.callback(wrap_method(engine, name, _given(reference, wrapper)))
    guard.undo.callback(lambda: runtime[Guards].by_optimizer.discard(reference()))
    return guard


def _given(engine: weakref.ref[Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    def call(method: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(
            engine(), runtime[Guards].by_optimizer.get(engine()), method, *args, **kwargs
        )

    return call


def _backward(
    engine: Any, guard: Guard, method: Any, loss: Tensor, *args: Any, **kwargs: Any
) -> Any:
    return method(_checked(engine, guard, loss), *args, **kwargs)


@disable_dynamo
def _checked(engine: Any, guard: Guard, loss: Tensor) -> Tensor:
    """Before the engine scales it, after which a healthy loss may be infinite."""
    backend = guard.backend
    assert isinstance(backend, _EngineBackend)
    guard.update_plan()
    guard.on_start(guard, guard.voters())
    if job.world_size() > 1 and awaits_real_loss(guard.models[0]):
        if not is_disconnected_zero(loss):
            backend.watch_first_backward(engine)
        elif guard.is_sharded():
            say_it_cannot_be_skipped("ZeRO-3")
        else:
            loss = noted_stand_in(guard.models[0], loss, backend.gradient_order(engine))
    check_loss([guard], loss)
    return loss


def _take_step(engine: Any, guard: Guard, method: Any, *args: Any, **kwargs: Any) -> None:
    # Old releases never lower this flag outside fp16, and plain optimizers do not have it.
    engine.optimizer.overflow = False
    gradients = gradients_kind(engine.optimizer)(engine, lambda: method(*args, **kwargs))
    guard.backend.stop_watching()  # type: ignore[attr-defined]
    with runtime[ThisThread].updating():
        gradients.step(lambda: _vote(guard, gradients))
    if not DEEPSPEED.is_on:  # its optimizer's step gave no chance to vote
        guard.close()
    phase.enter("between steps")


@disable_dynamo
def _vote(guard: Guard, gradients: Gradients) -> Action:
    guard.update_plan()
    return vote_on_step(guard, gradients)


def _save(
    _: Any,
    guard: Guard,
    method: Any,
    save_dir: Any,
    tag: Any = None,
    client_state: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    guard.observer.before_save(guard)
    state = {history.STATE_KEY: history.saved_state([guard.history]), **(client_state or {})}
    return method(save_dir, tag, state, *args, **kwargs)


def _load(_: Any, guard: Guard, method: Any, *args: Any, **kwargs: Any) -> Any:
    path, client_state = method(*args, **kwargs)
    if client_state and history.STATE_KEY in client_state:
        history.load_state([guard.history], client_state.pop(history.STATE_KEY))
    return path, client_state


def engine_of(guard: Guard) -> Any:
    """``None`` for a torch optimizer's guard."""
    return guard.backend.engine() if isinstance(guard.backend, _EngineBackend) else None


def optimized_parameters(engine: Any) -> list[Tensor]:
    """Under ZeRO and with 16 bits, ``param_groups`` holds flat copies in their place."""
    optimizer = engine.optimizer
    for name in ("bit16_groups", "bf16_groups", "fp16_groups"):
        if groups := getattr(optimizer, name, None):
            return [parameter for group in groups for parameter in group]
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def replica_group(engine: Any) -> Any:
    """The ranks whose weights should be equal, or ``None`` if there are no others."""
    is_local = type(engine.basic_optimizer).__name__ in _LOCAL_OPTIMIZERS
    if engine.zero_optimization_stage() == 3 or is_local or not engine.enable_backward_allreduce:
        return None
    return engine.data_parallel_group if engine.dp_world_size > 1 else None


def is_replicated(parameter: Tensor) -> bool:
    """It is neither an expert's, nor a shard of an ``OptimizedLinear``."""
    return getattr(parameter, "allreduce", True) and not hasattr(parameter, "ds_optim_param")
