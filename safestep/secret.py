"""Keeps ``alert_command`` out of what a script prints and saves."""

from __future__ import annotations

import os
import shlex
from multiprocessing.context import get_spawning_popen
from typing import Any


class SecretCommand(tuple[str, ...]):
    """A command's words. They are pickled only into the pipe to a process that is being spawned.

    Elsewhere, as in a checkpoint that holds a callback, the loader's own environment stands in.
    """

    def __repr__(self) -> str:
        return "<alert_command>"

    def __deepcopy__(self, _: Any) -> SecretCommand:
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return _from_environment, ()
        return SecretCommand, (tuple(self),)


def _from_environment() -> SecretCommand | None:
    """Checkpoints name this function, so it must keep its name and its module."""
    try:
        return SecretCommand(shlex.split(os.environ.get("SAFESTEP_ALERT_COMMAND", ""))) or None
    except ValueError:  # Policy reports it
        return None
