"""Puts the vote before the update of a torch optimizer, with or without a ``GradScaler``."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from safestep.backends import autograd, clipping, ddp
from safestep.backends.closures import ClosureStep
from safestep.backends.grad_scaler import ScaledGradients
from safestep.backends.optimizers import OptimizerBackend, OptimizerGradients
from safestep.backends.trials import OptimizerTrial, stop_trial_before
from safestep.patches import disable_dynamo, keep_out_of_dynamo, patch, patch_class
from safestep.runtime import runtime
from safestep.step import phase
from safestep.step.decision import APPLY, Action
from safestep.step.early_exit import StepAbandoned
from safestep.step.ending import vote_on_step
from safestep.step.gradients import Skipped
from safestep.step.graphs import BACKWARD, RECORDED, current_mode
from safestep.step.guard import Guard, Guards
from safestep.step.memory_errors import explain_out_of_memory
from safestep.step.model import ThisThread

_REASON = "The vote comes before the update, and a skipped step never reaches it."
_GLOBAL_PRE_HOOKS = getattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_pre_hooks", {})

# What is left of a step() after its vote.
_Rest = Callable[[], Any]


def guard_of(optimizer: Any) -> Guard:
    """The optimizer's one guard, made now if it has none. An entry point must then join it."""
    guard = runtime[Guards].by_optimizer.get(optimizer)
    if guard is None:
        guard = runtime[Guards].by_optimizer[optimizer] = Guard(OptimizerBackend(optimizer))
        reference = weakref.ref(optimizer)
        guard.undo.callback(lambda: runtime[Guards].by_optimizer.discard(reference()))
        for each in (*autograd.PATCHES, *clipping.PATCHES, *ddp.PATCHES, _scaler_step, _init_state):
            each.apply()
        # On the class, since a wrapper on the instance would keep it alive in a cycle.
        if not watch_steps(type(optimizer)) or "step" in vars(optimizer):
            guard.undo.callback(_wrap_own_step(optimizer))
    return guard


def watch_steps(kind: type) -> bool:
    return patch_class(kind, "step", _step, _REASON)


def _wrap_own_step(optimizer: Any) -> Callable[[], None]:
    """A scheduler leaves a ``step`` on the instance, which goes past the class's patch."""
    before, step, reference = vars(optimizer).get("step"), optimizer.step, weakref.ref(optimizer)

    @functools.wraps(getattr(step, "__func__", step))
    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        return _step(step, owner, args, kwargs)

    @functools.wraps(step)
    def function(*args: Any, **kwargs: Any) -> Any:
        return _step(step, reference(), args, kwargs)

    # A scheduler that is made later takes a method apart by __func__ and __self__.
    optimizer.step = types.MethodType(method, optimizer) if hasattr(step, "__func__") else function
    installed = id(optimizer.step)

    def undo() -> None:
        if (owner := reference()) is not None and id(vars(owner).get("step")) == installed:
            del owner.step
            if before is not None:
                owner.step = before

    return undo


@keep_out_of_dynamo
def _step(wrapped: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
    guard, before = _voting_guard(optimizer, wrapped)
    if guard is None:
        return wrapped(*args, **kwargs)
    closure = args[0] if args else kwargs.get("closure")
    if not callable(closure):
        return _update(guard, before, _vote_before_step, optimizer, wrapped, args, kwargs)

    def step(voting_closure: Any) -> Any:
        if args:
            return wrapped(voting_closure, *args[1:], **kwargs)
        return wrapped(**{**kwargs, "closure": voting_closure})

    return _update(guard, None, _vote_after_closure, closure, step)


@patch("torch.amp.grad_scaler", "GradScaler.step", "Votes also when the scaler skips a step.")
@keep_out_of_dynamo
def _scaler_step(wrapped: Any, scaler: Any, args: Any, kwargs: Any) -> Any:
    """The scaler does not call the optimizer after an overflow, so the vote comes first."""
    is_scaling = scaler.is_enabled() and scaler._scale is not None
    optimizer = args[0] if args else kwargs.get("optimizer")
    guard, before = _voting_guard(optimizer) if is_scaling else (None, None)
    if guard is None:
        return wrapped(*args, **kwargs)
    step = functools.partial(wrapped, *args, **kwargs)
    return _update(guard, before, _vote_on_scaled, optimizer, step, scaler)


@patch(
    "torch.distributed.checkpoint.state_dict",
    "_init_optim_state",
    "Its step() only makes the optimizer's state, and one rank may call it alone.",
    optional=True,
)
def _init_state(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with runtime[ThisThread].updating():
        return wrapped(*args, **kwargs)


@disable_dynamo
def _voting_guard(optimizer: Any, step: Any = None) -> tuple[Guard | None, int | None]:
    """The guard that votes on this call, if one does. Its plan is then up to date.

    Where this rank would skip by itself, it also returns how many collectives have begun.
    """
    here, guards = runtime[ThisThread], runtime[Guards]
    if here.is_on_trial:
        stop_trial_before(optimizer, step)
    if here.is_updating:
        return None, None
    guard = guards.by_optimizer.by_id.get(id(optimizer)) or guard_within(optimizer)
    # The module that held its parameters may have been made for the moment, and be gone.
    needs_model = guard is None or (guard.has_freed_model and guard.forget_freed_models())
    if needs_model and guards.adopt_optimizer is not None:
        guard = guards.adopt_optimizer(optimizer) or guard
    if guard is None or guard.is_passive:
        return None, None
    if (mode := current_mode()) is BACKWARD:
        guard.give_up("it steps during the backward pass")
    elif mode is RECORDED:
        guard.give_up("they are traced or captured in a CUDA graph")
    elif (plan := guard.update_plan()).device_type in ("xla", "lazy"):
        guard.give_up("a vote would make this device wait")
    elif not plan.is_meta:
        is_isolated = not plan.has_voters and guard.voters() is None
        return guard, ddp.all_collectives() if is_isolated else None
    return None, None


def guard_within(optimizer: Any) -> Guard | None:
    """The guard of an optimizer that shares this one's groups, as wrappers do."""
    groups = getattr(optimizer, "param_groups", None)
    for guard in runtime[Guards].by_optimizer.values():
        inner = guard.backend.optimizer
        if groups is not None and getattr(inner, "param_groups", None) is groups:
            return guard
    return None


@keep_out_of_dynamo
def _update(
    guard: Guard, collectives_before: int | None, vote: Callable[..., _Rest], *args: Any
) -> Any:
    """``vote(guard, *args)`` runs uncompiled, and what it returns may be compiled."""
    here = runtime[ThisThread]
    here.is_updating = True
    try:
        result = vote(guard, *args)()
    except BaseException as error:
        guard.unobserved = None  # it holds the gradients
        explain_out_of_memory(error, guard.models[0])
        raise
    finally:
        here.is_updating = False
    _after_update(guard, collectives_before)
    return result


@disable_dynamo
def _vote_before_step(guard: Guard, optimizer: Any, wrapped: Any, args: Any, kwargs: Any) -> _Rest:
    backend, step = guard.backend, functools.partial(wrapped, *args, **kwargs)
    assert isinstance(backend, OptimizerBackend)
    hooks = vars(optimizer).get("_optimizer_step_pre_hooks")
    if hooks is not None and (hooks or _GLOBAL_PRE_HOOKS) and getattr(wrapped, "hooked", False):
        return functools.partial(_step_after_hooks, guard, optimizer, step)
    gradients = OptimizerGradients(backend.parameters())
    if backend.survived_trials is None:
        # One of torch's own optimizers leaves the gradients in place for the health checks.
        return _nothing if vote_on_step(guard, gradients, may_wait=True) is Action.SKIP else step
    trial = gradients.trial = OptimizerTrial(backend, optimizer, step, watch_steps)
    is_over = vote_on_step(guard, gradients) is Action.SKIP or trial.has_run
    return (lambda: trial.result) if is_over else trial.update


@disable_dynamo
def _vote_on_scaled(guard: Guard, optimizer: Any, step: _Rest, scaler: Any) -> _Rest:
    gradients = ScaledGradients(optimizer, scaler, guard.policy.spike_factor is not None)
    try:
        action = vote_on_step(guard, gradients)
    except StepAbandoned:
        scaler.update(scaler.get_scale())  # or the next step would count as unscaled already
        raise
    if action is Action.OVERFLOW:
        gradients.report_overflow()
    return _nothing if action is Action.SKIP else step


@disable_dynamo
def _vote_after_closure(guard: Guard, closure: Any, step: Callable[[Any], Any]) -> _Rest:
    assert isinstance(guard.backend, OptimizerBackend)
    return functools.partial(ClosureStep(guard, guard.backend, closure).run, step)


@keep_out_of_dynamo
def _step_after_hooks(guard: Guard, optimizer: Any, step: _Rest) -> Any:
    """Pre-hooks may mend or spoil gradients, so the vote is the last of them."""
    waiting = [guard]

    def vote(*_: Any) -> None:
        # Hooks run a second time where a subclass calls its base's step().
        if waiting and _is_skipped(waiting.pop()):
            raise Skipped

    hook = optimizer.register_step_pre_hook(vote)
    try:
        return step()
    except Skipped:
        return None
    finally:
        hook.remove()


@disable_dynamo
def _is_skipped(guard: Guard) -> bool:
    assert isinstance(guard.backend, OptimizerBackend)
    return vote_on_step(guard, guard.backend.gradients()) is Action.SKIP


@keep_out_of_dynamo
def _nothing() -> None:
    """What is left of a skipped step."""


@disable_dynamo
def _after_update(guard: Guard, collectives_before: int | None) -> None:
    if guard.unobserved is not None:  # the health checks run now, while the device is busy
        (vote, number), guard.unobserved = guard.unobserved, None
        guard.observer.after_vote(guard, vote, APPLY, number)
    phase.enter("between steps")
    # Where a rank skips by itself, the update must hold no collective. Muon's often does.
    if collectives_before is not None and ddp.all_collectives() != collectives_before:
        guard.give_up(
            "it runs collectives of its own, and ranks that might skip alone would hang there. "
            "Call safestep.protect() to have them vote"
        )
