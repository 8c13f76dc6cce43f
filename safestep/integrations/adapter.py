"""The protocol that each framework's adapter follows. See docs/architecture.md."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safestep.step.decision import Action


@dataclass
class Facts:
    """What the preflight checks and the messages can use, as far as the framework knows it."""

    tokenizer: Any = None
    loader: Any = None
    deepspeed_config: Mapping[str, Any] | None = None


class Adapter:
    """What the core asks of a framework. The defaults are those of a hand-written loop."""

    name = "PyTorch"
    # Whether the framework calls the model, within Handle.micro_batch().
    runs_forward = False
    # Whether micro_batch() is given a function that computes the loss again.
    can_replay = False
    # Whether a loss counts that reaches backward() without going through Handle.check().
    records_losses = True
    # Whether only patch_all() asked for the guard, and no framework or call of the user's.
    is_implicit = False

    def facts(self) -> Facts:
        """Called once, when training starts."""
        return Facts()

    def step_number(self) -> int | None:
        """The framework's number for the current step, from 1. ``None`` leaves it to the guard."""
        return None

    def on_step(self, optimizer: Any, action: Action) -> None:
        """Called on every rank after each vote that did not raise, before the update."""

    def save_checkpoint(self) -> str | None:
        """Save all that a resume needs with the framework's own save, and return the path.

        Every rank must call this, between two steps. ``None``: only the script knows how to save.
        """
        return None
