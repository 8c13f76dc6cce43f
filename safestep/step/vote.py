"""A healthy step's one collective. It only sounds the alarm: the inquiry says what is wrong."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from safestep.step.indices import lookups
from safestep.step.voters import Voters
from safestep.step.window import Window


def ballot(window: Window, norm: Tensor | None, objects: bool, device: torch.device) -> Tensor:
    """One float32 on the device: not finite after a fault, and 0 if no label was supervised.

    One number and not a flag for each cause, because gloo takes twice as long to add up two.
    """
    one = _one(device)
    if objects:
        return one * math.nan
    size = window.loss_size(device)
    base = size if size is not None and window.has_labels() else one
    # Zero times infinity is NaN, so neither factor can hide the other.
    mine = torch.addcmul(base, one if size is None else size, one if norm is None else norm.to(one))
    bad_index = lookups.training_ledger.alarm(device)
    return mine if bad_index is None else mine.masked_fill_(bad_index, math.nan)


def is_quiet(mine: Tensor, voters: Voters) -> bool:
    """Whether no rank's ballot shows anything amiss."""
    return 0 < voters.all_reduce_sum(mine) < math.inf


def quiet_norm(mine: Tensor, norm: Tensor | None, voters: Voters) -> float | None:
    """Like :func:`is_quiet`, and in the same collective the ranks' mean gradient norm."""
    square = torch.zeros_like(mine) if norm is None else norm.to(mine).square()
    total, squares = voters.all_reduce_sum(torch.stack([mine, square]))
    return math.sqrt(squares / voters.size) if total > 0 and total + squares < math.inf else None


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)
