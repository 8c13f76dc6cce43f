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
from safestep.backends.optimizers import OptimizerBackend
from safestep.backends.trials import OptimizerTrial, stop_trial_before
from safestep.patches import disable_dynamo, keep_out_of_dynamo, patch, patch_class
from safestep.runtime import runtime
from safestep.step import phase
from safestep.step.decision import Action
from safestep.step.early_exit import StepAbandoned
from safestep.step.ending import vote_on_step
from safestep.step.gradients import Skipped
from safestep.step.graphs import is_in_backward, is_recorded_for_later
from safestep.step.guard import Guard, Guards
from safestep.step.memory_errors import explain_out_of_memory
from safestep.step.model import ThisThread

_REASON = "The vote comes before the update, and a skipped step never reaches it."
_GLOBAL_PRE_HOOKS = getattr(sys.modules["torch.optim.optimizer"], "_global_optimizer_pre_hooks", {})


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
    guard, has_hooks, before = _before_update(optimizer, wrapped)
    if guard is None:
        return wrapped(*args, **kwargs)
    closure = args[0] if args else kwargs.get("closure")
    if not callable(closure):
        update = functools.partial(wrapped, *args, **kwargs)
        run = _step_after_hooks if has_hooks else _plain_step
        return _update(guard, functools.partial(run, guard, optimizer, update), before)

    def step(voting_closure: Any) -> Any:
        if args:
            return wrapped(voting_closure, *args[1:], **kwargs)
        return wrapped(**{**kwargs, "closure": voting_closure})

    return _update(guard, lambda: _closure_step(guard, closure).run(step), None)


@patch("torch.amp.grad_scaler", "GradScaler.step", "Votes also when the scaler skips a step.")
@keep_out_of_dynamo
def _scaler_step(wrapped: Any, scaler: Any, args: Any, kwargs: Any) -> Any:
    """The scaler does not call the optimizer after an overflow, so the vote comes first."""
    stepped = args[0] if args else kwargs.get("optimizer")
    is_scaling = scaler.is_enabled() and scaler._scale is not None
    guard, _, before = _before_update(stepped) if is_scaling else (None, False, None)
    if guard is None:
        return wrapped(*args, **kwargs)
    return _update(
        guard,
        lambda: None if _skips_scaled(guard, scaler, stepped) else wrapped(*args, **kwargs),
        before,
    )


@patch(
    "torch.distributed.checkpoint.state_dict",
    "_init_optim_state",
    "Its step() only makes the optimizer's state, and one rank may call it alone.",
    optional=True,
)
def _init_state(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with runtime[ThisThread].updating():
        return wrapped(*args, **kwargs)


@keep_out_of_dynamo
def _update(
    guard: Guard, vote_and_update: Callable[[], Any], collectives_before: int | None
) -> Any:
    here = runtime[ThisThread]
    here.is_updating = True
    try:
        result = vote_and_update()
    except BaseException as error:
        guard.unobserved = None  # it holds the gradients
        explain_out_of_memory(error, guard.models[0])
        raise
    finally:
        here.is_updating = False
    _after_update(guard, collectives_before)
    return result


@disable_dynamo
def _before_update(optimizer: Any, step: Any = None) -> tuple[Guard | None, bool, int | None]:
    """Returns the guard that votes, whether pre-hooks will run, and a count of collectives."""
    here = runtime[ThisThread]
    if here.is_on_trial:
        stop_trial_before(optimizer, step)
    if here.is_updating or (guard := _voting_guard(optimizer)) is None:
        return None, False, None
    own = vars(optimizer).get("_optimizer_step_pre_hooks")
    has_hooks = (
        own is not None and bool(own or _GLOBAL_PRE_HOOKS) and getattr(step, "hooked", False)
    )
    is_isolated = not guard.plan.has_voters and guard.voters() is None
    return guard, has_hooks, ddp.all_collectives() if is_isolated else None


@disable_dynamo
def _after_update(guard: Guard, collectives_before: int | None) -> None:
    guard.update_was_launched()
    phase.enter("between steps")
    # Where a rank skips by itself, the update must hold no collective. Muon's often does.
    if collectives_before is not None and ddp.all_collectives() != collectives_before:
        guard.give_up(
            "it runs collectives of its own, and ranks that might skip alone would hang there. "
            "Call safestep.protect() to have them vote"
        )


def _voting_guard(optimizer: Any) -> Guard | None:
    """The guard that votes on this call, if one does. Its plan is then up to date."""
    guards = runtime[Guards]
    guard = guards.by_optimizer.by_id.get(id(optimizer)) or guard_within(optimizer)
    # The module that held its parameters may have been made for the moment, and be gone.
    if (guard is None or guard.forget_freed_models()) and guards.adopt_optimizer is not None:
        guard = guards.adopt_optimizer(optimizer) or guard
    if guard is None or guard.is_passive:
        return None
    if is_in_backward():
        guard.give_up("it steps during the backward pass")
    elif is_recorded_for_later():
        guard.give_up("they are traced or captured in a CUDA graph")
    elif (plan := guard.update_plan()).is_meta:
        return None
    elif plan.device.type in ("xla", "lazy"):
        guard.give_up("a vote would make this device wait")
    return None if guard.is_passive else guard


def guard_within(optimizer: Any) -> Guard | None:
    """The guard of an optimizer that shares this one's groups, as wrappers do."""
    groups = getattr(optimizer, "param_groups", None)
    for guard in runtime[Guards].by_optimizer.values():
        inner = guard.backend.optimizer
        if groups is not None and getattr(inner, "param_groups", None) is groups:
            return guard
    return None


@keep_out_of_dynamo
def _plain_step(guard: Guard, optimizer: Any, update: Callable[[], Any]) -> Any:
    is_over, trial = _vote(guard, optimizer, update)
    if trial is None:
        return None if is_over else update()
    return trial.result if is_over else trial.update()


@keep_out_of_dynamo
def _step_after_hooks(guard: Guard, optimizer: Any, update: Callable[[], Any]) -> Any:
    """Pre-hooks may mend or spoil gradients, so the vote is the last of them."""
    waiting = [guard]

    def vote(*_: Any) -> None:
        # Hooks run a second time where a subclass calls its base's step().
        if waiting and _vote(waiting.pop())[0]:
            raise Skipped

    hook = optimizer.register_step_pre_hook(vote)
    try:
        return update()
    except Skipped:
        return None
    finally:
        hook.remove()


@disable_dynamo
def _vote(
    guard: Guard, optimizer: Any = None, update: Callable[[], Any] | None = None
) -> tuple[bool, OptimizerTrial | None]:
    """Returns whether the step is over without ``update``, and the trial if there may be one."""
    backend = guard.backend
    assert isinstance(backend, OptimizerBackend)
    gradients, trial = backend.gradients(), None
    if update is not None and backend.survived_trials is not None:
        trial = gradients.trial = OptimizerTrial(backend, optimizer, update, watch_steps)
    # One of torch's own optimizers leaves the gradients in place for the health checks.
    may_wait = update is not None and trial is None
    is_skipped = vote_on_step(guard, gradients, may_wait=may_wait) is Action.SKIP
    return is_skipped or (trial is not None and trial.has_run), trial


@disable_dynamo
def _closure_step(guard: Guard, closure: Any) -> ClosureStep:
    assert isinstance(guard.backend, OptimizerBackend)
    return ClosureStep(guard, guard.backend, closure)


@disable_dynamo
def _skips_scaled(guard: Guard, scaler: Any, stepped: Any) -> bool:
    gradients = ScaledGradients(stepped, scaler, guard.policy.spike_factor is not None)
    try:
        action = vote_on_step(guard, gradients)
    except StepAbandoned:
        scaler.update(scaler.get_scale())  # or the next step would count as unscaled already
        raise
    if action is Action.OVERFLOW:
        gradients.report_overflow()
    return action is Action.SKIP
