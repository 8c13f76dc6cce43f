"""``SafeTrainer``, in a module of its own because defining it imports transformers."""

from __future__ import annotations

from safestep.errors import require_framework
from safestep.integrations.trainer.mixin import SafeTrainerMixin

require_framework("transformers", extra="transformers", needed_by="SafeTrainer")
require_framework("accelerate", extra="transformers", needed_by="SafeTrainer")

from transformers import Trainer  # noqa: E402


class SafeTrainer(SafeTrainerMixin, Trainer):
    """`transformers.Trainer` with guarded steps. Use it on every rank.

    It takes Trainer's arguments and one more keyword, `policy`, and raises what `SafeTrainerMixin`
    raises. If transformers or accelerate is not installed, importing it raises `SetupError`.
    """
