"""Finds the NaNs and infinities of one sample, before a collate function can move or mix it."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from safestep.diagnostics import quietly
from safestep.step.batches import MOST_NODES, is_readable
from safestep.text import one_line
from safestep.trees import has_type, leaves_of

_WORDS = {"nan": "NaN", "inf": "infinite", "-inf": "minus infinity"}


def flaws_of(sample: Any) -> list[str]:
    """Such as ``["audio is NaN"]``. It runs none of the user's code."""
    flaws = set()
    with quietly():
        for leaf in leaves_of(sample, MOST_NODES, with_floats=True):
            for value in _extremes(leaf.value):
                if not math.isfinite(value):
                    flaws.add(f"{_name_of(leaf.path)} is {_WORDS[repr(value)]}")
    return sorted(flaws)


def _extremes(value: Any) -> list[float]:
    """Numbers of which one is not finite if any element is not."""
    if has_type(value, float):
        return [float.__float__(value)]
    if type(value) in (list, tuple):
        with contextlib.suppress(TypeError, OverflowError):  # texts, or a None among the numbers
            return _extremes(sum(value))
    if is_readable(value):
        if value.is_cpu and value.is_floating_point() and value.element_size() > 1:
            return list(map(float, value.detach().aminmax())) if value.numel() else []
    elif type(value).__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind == "f":
        return [float(value.min()), float(value.max())] if value.size else []
    return []


def _name_of(path: str) -> str:
    """The places within nested lists are left out, so that one field has one name."""
    first, *others = path.split(".")
    first = f"item {first}" if first.isdigit() else first or "the sample"
    return one_line(".".join([first, *(each for each in others if not each.isdigit())]))
