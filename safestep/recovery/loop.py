"""What a framework's adapter gives to a ``Run``: its boundaries, and its own ways to save."""

from __future__ import annotations

import abc
import enum
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn


class Boundary(enum.Enum):
    """A place in a training loop at which no step is under way."""

    # The optimizer and the schedulers have stepped. Callbacks, evaluation and saving are to come.
    STEP = enum.auto()
    # All that follows a batch has run.
    BATCH = enum.auto()
    # All ranks have left an evaluation early, with EvaluationCut. A resume must run it again.
    EVALUATION = enum.auto()
    EPOCH = enum.auto()
    # Training is over, so no vote is left to carry a request to stop.
    END = enum.auto()


class Trained(NamedTuple):
    # The outermost wrapper.
    model: nn.Module
    optimizers: list[Any]
    schedulers: list[Any]


class Mark(NamedTuple):
    """A completed step, for a save that comes after the next one has begun."""

    step: int
    # What Loop.counters() has returned.
    counters: Any
    guard_state: dict[str, Any]
    # The random streams in which the ranks differ. A dead rank gets a copy of the others.
    # None if it must get none at all.
    own_streams: list[str] | None


class Loop(abc.ABC):
    """One call of a framework's training loop, on one rank."""

    @abc.abstractmethod
    def step(self) -> int:
        """How many steps the framework has counted."""

    @abc.abstractmethod
    def trained(self) -> Trained: ...

    @abc.abstractmethod
    def folder(self) -> str:
        """Where the checkpoints are, as the user wrote it."""

    @abc.abstractmethod
    def name_for(self, step: str) -> str:
        """The name under which a resume finds the checkpoint of the step with these digits."""

    def is_resumable(self, checkpoint: Path) -> bool:
        """False for a checkpoint that holds only weights, or only another host's part."""
        return True

    @abc.abstractmethod
    def defers_stop(self, kind: Boundary) -> bool:
        """Whether a later boundary must come first, since a resume would leave its work out."""

    @abc.abstractmethod
    def save_at(self, kind: Boundary) -> str:
        """Save the present state for a stop, and return the path. Every rank calls it."""

    def after_stop(self) -> None:  # noqa: B027
        """Called once the checkpoint of a stop is complete, before the exit."""

    @abc.abstractmethod
    def counters(self, kind: Boundary) -> Any:
        """Copy what the next step changes before its update: counters and the loader's position.

        ``None`` if a checkpoint from this boundary could not be resumed.
        """

    @abc.abstractmethod
    def save_together(self, mark: Mark) -> str:
        """Save with the counters of ``mark``, and return the path. Every rank calls it."""

    @abc.abstractmethod
    def save_alone(self, mark: Mark, draft: Path) -> Path:
        """The same with no collective, into the folder ``draft``.

        It runs beside the training thread, which may yet go on. So it must change no live state.
        """

    def add_own_part(self, mark: Mark, checkpoint: Path, draft: Path) -> None:  # noqa: B027
        """Add what only this rank has to a checkpoint that another survivor has written."""
