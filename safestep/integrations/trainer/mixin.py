"""``SafeTrainerMixin``, which needs no import of transformers."""

from __future__ import annotations

import functools
from typing import Any

from safestep.integrations.job_start import start_job
from safestep.integrations.saving.patches import watch_saves
from safestep.integrations.trainer.adapter import (
    declare_ddp_timeout,
    guarded_evaluation,
    guarded_train,
)
from safestep.policy import Policy, is_switched_off
from safestep.runtime import effective_policy


class SafeTrainerMixin:
    """Guards a subclass of the Hugging Face Trainer: `class Mine(SafeTrainerMixin, SFTTrainer)`.

    Use the class on every rank. Where the policy says to stop, `train()` raises on all of them.

    Args:
        *args: For the Trainer.
        policy: The options. By default those of `patch_all()`, or else of the environment.
        **kwargs: For the Trainer.

    Raises:
        TypeError: When the class is defined, if the mixin comes after the Trainer among its bases.
        PolicyError: If `policy` is no `Policy`. From `train()`, if the ranks have different ones.
        SetupError: From `train()`, if this release of transformers cannot be guarded.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        names = [kind.__name__ for kind in cls.__mro__]
        if "Trainer" in names[: names.index("SafeTrainerMixin")]:
            raise TypeError(
                f"safestep: SafeTrainerMixin must come first among the bases of {cls.__name__}, "
                "or it guards nothing."
            )

    def __init__(self, *args: Any, policy: Policy | None = None, **kwargs: Any) -> None:
        if not is_switched_off():
            start_job(effective_policy(policy))
            watch_saves()
        self._safestep_policy = policy
        super().__init__(*args, **kwargs)
        declare_ddp_timeout(self.args)  # type: ignore[attr-defined]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return guarded_train(self, functools.partial(super().train, *args, **kwargs))  # type: ignore[misc]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        return guarded_evaluation(self, functools.partial(super().evaluation_loop, *args, **kwargs))  # type: ignore[misc]
