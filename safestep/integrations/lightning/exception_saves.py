"""Keeps callbacks' saves on an exception from writing ruined weights.

The save is left out and nothing is raised, so that Lightning still cleans up, and the user still
gets the first error.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from safestep import job
from safestep.errors import InvalidStepError
from safestep.log import warn
from safestep.patches import wrap_method


class _Refused(BaseException):
    """Leaves the callback, before it rotates or links checkpoints."""


def check_saves_after(ours: Any, trainer: Any, check: Callable[[], None]) -> None:
    """From the ``on_exception`` of ``ours``. The weights are read only if a save is tried."""

    def save(method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            check()
        except InvalidStepError as error:
            why = str(error).removeprefix("safestep: ").partition("\n")[0]
            warn(f"rank {job.rank()} saves no checkpoint on this exception: {why}")
            raise _Refused from None
        return method(*args, **kwargs)

    def watch_once(callback: Any) -> None:
        def on_exception(method: Any, *args: Any, **kwargs: Any) -> None:
            stop_watching()
            with contextlib.suppress(_Refused), contextlib.ExitStack() as undo:
                undo.callback(wrap_method(trainer, "save_checkpoint", save))
                method(*args, **kwargs)

        stop_watching = wrap_method(callback, "on_exception", on_exception)

    for callback in trainer.callbacks[trainer.callbacks.index(ours) + 1 :]:
        watch_once(callback)
