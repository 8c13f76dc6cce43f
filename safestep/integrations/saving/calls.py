"""Reads a patched call."""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    return args[place] if place < len(args) else kwargs.get(name)


def caller() -> FrameType:
    """The frame that made the call, past safestep's own."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    is_ours = (str(f.f_globals.get("__name__")).startswith(("safestep.", "wrapt.")) for f in frames)
    return next((f for f, ours in zip(frames, is_ours, strict=True) if not ours), frames[-1])


def is_in(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals.get("__name__") == module
