"""``SafeTrainerMixin``, which needs no import of transformers."""

from __future__ import annotations

import functools
from typing import Any

from safestep.integrations.trainer.evaluation import guarded_evaluation
from safestep.integrations.trainer.run import declare_ddp_timeout, guarded_train
from safestep.policy import Policy, effective_policy, is_switched_off
from safestep.runtime import start_job


class SafeTrainerMixin:
    """Guards a Trainer subclass. List it first: ``class Mine(SafeTrainerMixin, SFTTrainer)``.

    It adds one keyword to the constructor: ``policy``, a :class:`safestep.Policy`.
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
        self._safestep_policy = policy
        super().__init__(*args, **kwargs)
        declare_ddp_timeout(self.args)  # type: ignore[attr-defined]

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return guarded_train(self, functools.partial(super().train, *args, **kwargs))  # type: ignore[misc]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        return guarded_evaluation(self, functools.partial(super().evaluation_loop, *args, **kwargs))  # type: ignore[misc]
