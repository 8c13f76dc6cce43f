"""The one guard: records faults as they come, and has all ranks decide before each update."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep import job
from safestep.errors import SetupError
from safestep.job import progress
from safestep.policy import Policy, compared_options, require_one_policy
from safestep.step import clipping, roll_call, vote
from safestep.step.buffers import BufferSnapshot
from safestep.step.dropping import Dropper
from safestep.step.gradients import Gradients
from safestep.step.history import History
from safestep.step.indices import lookups
from safestep.step.inquiry.diagnosis import Diagnosis
from safestep.step.inquiry.hearing import Inquiry
from safestep.step.inquiry.replay import RandomState
from safestep.step.models import GuardedModels
from safestep.step.optimizers import OptimizerGate
from safestep.step.outcome import Outcome
from safestep.step.schedulers import SchedulerHold
from safestep.step.voters import Voters
from safestep.step.window import MicroBatch, Window

live_guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard:
    """Guards the training of a model.

    :meth:`check`, :meth:`state_dict` and :meth:`load_state_dict` are public. The rest is for
    safestep's own adapters.
    """

    def __init__(self, policy: Policy, voters: Voters) -> None:
        self.policy = policy
        self.voters = voters
        self.models = GuardedModels(self._on_forward)
        self.buffers = BufferSnapshot([])
        self.history = History()
        self.window = Window()
        self.diagnosis = Diagnosis()
        self.dropper = Dropper([])
        # An adapter may number steps as its framework does, and hear of each outcome.
        self.step_number: Callable[[], int] = lambda: self.history.budget.steps + 1
        self.listeners: list[Callable[[Outcome], None]] = []
        self.undo = contextlib.ExitStack()
        self.has_started = False
        self.in_micro_batch = False
        self.skip_was_agreed = False
        self.survives_out_of_memory = False
        self._gates: list[weakref.ref[OptimizerGate]] = []
        self._holds: list[SchedulerHold] = []
        self._window_has_begun = False
        # The optimizers that have stepped since a loss was last recorded.
        self._stepped: set[int] = set()
        self._last_outcome = Outcome.APPLY
        self.undo.callback(self.models.release)
        live_guards.add(self)

    @torch._disable_dynamo
    def check(self, loss: Tensor) -> Tensor:
        """Record whether ``loss`` is finite, and return it. Call it before each backward pass.

        Nothing is decided here: go on to ``backward()`` and ``optimizer.step()`` on every rank.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"safestep: check() takes the loss tensor, not a {type(loss).__name__}."
            )
        recorded = self.window.record(loss)
        if recorded is None:
            return loss
        progress.phase = "backward"
        if self.policy.on_invalid == "drop":
            recorded.dropped = self.dropper.drop_if_bad(loss, recorded.size)
            if not self.in_micro_batch:
                self.dropper.begin_micro_batch()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The skip counters and the spike history, as JSON, to keep in a checkpoint."""
        return self.history.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from :meth:`state_dict`. Loading on the first rank is enough."""
        self.history.load(state, is_shared=False)

    def adopt(self, policy: Policy | None) -> None:
        """A policy given to one way in wins over what the guard got from another."""
        if policy is not None and policy != self.policy:
            self.policy, self.has_started = policy, False

    def add_model(self, model: nn.Module) -> None:
        if self.models.add(model):
            self.buffers = BufferSnapshot(self.models)
            self.dropper.stop()
            self.dropper = Dropper(self.models)
            self._save_buffers()

    def add_optimizer(self, optimizer: Any) -> None:
        if not any(optimizer is known for known in self.optimizers):
            self._gates = [gate for gate in self._gates if gate()]
            self._gates.append(weakref.ref(OptimizerGate(self, optimizer)))

    def add_scheduler(self, scheduler: Any) -> None:
        if not any(scheduler is hold.scheduler() for hold in self._holds):
            self._holds.append(SchedulerHold(scheduler))

    @property
    def optimizers(self) -> list[Any]:
        return [gate.optimizer for known in self._gates if (gate := known())]

    def close(self) -> None:
        """Take the guard off its optimizers, schedulers and framework objects."""
        live_guards.discard(self)
        self.dropper.stop()
        for known in self._gates:
            if gate := known():
                gate.remove()
        for hold in self._holds:
            hold.release()
        self.undo.close()
        self.end_window()

    def start(self) -> None:
        """Make sure that all ranks have one policy. A collective, the first time."""
        if self.has_started:
            return
        self.has_started = True
        require_one_policy(self.gather([job.rank(), compared_options(self.policy)]))

    def gather(self, value: Any) -> list[Any]:
        return self.voters.all_gather_json(value, self.models.device())

    @contextlib.contextmanager
    def micro_batch(self, batch: Any, replay: Callable[[], Tensor] | None = None) -> Iterator[None]:
        """Around a forward and backward pass, for frameworks that say when one happens."""
        if replay is not None and self.diagnosis.wants_replay(self.policy):
            replay = functools.partial(RandomState(self.models.device()).rerun, replay)
        else:
            replay = None
        self._begin(MicroBatch(batch, replay))
        if self.policy.on_invalid == "drop":
            self.dropper.begin_micro_batch()
        self.in_micro_batch, self.dropper.has_dropped = True, False
        try:
            with lookups.recorded_in(lookups.training_ledger):
                yield
        finally:
            self.in_micro_batch = False
        progress.phase = "between steps"

    def note(self, cause: str, what_happened: str) -> None:
        """Record a fault that this rank saw on the host. The next vote skips the step."""
        self.window.notes.append((cause, what_happened))

    def heal_buffers(self) -> None:
        """Put back the buffers that went non-finite in a forward pass that was abandoned."""
        self.buffers.restore(only_non_finite=True)

    @torch._disable_dynamo
    def decide(self, gradients: Gradients, optimizer: Any = None) -> Outcome:
        """Vote on the window, on every rank. After a skip or a raise, nothing of it is left."""
        if self.in_micro_batch:  # another guard's vote is not every rank's business
            roll_call.attend()
        progress.phase = "vote"
        self.start()
        self.dropper.stop()
        voters, window = self.models.voters_now(self.voters), self.window
        if window.losses or window.notes or id(optimizer) in self._stepped:
            self._stepped.clear()
        earlier_outcome = self._last_outcome if self._stepped else None
        self._stepped.add(id(optimizer))
        if voters is not self.voters:
            window.losses.clear()  # no rank may act on what the others cannot know
        try:
            outcome = self._last_outcome = self._vote(voters, gradients, earlier_outcome)
        finally:
            self.end_window()
        for hold in self._holds:
            scheduled = getattr(hold.scheduler(), "optimizer", optimizer)
            if scheduled is optimizer or not any(scheduled is other for other in self.optimizers):
                hold.note_step(skipped=outcome is Outcome.SKIP)
        for listener in self.listeners:
            listener(outcome)
        progress.phase = "optimizer"
        return outcome

    def _vote(self, voters: Voters, gradients: Gradients, earlier: Outcome | None) -> Outcome:
        history, policy, own_norm = self.history, self.policy, gradients.norm()
        objects = earlier is Outcome.SKIP or bool(self.window.notes) or not history.is_shared
        mine = vote.ballot(self.window, own_norm, objects, self.models.device())
        if policy.spike_factor is None:
            norm = 0.0 if vote.is_quiet(mine, voters) else None
        else:
            norm = vote.quiet_norm(mine, own_norm, voters)
        if norm is None or history.spikes.excess(norm, policy):
            return Inquiry(self, voters, gradients, earlier).hold(own_norm)
        if earlier is None:
            history.count_update(norm, policy)
        return Outcome.APPLY

    def _on_forward(self, is_training: bool, batch: Any) -> None:
        """In a hand-written loop, the model's forward pass is all that announces a micro-batch."""
        if not self.in_micro_batch:
            lookups.note_forward(is_training)
            if is_training:
                self._begin(MicroBatch(batch))

    def open_window(self) -> None:
        """Before a forward pass, and before DDP broadcasts buffers for it."""
        if not self._window_has_begun:
            self._window_has_begun = True
            self._save_buffers()

    def _begin(self, micro_batch: MicroBatch) -> None:
        progress.step, progress.phase = self.step_number(), "forward"
        self.open_window()
        self.window.begin(micro_batch, self.diagnosis.wants_batches(self.policy))

    def _save_buffers(self) -> None:
        self.buffers.save()
        if self.policy.on_invalid == "drop":
            self.dropper.begin_micro_batch()

    def end_window(self) -> None:
        """Forget what was recorded since the last vote."""
        if not self._window_has_begun:
            # Nothing announced this window (compiled code does not), so nothing may announce
            # the next one.
            self._save_buffers()
        self._window_has_begun = self.skip_was_agreed = False
        previous, self.window = self.window, Window()
        if self.in_micro_batch:
            self.window.current = previous.current  # a second optimizer's loss may follow
        lookups.training_ledger.clear()
        lookups.note_forward(False)
        clipping.forget()


def guard_for(model: nn.Module, policy: Policy, voters: Voters) -> Guard:
    """The guard that has ``model`` already, or a new one: two ways in guard once."""
    if not isinstance(model, nn.Module):
        raise SetupError(
            f"safestep: the model must be a torch.nn.Module, not {type(model).__name__}."
        )
    guard = next((guard for guard in live_guards if model in guard.models), None)
    guard = guard or Guard(policy, voters)
    guard.add_model(model)
    return guard
