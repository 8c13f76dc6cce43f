"""Carries ``patch_all()`` into ranks that a script starts itself.

A job in which only some ranks vote would hang, and one in which none does is unguarded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import safestep
from safestep.integrations.automatic import LIGHTNING_NAMESPACES
from safestep.patches import Patch
from safestep.policy import Policy, effective_policy


@dataclasses.dataclass
class _PatchedEntry:
    function: Callable[..., Any]
    policy: Policy

    def __call__(self, *args: Any) -> Any:
        safestep.patch_all(**dataclasses.asdict(self.policy))
        return self.function(*args)


def _spawn(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def start(fn: Callable[..., Any], *rest: Any, **more: Any) -> Any:
        return wrapped(_PatchedEntry(fn, effective_policy()), *rest, **more)

    return start(*args, **kwargs)


def _rerun_command(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    command = result[0] if isinstance(result, tuple) else result  # Hydra's comes with a folder
    command[1:1] = ["-m", "safestep", "run"]
    return result


_SPAWN_REASON = "Spawned ranks do not run the code under `if __name__ == '__main__'`."
PATCHES = (
    Patch("torch.multiprocessing.spawn", "start_processes", _spawn, _SPAWN_REASON),
    Patch("torch.multiprocessing", "start_processes", _spawn, _SPAWN_REASON),
)

# For `safestep run` only: a script that calls patch_all() itself does so again when it is rerun.
RERUN_PATCHES = tuple(
    Patch(
        f"{namespace}.strategies.launchers.subprocess_script",
        function,
        _rerun_command,
        "Lightning starts the other ranks by running the script again.",
    )
    for namespace in LIGHTNING_NAMESPACES
    for function in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd")
)
