"""One guarded call of ``Trainer.fit()``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from safestep.backends.deepspeed_engine import config_of, is_engine
from safestep.backends.fsdp import is_sharded
from safestep.backends.zero_loss import (
    WHAT_HAPPENED,
    is_disconnected_zero,
    noted_stand_in,
    zero_loss,
)
from safestep.comm.voters import Voters
from safestep.integrations import attach
from safestep.integrations.deepspeed.engine import add_engine
from safestep.integrations.lightning.boundaries import Boundaries
from safestep.integrations.lightning.memory import COLLECTIVES, LightningMemory
from safestep.integrations.out_of_memory import MemoryGuard
from safestep.patches import disable_dynamo, wrap_method
from safestep.policy import Policy
from safestep.step import early_exit
from safestep.step.decision import Action
from safestep.step.ending import abort_step
from safestep.step.faults import Cause
from safestep.step.guard import Adapter, Facts
from safestep.trees import has_type, value_in


class GuardedFit(Adapter):
    """Made on every rank when training starts, and closed when ``fit()`` ends."""

    name = "Lightning"
    runs_forward = True

    def __init__(
        self, trainer: Any, policy: Policy, is_chosen: bool, boundaries: Boundaries | None
    ) -> None:
        super().__init__(policy if is_chosen else None, default_policy=policy)
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._is_automatic = self.can_replay = self._module.automatic_optimization
        self._engine = trainer.strategy.model if is_engine(trainer.strategy.model) else None
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._voters = Voters(alone=trainer.world_size == 1)
        self._backward_passes = self._updates = 0
        # How far each manual training_step that was not abandoned has moved global_step.
        self._usual_advances: set[int] = set()
        self._logged: dict[str, int] = {}
        self._is_replaying = False
        self._boundaries = boundaries
        self._memory: LightningMemory | None = None

    def facts(self) -> Facts:
        tokenizer = getattr(self._module, "tokenizer", None)
        return Facts(tokenizer, self._trainer.train_dataloader, config_of(self._engine))

    def step_number(self) -> int:
        return self._trainer.global_step + 1

    def on_step(self, optimizer: Any, action: Action) -> None:
        self._updates += 1
        if self._boundaries:
            self._boundaries.update_begins()

    def start(self) -> bool:
        """Returns whether anything trains under guard."""
        trainer, voters = self._trainer, self._voters
        if not trainer.optimizers or (
            self._engine is not None and not add_engine(self, self._engine)
        ):
            return False
        if self._engine is None:
            attach.add_model(self, trainer.strategy.model)
            # In a manual step, the script decides which ranks step which optimizer.
            are_in_step = self._is_automatic or voters.size == 1
            for optimizer in trainer.optimizers:
                attach.add_optimizer(self, optimizer, voters if are_in_step else None)
        for config in trainer.lr_scheduler_configs:
            if config.interval == "step" or not self._is_automatic:
                attach.add_scheduler(self, config.scheduler)
        attach.start(self, voters)
        voters.connect_on_cpu(self.models[0].device())
        self._exits = early_exit.EarlyExits(voters, lambda: trainer.should_stop)
        if memory := MemoryGuard.if_wanted(self):
            self._memory = LightningMemory(trainer, self, memory)
        self.wrap(self._module, "training_step", self._guarded_training_step)
        self.wrap(trainer.strategy, "backward", self._backward)
        if voters.size > 1:
            for name in COLLECTIVES:
                self.wrap(trainer.strategy, name, _attended)
            if self._engine is not None or is_sharded(self._module):
                # These have collectives before the vote, which otherwise attends by itself.
                self.wrap(trainer.strategy, "optimizer_step", _attended)
        return True

    def batch_starts(self) -> None:
        self.models[0].open_window()
        if self._boundaries:
            self._boundaries.batch_starts()

    def log_counters(self) -> None:
        metrics = self.metrics()
        if metrics != self._logged:
            self._logged = metrics
            self._trainer.callback_metrics.update({k: torch.tensor(v) for k, v in metrics.items()})
            for logger in self._trainer.loggers:
                logger.log_metrics(metrics, step=self._epoch_loop._batches_that_stepped)

    def _backward(self, method: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Under no_sync no rank waits for another, and ranks may differ in how often they get here.
        wrapper = self._trainer.strategy.model
        if getattr(wrapper, "require_backward_grad_sync", True):
            early_exit.attend()
            # Lightning prepares DDP's reducer for a manual backward pass from its loss.
            is_manual_ddp = isinstance(wrapper, DistributedDataParallel) and not self._is_automatic
            if is_manual_ddp and self._voters.size > 1 and is_disconnected_zero(loss):
                loss = noted_stand_in(self.models[0], loss)
        self._backward_passes += 1
        if self._memory and self._is_automatic:
            return self._memory.backward(lambda root: method(root, *args, **kwargs), loss)
        return method(loss, *args, **kwargs)

    def _guarded_training_step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_replaying:
            return step(*args, **kwargs)
        trainer = self._trainer
        self._backward_passes = self._updates = 0
        step_before = trainer.global_step
        replay = (lambda: self._replay(*args, **kwargs)) if self._is_automatic else None
        with self.micro_batch(args[0] if args else None, replay) as micro_batch:
            ending = self._exits.run(functools.partial(self._attempt, step, args, kwargs))
        trainer.should_stop = ending.stops
        if ending.left_others_waiting and not micro_batch.skip_was_agreed:
            self.note(Cause.LEFT_EARLY, "training_step returned early")
        if self._is_automatic:
            has_no_loss = ending.output is None and micro_batch.skip_was_agreed
            return self._stand_in_loss() if ending.is_abandoned or has_no_loss else ending.output
        advance = trainer.global_step - step_before
        if ending.is_abandoned or micro_batch.skip_was_agreed:
            self._finish_manual_step(advance)
            return None
        if not self._backward_passes and not self._updates:
            # All ranks left early, perhaps after a NaN in the forward pass.
            self.models[0].buffers.restore(only_non_finite=True)
            self._untoggle()
        else:
            self._usual_advances.add(advance)
        return ending.output

    def _attempt(self, step: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, bool]:
        model = self.models[0]
        if self._memory:
            finished, output = self._memory.training_step(step, args, kwargs)
        else:
            finished, output = True, step(*args, **kwargs)
        # On one device, returning None is Lightning's own way to pass over a batch.
        if not (finished and self._is_automatic and self._voters.size > 1):
            return output, not finished
        loss = output if has_type(output, Tensor) else value_in(output, "loss")
        # While DDP accumulates, no rank waits for another's gradients.
        is_awaited = getattr(self._trainer.strategy.model, "require_backward_grad_sync", True)
        if output is None:
            fault = Cause.LEFT_EARLY, "training_step returned None"
        elif is_awaited and is_disconnected_zero(loss):
            fault = Cause.ZERO_LOSS, WHAT_HAPPENED
        else:
            return output, False
        if not (model.micro_batch and model.micro_batch.skip_was_agreed):
            self.note(*fault)
        return output, True

    def _stand_in_loss(self) -> Tensor:
        model = self.models[0]
        model.open_forward().has_stand_in_loss = True
        order = self._memory.gradient_order() if self._memory else None
        return zero_loss(self._module, model.device(), order)

    def _untoggle(self) -> None:
        """Undo ``toggle_optimizer()`` for a step that did not get as far."""
        for parameter, requires_grad in self._module._param_requires_grad_state.items():
            parameter.requires_grad = requires_grad
        self._module._param_requires_grad_state = {}

    def _finish_manual_step(self, advance: int) -> None:
        """Do what the rest of the user's step would have done, with the update left out."""
        self._untoggle()
        if self._engine is None:
            abort_step(self.guards, self._voters)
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
            runner = self._trainer.strategy if is_sharded(self._module) else self._module
            output = runner.training_step(*args, **kwargs)
        return output if isinstance(output, Tensor) else output["loss"]


def _attended(method: Any, *args: Any, **kwargs: Any) -> Any:
    with _attendance([*args, *kwargs.values()]):
        return method(*args, **kwargs)


@disable_dynamo
def _attendance(arguments: list[Any]) -> contextlib.AbstractContextManager[None]:
    # A collective on a subgroup is not every rank's business.
    groups = [each for each in arguments if isinstance(each, dist.ProcessGroup)]
    is_for_all = all(group is dist.group.WORLD for group in groups)
    return early_exit.attending() if is_for_all else contextlib.nullcontext()
