"""What a guard needs to know about where parameters and gradients live. See ``backends/``."""

from __future__ import annotations

import abc
from collections.abc import Callable

import torch
from torch import Tensor

from safestep.comm.voters import Voters
from safestep.step.gradients import Gradients


class Layout:
    """How parameters are spread over ranks. This base class stands for a model that is not."""

    name: str | None = None
    # A forward pass gathers parameters, and a backward pass may leave `.grad` as it was.
    is_sharded = False
    # `.grad` is put away from the forward pass to the end of the backward pass.
    moves_gradients = False
    # Those that share each parameter, and so can only step together.
    voters: Voters | None = None

    def can_vote(self) -> bool:
        return True

    def count_collectives(self) -> list[int]:
        """Call it before a backward pass, and give the result to :meth:`reduced_over`."""
        return []

    def reduced_over(self, counts_before: list[int]) -> Voters | None:
        """The ranks that have just reduced gradients together, if any have."""
        return None

    def save_reduction_state(self) -> Callable[[], None] | None:
        """Returns a function that undoes what backward passes do to the reducer from now on."""
        return None


class Backend(abc.ABC):
    """An optimizer or an engine. It holds that object weakly, since the object holds it."""

    name: str
    # Whether gradients can be thrown away in the middle of an accumulation window.
    can_clear_gradients = True

    @abc.abstractmethod
    def parameters(self) -> list[Tensor]:
        """Those whose ``.grad`` shows what backward passes and the script have done."""

    def first_parameter(self) -> Tensor | None:
        return None

    @abc.abstractmethod
    def gradients(self) -> Gradients | None:
        """The gradients outside the back end's own step, if they can be reached there."""

    @abc.abstractmethod
    def layout(self) -> Layout: ...

    @abc.abstractmethod
    def device(self) -> torch.device: ...
