"""``SafeStepCallback``, which imports neither of Lightning's namespaces."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import torch
import wrapt
from torch import Tensor

from safestep import job
from safestep.backends.wrappers import guarded_model
from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.errors import DivergenceError, InvalidStepError, require_framework
from safestep.events import Event, emit
from safestep.integrations import attach
from safestep.integrations.job_start import start_job
from safestep.integrations.lightning.boundaries import Boundaries
from safestep.integrations.lightning.fit import GuardedFit
from safestep.integrations.lightning.rollback import LightningRewinder
from safestep.integrations.plain_loops import watch_optimizers
from safestep.integrations.saving.patches import watch_saves
from safestep.integrations.unguarded import unguarded
from safestep.parts.table import LIGHTNING, LIGHTNING_NAMESPACES, STEPS
from safestep.patches import wrap_method
from safestep.policy import Policy, is_switched_off
from safestep.recovery.run import Run
from safestep.runtime import effective_policy, runtime
from safestep.samples.evaluation import Evaluation, loss_in
from safestep.step import phase
from safestep.step.bad_rows import BadRows
from safestep.step.batches import RowFlags
from safestep.step.history import STATE_KEY
from safestep.step.memory_errors import explain_out_of_memory
from safestep.step.model import Models
from safestep.step.stop_requests import StopRequests

if not any(importlib.util.find_spec(name.partition(".")[0]) for name in LIGHTNING_NAMESPACES):
    require_framework("lightning", extra="lightning", needed_by="SafeStepCallback")

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:

    class _Callback:
        """Each namespace's own ``Callback`` is added beside this one when that is imported."""


class SafeStepCallback(_Callback):
    """Guards one Lightning Trainer, of `lightning.pytorch` or of `pytorch_lightning`.

    Put it in the Trainer's `callbacks` on every rank. Where the policy says to stop, `fit()` raises
    on all of them.

    Args:
        policy: The options. By default those of `patch_all()`, or else of the environment.

    Raises:
        PolicyError: If `policy` is no `Policy`. From `fit()`, if the ranks have different policies.
        SetupError: If Lightning is not installed. From `fit()`, if its release cannot be guarded.
    """

    def __init__(self, policy: Policy | None = None) -> None:
        self._is_on = not is_switched_off()
        # Settled here, as the callback may be pickled to a process that patch_all() never saw.
        self._policy = effective_policy(policy) if self._is_on else policy
        if self._is_on:
            watch_saves()  # Lightning picks its checkpoint before setup()
        self._policy_is_chosen = policy is not None
        self._fit: GuardedFit | None = None
        self._boundaries: Boundaries | None = None
        self._rewinder: LightningRewinder | None = None
        self._validation: _Validation | None = None
        # The batch that is being evaluated.
        self._evaluated: Any = None
        self._saved_state: Any = None
        self._unguarded = contextlib.ExitStack()
        # Lightning's own Callback, if the script has not made this one.
        self._plain: type | None = None

    def __reduce__(self) -> Any:
        # One that patch_all() has added goes only to spawned ranks. Other copies need no safestep.
        if self._plain is not None and get_spawning_popen() is None:
            return self._plain, ()
        return type(self), (self._policy,), {"_plain": self._plain}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._is_on and self._policy is not None:
            start_job(self._policy)
            self._close_boundaries()
            if stage != "fit" or not self._is_first(trainer):
                return
            parts = LIGHTNING[_namespace_of(trainer)]
            if self._policy.recover:
                parts.recovery.check()
            follows = self._policy.on_divergence == "rollback" and parts.rollback.check()
            if not parts.steps.check():
                self._unguarded.enter_context(unguarded(pl_module))
                return
            listens = self._policy.recover or trainer.world_size > 1
            if listens or follows:
                listens = listens and parts.stops.check()
                self._boundaries = Boundaries(trainer, self._policy, listens, follows)
            boundaries = self._boundaries
            run = boundaries.run if boundaries else Run(self._policy, Voters(alone=True))
            self._rewinder = LightningRewinder(trainer, run, boundaries)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_state = checkpoint.get(STATE_KEY)
        runtime[BadRows].load(self._saved_state)  # loader workers begin before on_train_start
        if self._rewinder:
            self._rewinder.on_load(checkpoint)
        if self._boundaries and self._boundaries.follower:
            self._boundaries.follower.on_load(checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit:
            self._fit.before_save()
        # Not in state_dict(), which would make Lightning ask for this callback on loading.
        state = self._fit.state_dict() if self._fit else self._saved_state
        if self._fit and self._rewinder and self._rewinder.has_begun:
            state = self._rewinder.healing.added_to(state, is_read=trainer.is_global_zero)
        if state is not None:
            checkpoint[STATE_KEY] = state
        if self._boundaries and self._boundaries.follower:
            self._boundaries.follower.on_save(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not (self._is_on and self._is_first(trainer)) or self._policy is None:
            return
        if not LIGHTNING[_namespace_of(trainer)].steps.is_on:
            return
        watch_optimizers()
        self._fit = GuardedFit(trainer, self._policy, self._policy_is_chosen, self._boundaries)
        if not self._fit.start():
            self._fit = None
        elif self._saved_state is not None and trainer.ckpt_path is not None:
            self._fit.load_state_dict(self._saved_state)
        if self._boundaries:
            self._boundaries.begin(self._fit)
        if self._fit and self._rewinder:
            self._rewinder.begin(self._fit, self._saved_state)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._fit:
            self._fit.batch_starts()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        phase.enter("between steps")
        if self._fit:
            self._fit.log_counters()
            if self._rewinder:
                self._rewinder.healing.step_ends()

    def on_train_end(self, *_: Any) -> None:
        if self._fit:
            self._fit.training_ends()
            if self._rewinder:
                self._rewinder.training_ends()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        phase.enter("evaluation")
        if self._is_on and not self._fit and STEPS.is_on:
            guarded_model(pl_module)
        if self._is_on and not trainer.sanity_checking and not trainer.predicting:
            self._validation = _Validation()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._evaluated = batch

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._evaluated = None
        if self._validation:
            self._validation.batch_ends(trainer, outputs, batch)
        if self._boundaries:
            self._boundaries.validation_batch_ends()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        validation, self._validation = self._validation, None
        if validation:
            validation.evaluation.announce()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def teardown(self, *_: Any, **__: Any) -> None:
        self._unguarded.close()
        if self._fit:
            self._saved_state = self._fit.state_dict()
            if self._rewinder and self._rewinder.has_begun:  # for a save on an exception
                self._saved_state = self._rewinder.healing.added_to(self._saved_state)
        if self._rewinder:
            self._rewinder.close()
            self._rewinder = None
        if self._fit:
            self._fit.close()
            self._fit = None
        # After a stop, ModelCheckpoint may save once more, and that must resume as well.
        if not runtime[StopRequests].is_exiting:
            self._close_boundaries()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        call: Any = None if self._evaluated is None else ((self._evaluated,), {})
        explain_out_of_memory(exception, runtime[Models].by_module.get(pl_module), call)
        self._evaluated = None
        if isinstance(exception, DivergenceError):
            _check_saves_after(self, trainer, _refuse_diverged)
        elif self._fit:
            _check_saves_after(self, trainer, attach.check_for_later_saves(self._fit))
        self.teardown()
        # In the process that has spawned the ranks, their exit is an error of torch's.
        policy, code = self._policy, getattr(exception, "exit_code", None)
        if policy is not None and policy.recover and code == policy.stop_exit_code:
            raise SystemExit(code) from None

    def _close_boundaries(self) -> None:
        if self._boundaries:
            self._boundaries.close()
            self._boundaries = None

    def _is_first(self, trainer: Any) -> bool:
        return self is next(c for c in trainer.callbacks if isinstance(c, SafeStepCallback))


def implicit_callback(trainer: Any) -> SafeStepCallback:
    """The one that ``patch_all()`` adds."""
    callback = SafeStepCallback()
    callback._plain = sys.modules[_namespace_of(trainer)].Callback
    return callback


def _namespace_of(trainer: Any) -> str:
    is_old = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    return LIGHTNING_NAMESPACES[is_old]


def _inherit_from(module: Any) -> None:
    """Importing the other namespace as well would replace the first one's logger and warnings."""
    SafeStepCallback.__bases__ += (module.Callback,)


for _namespace in LIGHTNING_NAMESPACES:
    wrapt.register_post_import_hook(_inherit_from, f"{_namespace}.callbacks.callback")


class _Refused(BaseException):
    """Leaves the callback, before it rotates or links checkpoints."""


def _refuse_diverged() -> None:
    raise InvalidStepError("the loss has diverged.")


def _check_saves_after(ours: Any, trainer: Any, check: Callable[[], None]) -> None:
    """Keep the callbacks after ``ours`` from saving ruined weights in ``on_exception``.

    Nothing is raised, so that Lightning still cleans up, and the user gets the first error.
    """

    def save(method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            check()
        except InvalidStepError as error:
            why = str(error).removeprefix("safestep: ").partition("\n")[0]
            emit(Event(f"rank {job.rank()} saves no checkpoint on this exception: {why}"))
            raise _Refused from None
        return method(*args, **kwargs)

    def watch_once(callback: Any) -> None:
        def on_exception(method: Any, *args: Any, **kwargs: Any) -> None:
            stop_watching()
            with contextlib.suppress(_Refused), contextlib.ExitStack() as undo:
                undo.callback(wrap_method(trainer, "save_checkpoint", save))
                method(*args, **kwargs)

        stop_watching = wrap_method(callback, "on_exception", on_exception)

    for callback in trainer.callbacks[trainer.callbacks.index(ours) + 1 :]:
        watch_once(callback)


class _Validation:
    """Finds the loss of each validation or test batch, which most steps log and do not return."""

    def __init__(self) -> None:
        self.evaluation = Evaluation()
        self._spoiled: set[str] = set()

    def batch_ends(self, trainer: Any, output: Any, batch: Any) -> None:
        with quietly():
            loss = loss_in(output)
            self.evaluation.add(batch, self._logged_loss(trainer, batch) if loss is None else loss)

    def _logged_loss(self, trainer: Any, batch: Any) -> Tensor | None:
        """Lightning keeps only this rank's running sums, so one bad batch hides the later ones."""
        sums = {
            key: metric.value
            for key, metric in (getattr(trainer, "_results", None) or {}).items()
            if metric.is_tensor
            and metric.meta.on_epoch
            and metric.meta.is_mean_reduction
            and "loss" in metric.meta.name.lower()
        }
        if not sums:
            return None
        spoiled = {key for key, value in sums.items() if not value.isfinite().all()}
        is_bad = bool(spoiled - self._spoiled)
        if spoiled and not is_bad:
            flags = RowFlags.of(batch)
            is_bad = flags.has_no_supervision() or bool(flags.read()["non_finite_rows"])
        self._spoiled = spoiled
        return torch.tensor(torch.nan if is_bad else 0.0, device="cpu")
