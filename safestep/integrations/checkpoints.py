"""The skip counters in a checkpoint's folder, in a file that a run without safestep never opens."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from safestep.events import Event, emit
from safestep.events.formats import PLAIN_JSON
from safestep.step.guard import Adapter

STATE_FILE = "safestep_state.json"


def save_state(adapter: Adapter, checkpoint_dir: str | os.PathLike[str]) -> None:
    write_state(adapter.state_dict(), checkpoint_dir)


def write_state(state: dict[str, Any], checkpoint_dir: str | os.PathLike[str]) -> None:
    try:
        Path(checkpoint_dir, STATE_FILE).write_text(PLAIN_JSON.dumps(state))
    except OSError as error:
        emit(Event(f"cannot save the skip counters ({error}). The save goes on."))


def load_state(adapter: Adapter, checkpoint_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns all that the file holds."""
    path, state = Path(checkpoint_dir, STATE_FILE), {}
    try:
        adapter.load_state_dict(state := PLAIN_JSON.read(path))
    except FileNotFoundError:
        pass  # written without safestep
    except (OSError, ValueError) as error:
        emit(Event(f"cannot read the skip counters in {path} ({error}). They start afresh."))
    return state
