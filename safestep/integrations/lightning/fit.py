"""One guarded call of ``Trainer.fit()``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from safestep.integrations.deepspeed import engine as deepspeed
from safestep.integrations.guarding import start_training
from safestep.integrations.lightning.together import SharedDecisions
from safestep.integrations.side_group import roll_call_for
from safestep.patches import require_attributes, wrap_method
from safestep.policy import Policy, effective_policy
from safestep.step import out_of_memory, roll_call
from safestep.step.guard import Guard, guard_for
from safestep.step.indices import lookups
from safestep.step.optimizers import OptimizerGradients
from safestep.step.outcome import Outcome
from safestep.step.roll_call import Answers
from safestep.step.stand_in import zero_loss
from safestep.step.voters import Voters


def guard_fit(trainer: Any, policy: Policy | None) -> Guard | None:
    """The guard for the model that the strategy has set up. Free of collectives."""
    model = trainer.strategy.model
    if deepspeed.is_engine(model):
        return deepspeed.guard_engine(model, effective_policy(policy))
    guard = guard_for(model, effective_policy(policy), Voters(alone=trainer.world_size == 1))
    for optimizer in trainer.optimizers:
        guard.add_optimizer(optimizer)
    return guard


class GuardedFit:
    """Made on every rank when training starts, and closed when ``fit()`` ends."""

    def __init__(self, trainer: Any, guard: Guard) -> None:
        self.guard = guard
        self._trainer = trainer
        self._module = module = trainer.lightning_module
        self._engine = (
            trainer.strategy.model if deepspeed.is_engine(trainer.strategy.model) else None
        )
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._backward_passes = self._updates = 0
        # How far each manual training_step that was not abandoned has moved global_step.
        self._usual_advances: set[int] = set()
        self._logged: dict[str, int] = {}
        require_attributes(module, "_param_requires_grad_state")
        require_attributes(trainer.fit_loop, "_data_fetcher")
        require_attributes(self._epoch_loop, "_batches_that_stepped")
        require_attributes(self._epoch_loop.manual_optimization, "optim_step_progress")

        guard.models.stop_listening()
        guard.step_number = lambda: trainer.global_step + 1
        guard.listeners.append(self._count_update)
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" or not module.automatic_optimization:
                guard.add_scheduler(config.scheduler)
        start_training(
            guard,
            runs_forward=True,
            can_replay=module.automatic_optimization,
            tokenizer=getattr(module, "tokenizer", None),
            loader=trainer.train_dataloader,
            deepspeed_config=deepspeed.config_of(self._engine),
        )
        self._roll_call = roll_call_for(guard)
        self._is_replaying = False
        self._wrap(module, "training_step", self._guarded_training_step)
        self._wrap(trainer.strategy, "backward", self._backward)
        if guard.voters.size > 1:
            for name in ("all_gather", "reduce", "broadcast", "barrier", "optimizer_step"):
                self._wrap(trainer.strategy, name, _attended)
            self._shared = SharedDecisions(trainer, guard, self._roll_call)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.guard.undo.callback(wrap_method(owner, name, wrapper))

    def batch_starts(self) -> None:
        self.guard.open_window()
        if self.guard.voters.size > 1:
            self._shared.agree_on_last_batch()

    def log_counters(self) -> None:
        metrics = self.guard.history.budget.metrics()
        if metrics != self._logged:
            self._logged = metrics
            self._trainer.callback_metrics.update({k: torch.tensor(v) for k, v in metrics.items()})
            for logger in self._trainer.loggers:
                logger.log_metrics(metrics, step=self._epoch_loop._batches_that_stepped)

    def _count_update(self, outcome: Outcome) -> None:
        self._updates += 1

    def _backward(self, method: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Under no_sync no rank waits for another, and ranks may differ in how often they get here.
        if getattr(self._trainer.strategy.model, "require_backward_grad_sync", True):
            roll_call.attend()
        self._backward_passes += 1
        with lookups.recorded_in(lookups.training_ledger):  # checkpointing looks up again
            return method(self.guard.check(loss), *args, **kwargs)

    def _guarded_training_step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_replaying:
            return step(*args, **kwargs)
        guard, is_automatic = self.guard, self._module.automatic_optimization
        self._backward_passes = self._updates = 0
        step_before = self._trainer.global_step
        replay = (lambda: self._replay(*args, **kwargs)) if is_automatic else None
        with guard.micro_batch(args[0] if args else None, replay):
            output, is_abandoned = self._run_together(lambda: step(*args, **kwargs))
        if is_automatic:
            return self._stand_in_loss() if is_abandoned else output
        advance = self._trainer.global_step - step_before
        if is_abandoned or guard.skip_was_agreed:
            self._finish_manual_step(advance)
            return None
        if not self._backward_passes and not self._updates:
            # All ranks left early, perhaps after a NaN in the forward pass.
            guard.heal_buffers()
            self._untoggle()
        else:
            self._usual_advances.add(advance)
        return output

    def _run_together(self, step: Callable[[], Any]) -> tuple[Any, bool]:
        """Return the step's output, and whether all ranks must do without this step."""
        trainer = self._trainer
        try:
            with self._roll_call.step(lambda: trainer.should_stop):
                finished, output = out_of_memory.survive(self.guard, step)
        except roll_call.StepAbandoned as abandoned:
            trainer.should_stop = abandoned.answers.stops > 0
            return None, True
        gave_up = not finished or (output is None and self._module.automatic_optimization)
        if finished and gave_up:
            self._note_leaving("returned None")
        # Wait for the answer now: a real backward pass may have collectives that a stand-in lacks.
        answers = self._roll_call.ask(
            Answers(has_left=True, gave_up=gave_up, stops=trainer.should_stop)
        )
        trainer.should_stop = answers.stops > 0
        if answers.waits and not gave_up:
            self._note_leaving("returned early")
        return output, bool(answers.waits or answers.gave_up)

    def _note_leaving(self, how: str) -> None:
        if not self.guard.skip_was_agreed:
            self.guard.note("left_early", f"training_step {how}")

    def _stand_in_loss(self) -> Tensor:
        return zero_loss(self._module, self.guard.models.device())

    def _untoggle(self) -> None:
        """Undo ``toggle_optimizer()`` for a step that did not get as far."""
        for parameter, requires_grad in self._module._param_requires_grad_state.items():
            parameter.requires_grad = requires_grad
        self._module._param_requires_grad_state = {}

    def _finish_manual_step(self, advance: int) -> None:
        """Do what the rest of the user's step would have done, with the update left out."""
        self._untoggle()
        if self._engine is None:
            self.guard.decide(OptimizerGradients(self.guard.optimizers))
        elif not self._updates:
            if not self._backward_passes:
                self._engine.backward(self._stand_in_loss())
            self._engine.step()
        # Lightning's global_step counts optimizer steps, and max_steps and checkpoints go by it.
        usual = self._usual_advances or {len(self._trainer.optimizers)}
        counter = self._epoch_loop.manual_optimization.optim_step_progress
        for _ in range(min(usual) - advance):
            counter.increment_completed()
        for tracker in (counter.total, counter.current):
            tracker.ready = tracker.completed

    def _replay(self, *args: Any, **kwargs: Any) -> Tensor:
        with contextlib.ExitStack() as undo:
            undo.callback(wrap_method(self._module, "log", lambda *_, **__: None))
            undo.enter_context(self._trainer.precision_plugin.train_step_context())
            undo.callback(setattr, self, "_is_replaying", False)
            self._is_replaying = True
            # Sharded parameters need their wrapper. DDP's would expect a real backward pass.
            is_whole = self.guard.diagnosis.replays_backward
            runner = self._module if is_whole else self._trainer.strategy
            output = runner.training_step(*args, **kwargs)
        return output if isinstance(output, Tensor) else output["loss"]


def _attended(method: Any, *args: Any, **kwargs: Any) -> Any:
    with _attendance([*args, *kwargs.values()]):
        return method(*args, **kwargs)


@torch._disable_dynamo
def _attendance(arguments: list[Any]) -> contextlib.AbstractContextManager[None]:
    # A collective on a subgroup is not every rank's business.
    groups = [each for each in arguments if isinstance(each, dist.ProcessGroup)]
    is_for_all = all(group is dist.group.WORLD for group in groups)
    return roll_call.attending() if is_for_all else contextlib.nullcontext()
