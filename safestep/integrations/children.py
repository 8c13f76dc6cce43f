"""Carries ``patch_all()`` into ranks that a script starts itself.

A job in which only some ranks vote would hang, and one in which none does is unguarded.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

from safestep import autostart
from safestep.asked import has_asked
from safestep.events.alerts import hooks
from safestep.log import warn_once
from safestep.patches import Patch
from safestep.policy import Policy, effective_policy, is_switched_off

_THROUGH_SAFESTEP = ["-m", "safestep", "run"]


@dataclasses.dataclass
class _PatchedEntry:
    """A spawned rank reads this from a pipe, so no option shows on its command line."""

    function: Callable[..., Any]
    policy: Policy
    asked: bool

    def __call__(self, *args: Any) -> Any:
        from safestep.integrations.patching import patch_everything  # which imports this module

        if not is_switched_off():
            patch_everything(self.policy, self.asked)
        # Functions that are added on import, or inherited by a fork, are here already.
        if not hooks.functions:
            for pickled in vars(self).get("hooks", ()):
                _adopt_hook(pickled)
        return self.function(*args)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "hooks": [_pickled(function) for function in hooks.functions]}


def _pickled(function: hooks.Function) -> bytes:
    try:
        return pickle.dumps(function)
    except Exception:  # an object may raise anything. The rank says so, if it matters there
        return b""


def _adopt_hook(pickled: bytes) -> None:
    try:
        hooks.on_incident(pickle.loads(pickled))
    except Exception:
        warn_once(
            "an on_incident function could not be passed to this spawned rank, and will not be "
            "called. Define it at the top level of a module."
        )


def _spawn(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def start(fn: Callable[..., Any], *rest: Any, **more: Any) -> Any:
        return wrapped(_PatchedEntry(fn, effective_policy(), has_asked()), *rest, **more)

    return start(*args, **kwargs)


def _rerun_command(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    command = result[0] if isinstance(result, tuple) else result  # Hydra's comes with a folder
    # Lightning's Trainer imports these functions from Fabric, patched or not yet.
    if command[1:4] != _THROUGH_SAFESTEP:
        command[1:1] = _THROUGH_SAFESTEP
    return result


def _launch_ranks(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not autostart.is_installed():
        warn_once(
            f"the ranks that torchrun starts will not be guarded, since {autostart.PTH_FILE} is "
            "not in site-packages. Install safestep with pip, or use: torchrun -m safestep run"
        )
    return wrapped(*args, **kwargs)


_SPAWN_REASON = "Spawned ranks do not run the code under `if __name__ == '__main__'`."
PATCHES = (
    Patch("torch.multiprocessing.spawn", "start_processes", _spawn, _SPAWN_REASON),
    Patch("torch.multiprocessing", "start_processes", _spawn, _SPAWN_REASON),
)

# For `safestep run` only: a script that calls patch_all() itself does so again when it is rerun.
_RERUN_PATCHES = tuple(
    Patch(
        f"{namespace}.strategies.launchers.subprocess_script",
        function,
        _rerun_command,
        "Lightning starts the other ranks by running the script again.",
        # Without the switch, the other ranks would run unguarded, and this one must too.
        optional=autostart.is_installed(),
    )
    for namespace in (
        "lightning.pytorch",
        "lightning.fabric",
        "pytorch_lightning",
        "lightning_fabric",
    )
    for function in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd")
)
RUN_PATCHES = (
    *_RERUN_PATCHES,
    Patch(
        "torch.distributed.launcher.api",
        "launch_agent",
        _launch_ranks,
        "Says so if SAFESTEP_ENABLE cannot reach the ranks.",
        optional=True,
    ),
)
