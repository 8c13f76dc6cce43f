"""``patch_all()``: every integration at once, for frameworks imported before or after it."""

from __future__ import annotations

import dataclasses
import importlib
import pickle
from collections.abc import Callable
from typing import Any

from safestep.comm import part_agreement
from safestep.events import Event, emit
from safestep.events.alerts import hooks
from safestep.integrations import framework_hooks
from safestep.integrations.deepspeed import zero3_loading
from safestep.integrations.job_start import start_job
from safestep.integrations.saving.patches import watch_saves
from safestep.job import world_group
from safestep.parts.table import STEPS
from safestep.patches import Patch
from safestep.policy import Policy, is_switched_off, policy_from_options
from safestep.runtime import effective_policy, has_asked, runtime


def patch_all(**options: Any) -> None:
    """Guard every training loop that this process starts.

    Call it on every rank, as the script's first line. It runs no collective, and the frameworks
    may be imported before or after it. A second call only replaces the policy.

    Args:
        **options: Fields of `Policy`. They are also the defaults of the other entry points.

    Raises:
        PolicyError: If an option or a `SAFESTEP_*` variable is unknown, or has a wrong value.
    """
    if not is_switched_off():
        patch_everything(policy_from_options(options), asked=True)


def patch_everything(policy: Policy, asked: bool) -> None:
    """``asked`` is false where only ``SAFESTEP_ENABLE`` or ``safestep run`` has turned us on."""
    was_on = runtime.policy is not None
    runtime.policy, runtime.has_asked = policy, asked
    if not was_on and world_group() is not None:
        part_agreement.join_world()
    start_job(policy, replaces=was_on)
    early = (*part_agreement.PATCHES, *framework_hooks.PATCHES)
    for patch in (*early, *_SPAWN_PATCHES, *zero3_loading.PATCHES):
        patch.apply()
    watch_saves()
    if not was_on:
        framework_hooks.watch_plain_loops()


def require_steps() -> None:
    """Raise :class:`SetupError` if this release of torch lacks what every entry point needs."""
    if not is_switched_off():
        importlib.import_module("torch")
        STEPS.check()


def unpatch_all() -> None:
    """Turn safestep off in this process.

    This removes all patches, stops the watchdog and closes every guard, also those of `protect`
    and the other entry points. Process groups keep the timeouts that they were given.

    Call it on every rank, between the same two steps. A rank that is still guarded would wait
    for the others at its next step.
    """
    runtime.reset()


@dataclasses.dataclass
class _PatchedEntry:
    """Carries ``patch_all()`` into a spawned rank. A job in which only some ranks vote would hang.

    The rank reads this from a pipe, so no option shows on its command line.
    """

    function: Callable[..., Any]
    policy: Policy
    asked: bool

    def __call__(self, *args: Any) -> Any:
        if not is_switched_off():
            patch_everything(self.policy, self.asked)
        # Functions that are added on import, or inherited by a fork, are here already.
        if not runtime[hooks.Functions]:
            for pickled in vars(self).get("hooks", ()):
                _adopt_hook(pickled)
        return self.function(*args)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "hooks": [_pickled(function) for function in runtime[hooks.Functions]],
        }


def _pickled(function: hooks.Function) -> bytes:
    try:
        return pickle.dumps(function)
    except Exception:  # an object may raise anything. The rank says so, if it matters there
        return b""


def _adopt_hook(pickled: bytes) -> None:
    try:
        hooks.on_incident(pickle.loads(pickled))
    except Exception:
        message = (
            "an on_incident function could not be passed to this spawned rank, and will not be "
            "called. Define it at the top level of a module."
        )
        emit(Event(message, once=True))


def _spawn(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def start(fn: Callable[..., Any], *rest: Any, **more: Any) -> Any:
        return wrapped(_PatchedEntry(fn, effective_policy(), has_asked()), *rest, **more)

    return start(*args, **kwargs)


_SPAWN_REASON = "Spawned ranks do not run the code under `if __name__ == '__main__'`."
_SPAWN_PATCHES = (
    Patch("torch.multiprocessing.spawn", "start_processes", _spawn, _SPAWN_REASON),
    Patch("torch.multiprocessing", "start_processes", _spawn, _SPAWN_REASON),
)
