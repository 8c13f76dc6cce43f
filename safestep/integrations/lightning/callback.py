"""``SafeStepCallback``, in a module of its own because defining it imports Lightning."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from safestep.errors import require_framework
from safestep.integrations.automatic import LIGHTNING_NAMESPACES
from safestep.integrations.guarding import STATE_KEY
from safestep.integrations.lightning.fit import GuardedFit, guard_fit
from safestep.job import progress
from safestep.policy import Policy, effective_policy
from safestep.runtime import start_job
from safestep.step.indices.functional import check_lookups


def _callback_classes() -> list[type]:
    """The two namespaces' classes are unrelated, and each Trainer wants its own."""
    namespaces = [
        name for name in LIGHTNING_NAMESPACES if importlib.util.find_spec(name.partition(".")[0])
    ]
    if not namespaces:
        require_framework("lightning", extra="lightning", needed_by="SafeStepCallback")
    return [importlib.import_module(name).Callback for name in namespaces]


class SafeStepCallback(*_callback_classes()):  # type: ignore[misc]
    """Guards a Lightning run, under ``lightning.pytorch`` or ``pytorch_lightning``.

    Args:
        policy: By default that of ``patch_all()``, else that of the environment.
    """

    def __init__(self, policy: Policy | None = None) -> None:
        # Settled here, as the callback may be pickled to a process that patch_all() never saw.
        self._policy = effective_policy(policy)
        self._fit: GuardedFit | None = None
        self._saved_state: Any = None

    def __reduce__(self) -> Any:
        return type(self), (self._policy,)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        start_job(self._policy)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_state = checkpoint.get(STATE_KEY)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not in state_dict(), which would make Lightning ask for this callback on loading.
        state = self._fit.guard.state_dict() if self._fit else self._saved_state
        if state is not None:
            checkpoint[STATE_KEY] = state

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self is not next(c for c in trainer.callbacks if isinstance(c, SafeStepCallback)):
            return
        if guard := guard_fit(trainer, self._policy):
            guard.adopt(self._policy)
            if self._saved_state is not None and trainer.ckpt_path is not None:
                guard.load_state_dict(self._saved_state)
            self._fit = GuardedFit(trainer, guard)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._fit:
            self._fit.batch_starts()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        progress.phase = "between steps"
        if self._fit:
            self._fit.log_counters()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        progress.phase = "evaluation"
        if not self._fit:
            check_lookups(pl_module)

    on_test_start = on_predict_start = on_validation_start

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._fit:
            self._saved_state = self._fit.guard.state_dict()
            self._fit.guard.close()
            self._fit = None

    on_exception = teardown
