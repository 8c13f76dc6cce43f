"""Puts back the state of a DDP communication hook, such as PowerSGD's, after a skipped step."""

from __future__ import annotations

import copy
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from safestep.events import Event, emit, notices
from safestep.step.gradients import local_values
from safestep.text import one_line
from safestep.trees import map_leaves

# For each step.
_MOST_COPIED_BYTES = 512 * 2**20
_MOST_NODES = 2**14


class HookSnapshot:
    """What does not fit the bounds is put back only if the hook replaces it, and not edits it."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._bytes_left, self._nodes_left = _MOST_COPIED_BYTES, _MOST_NODES
        self._is_complete = True
        self._attributes: dict[Any, Any] = {}
        # Short containers come first, so that a hook's growing log does not use up their share.
        for name, value in sorted(attributes_of(state).items(), key=_length_of_value):
            if name == "error_dict":  # PowerSGD's, as large as the gradients, are never edited
                self._attributes[name] = dict(value)
            else:
                self._attributes[name] = map_leaves(self._copy_of, value, self._stays_closed)

    def restore(self) -> None:
        if isinstance(state := self._state, dict):
            for name in state.keys() - self._attributes.keys():
                del state[name]
            state.update(self._attributes)
        else:
            for name, value in self._attributes.items():
                object.__setattr__(state, name, value)
        if not self._is_complete:
            text = (
                f"a skipped step does not put back all of {one_line(type(state).__name__)}, the "
                f"state of a communication hook. At most {_MOST_COPIED_BYTES // 2**20} MiB and "
                f"{_MOST_NODES:,} values of it are copied in a step."
            )
            emit(Event(text, notices.UNGUARDED))

    def _stays_closed(self, value: Any) -> bool:
        if type(value) not in (dict, list):
            return True
        return not self._takes(nodes=len(value))

    def _copy_of(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return value.detach().clone() if self._takes(local_values(value).nbytes) else value
        return copy.deepcopy(value) if type(value).__name__ == "RandomState" else value

    def _takes(self, nbytes: int = 0, nodes: int = 0) -> bool:
        """Returns whether there was room."""
        if nbytes > self._bytes_left or nodes > self._nodes_left:
            self._is_complete = False
            return False
        self._bytes_left, self._nodes_left = self._bytes_left - nbytes, self._nodes_left - nodes
        return True


def attributes_of(state: Any) -> dict[Any, Any]:
    if isinstance(state, dict):
        return state
    if isinstance(state, nn.Module | dist.ProcessGroup):
        return {}
    names = [*getattr(state, "__dict__", ()), *getattr(state, "__slots__", ())]
    return {name: getattr(state, name) for name in names if hasattr(state, name)}


def _length_of_value(item: tuple[Any, Any]) -> int:
    return len(item[1]) if type(item[1]) in (dict, list) else 0
