"""What a guard knows about its set-up: the back end, the layout over ranks, and the ``Plan``.

``backends/`` has the subclasses for torch's optimizers, DDP, FSDP and DeepSpeed.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from safestep.comm.voters import Voters
from safestep.step.gradients import Gradients

_CPU = torch.device("cpu")


class Layout:
    """How parameters are spread over ranks. This base class stands for a model that is not."""

    # Without a name, the methods below have nothing to say, and a step does not call them.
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

    def save_reduction_state(self) -> Sequence[Callable[[], None]]:
        """Returns functions that undo what backward passes do to the reducer from now on."""
        return ()


class Backend(abc.ABC):
    """An optimizer or an engine. It holds that object weakly, since the object holds it."""

    name: str
    # Whether gradients can be thrown away in the middle of an accumulation window.
    can_clear_gradients = True

    @property
    def optimizer(self) -> Any:
        """The torch optimizer, if this is one."""
        return None

    @abc.abstractmethod
    def parameters(self) -> list[Tensor]:
        """Those whose ``.grad`` shows what backward passes and the script have done."""

    @abc.abstractmethod
    def gradients(self) -> Gradients | None:
        """The gradients outside the back end's own step, if they can be reached there."""

    @abc.abstractmethod
    def layout(self) -> Layout:
        """It may search all wrappers. A step uses ``Plan.layout`` instead."""

    @abc.abstractmethod
    def device(self) -> torch.device: ...


@dataclass(eq=False, slots=True)
class Plan:
    """All that follows from a guard's set-up, worked out once. See ``Guard.update_plan``."""

    # What it was worked out from. Parameters are in it by id: it must not keep them alive.
    setup: tuple[object, ...] = ()
    layout: Layout = field(default_factory=Layout)
    device: torch.device = _CPU
    device_type: str = "cpu"
    # Whether its parameters have no values yet.
    is_meta: bool = False
    # Whether this process is the whole job.
    is_alone: bool = True
    # False under DDP's Join.
    can_vote: bool = True
    # The ranks that always step together. None leaves it to each step's backward passes.
    voters: Voters | None = None
    voters_key: tuple[str, ...] | None = ()
    # Whether there are such ranks, or a wrapper whose reductions will show who votes.
    has_voters: bool = True
    # Whether a framework, or the contract of protect(), brings every voter to the update.
    all_ranks_call_step: bool = False
    # Whether a loss counts that reaches backward() without going through check().
    records_losses: bool = True
    # The on_step() of each adapter that has one.
    step_listeners: Sequence[Callable[..., None]] = ()
