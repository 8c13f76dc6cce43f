"""DeepSpeed: guards an engine, whoever runs the loop."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

from safestep.backends.deepspeed_engine import config_of, is_engine, trains, unguardable_kind
from safestep.backends.deepspeed_gradients import gradients_kind
from safestep.comm.voters import Voters
from safestep.errors import SetupError
from safestep.events import Event, emit, notices
from safestep.integrations import attach
from safestep.integrations.job_start import start_job
from safestep.integrations.plain_loops import close_optimizers_guards, leave_alone
from safestep.integrations.unguarded import leave_unguarded
from safestep.parts.names import lack_of
from safestep.parts.table import DEEPSPEED
from safestep.policy import Policy, is_switched_off
from safestep.runtime import effective_policy, runtime
from safestep.step.guard import Adapter, Facts, Guards

_Engine = TypeVar("_Engine")


class _EngineAdapter(Adapter):
    name = "DeepSpeed"

    def __init__(self, engine: Any) -> None:
        super().__init__()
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
    if adapter := guard_engine(engine, policy):
        attach.start(adapter, Voters())
    return engine


def guard_engine(engine: Any, policy: Policy | None = None) -> Adapter | None:
    """Guard ``engine`` for as long as it lives. Free of collectives."""
    guard = runtime[Guards].by_optimizer.get(engine)
    known = guard.adapters if guard else ()
    adapter = next((each for each in known if isinstance(each, _EngineAdapter)), None)
    adapter = adapter or _EngineAdapter(engine)
    adapter.choose_policy(policy)
    return adapter if add_engine(adapter, engine) else None


def add_engine(adapter: Adapter, engine: Any) -> bool:
    """Returns whether ``engine`` trains under guard."""
    if not trains(engine):
        return False
    # The engine steps the optimizer that it was given, after a vote of its own.
    close_optimizers_guards(engine)
    if kind := unguardable_kind(engine):
        emit(
            Event(
                f"steps of {kind} are not guarded against NaNs. Timeouts and the watchdog are, and "
                "a bad index raises on the rank that meets it.",
                notices.UNGUARDED,
            )
        )
        leave_alone(engine)
        return False
    if not _has_what_is_needed(engine.optimizer):
        leave_unguarded(engine)
        return False
    attach.add_model(adapter, engine)
    attach.add_optimizer(adapter, engine, Voters())
    return True


def _has_what_is_needed(optimizer: Any) -> bool:
    for name in gradients_kind(optimizer).needs:
        if not hasattr(optimizer, name):
            DEEPSPEED.switch_off(lack_of("deepspeed", f"{type(optimizer).__name__}.{name}"))
    return DEEPSPEED.check()
