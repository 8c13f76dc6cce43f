"""DeepSpeed: guards an engine, whoever runs the loop."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

from safestep.backends.deepspeed_engine import config_of, is_engine, trains, unguardable_kind
from safestep.backends.deepspeed_gradients import gradients_kind
from safestep.comm.voters import Voters
from safestep.errors import SetupError
from safestep.events.notices import say_unguarded
from safestep.integrations.adapter import Adapter, Facts
from safestep.integrations.handle import Handle
from safestep.integrations.job_start import start_job
from safestep.integrations.plain_loops import close_optimizers_guards, leave_alone
from safestep.integrations.unguarded import leave_unguarded
from safestep.parts.names import lack_of
from safestep.parts.table import DEEPSPEED
from safestep.policy import Policy, effective_policy, is_switched_off
from safestep.step.owners import owners

_Engine = TypeVar("_Engine")


class _EngineAdapter(Adapter):
    name = "DeepSpeed"

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.ref(engine)

    def facts(self) -> Facts:
        return Facts(deepspeed_config=config_of(self._engine()))

    def step_number(self) -> int:
        engine: Any = self._engine()
        return engine.global_steps + 1


def wrap_engine(engine: _Engine, *, policy: Policy | None = None) -> _Engine:
    """Guard one DeepSpeed engine.

    From now on, the ranks vote before each of its updates. Where the policy says to stop,
    `engine.step()` raises on all of them.

    It is a collective: every rank must call it at the same point.

    Args:
        engine: The first thing that `deepspeed.initialize()` returns.
        policy: The options. By default those of `patch_all()`, or else of the environment.

    Returns:
        The same engine.

    Raises:
        SetupError: If it is no engine, or this release of DeepSpeed cannot be guarded.
        PolicyError: If `policy` is no `Policy`, or the ranks have different policies.
    """
    if is_switched_off():
        return engine
    if not is_engine(engine):
        raise SetupError(
            "safestep: wrap_engine() takes the engine, the first thing that "
            f"deepspeed.initialize() returns, and not a {type(engine).__name__}."
        )
    start_job(effective_policy(policy))
    if handle := guard_engine(engine, policy):
        handle.start(Voters())
    return engine


def guard_engine(engine: Any, policy: Policy | None = None) -> Handle | None:
    """Guard ``engine`` for as long as it lives. Free of collectives."""
    guard = owners.guards.get(engine)
    known = (each.entry_point for each in (guard.memberships if guard else ()))
    handles = (each for each in known if isinstance(each, Handle))
    handle = next((each for each in handles if isinstance(each.adapter, _EngineAdapter)), None)
    handle = handle or Handle(_EngineAdapter(engine))
    handle.chosen_policy = policy or handle.chosen_policy
    return handle if add_engine(handle, engine) else None


def add_engine(handle: Handle, engine: Any) -> bool:
    """Returns whether ``engine`` trains under guard."""
    if not trains(engine):
        return False
    # The engine steps the optimizer that it was given, after a vote of its own.
    close_optimizers_guards(engine)
    if kind := unguardable_kind(engine):
        say_unguarded(
            f"steps of {kind} are not guarded against NaNs. Timeouts and the watchdog are, and "
            "a bad index raises on the rank that meets it"
        )
        leave_alone(engine)
        return False
    if not _has_what_is_needed(engine.optimizer):
        leave_unguarded(engine)
        return False
    handle.add_model(engine)
    handle.add_optimizer(engine, Voters())
    return True


def _has_what_is_needed(optimizer: Any) -> bool:
    for name in gradients_kind(optimizer).needs:
        if not hasattr(optimizer, name):
            DEEPSPEED.switch_off(lack_of("deepspeed", f"{type(optimizer).__name__}.{name}"))
    return DEEPSPEED.check()
