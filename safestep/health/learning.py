"""Runs that learn nothing, in whole or in part."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from safestep import exits
from safestep.backends.deepspeed_engine import engine_of
from safestep.backends.optimizers import parameters_of
from safestep.events import is_silenced, notices
from safestep.health.check import (
    NEVER,
    Check,
    Finding,
    Measurements,
    Moment,
    Updates,
    list_names,
    report,
)
from safestep.health.schedules import learning_rates
from safestep.health.tensors import (
    checksums,
    local_part,
    named_parameters,
    trained_parameters,
    weights_of,
)
from safestep.runtime import job_has_started, log_dir_for, runtime
from safestep.step.decision import Action
from safestep.step.guard import Guard, Guards
from safestep.step.model import GuardedModel
from safestep.step.vote import may_end_the_job

_UPDATES_WITHOUT_GRADIENT = 32
# For one of several alternatives, as under LayerDrop or with a head for each task.
_UPDATES_FOR_A_BRANCH = 1024
# Of its parent module's weights. A pooler has 0.5% of BERT's, and 5% of ALBERT's.
_LARGEST_SHARE_OF_A_HEAD = 0.2

_UPDATES_WITHOUT_CHANGE = 16

_FEWEST_SKIPS = 2


class _Arrivals:
    """For an engine, which takes gradients away as they come. A hook goes once it has been run."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._arrived: set[int] = set()
        self._hooks: dict[int, RemovableHandle] = {
            id(each): each.register_hook(self._noter(id(each))) for each in parameters
        }

    def take(self) -> set[int]:
        arrived, self._arrived = self._arrived, set()
        for key in arrived & self._hooks.keys():
            self._hooks.pop(key).remove()
        return arrived

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _noter(self, key: int) -> Callable[[Tensor], None]:
        return torch._disable_dynamo(lambda _: self._arrived.add(key))


class NoGradient(Check):
    """Trainable parameters that never get a gradient."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        # The ids of the optimizer's parameters that have had none. A gradient of zeros counts.
        self._waiting: set[int] | None = None
        self._has_seen_any = False
        self._arrivals: _Arrivals | None = None
        self._updates_unseen = 0

    def observe(self, moment: Moment) -> None:
        guard = moment.guard
        if self._waiting is None:
            parameters = trained_parameters(guard)
            if engine_of(guard) is not None:
                parameters = [each for each in parameters if each.requires_grad]
                self._arrivals, self._updates_unseen = _Arrivals(parameters), moment.updates
                guard.undo.callback(self._arrivals.close)
            self._waiting = set(map(id, parameters))
        if self._waiting and moment.updates <= _UPDATES_FOR_A_BRANCH:
            if self._arrivals is None:
                seen = {id(p) for p in guard.backend.parameters() if p.grad is not None}
            else:
                seen = self._arrivals.take()
            self._waiting -= seen
            self._has_seen_any |= bool(seen)
            return
        self.due_at = NEVER
        if self._arrivals is not None:
            self._arrivals.close()

    def measure(self, moment: Moment) -> Any:
        if not (
            self._waiting and _UPDATES_WITHOUT_GRADIENT <= moment.updates <= _UPDATES_FOR_A_BRANCH
        ):
            return None
        if not self._has_seen_any:
            return None  # its turn may not have come, as for a discriminator that starts late
        waiting = self._waiting - _unused_heads(moment.guard, self._waiting)
        if moment.updates < _UPDATES_FOR_A_BRANCH:
            waiting = waiting - _untaken_branches(moment.guard, waiting)
        return [
            name
            for name, parameter in named_parameters(moment.guard).items()
            if id(parameter) in waiting and parameter.requires_grad and "expert" not in name.lower()
        ]

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        first, *others = measurements.values()
        everywhere = set(first).intersection(*others)
        names = [name for name in first if name in everywhere]
        if not names or len(measurements) < moment.vote.voters.size or moment.vote.is_isolated:
            return None
        steps = moment.updates - self._updates_unseen
        text = (
            f"no gradient has reached {list_names(names)} in {steps} steps.\n"
            "  The loss does not depend on them, or the graph is cut on the way. If that is "
            "meant, freeze them with requires_grad_(False)."
        )
        return Finding(notices.NO_GRADIENT, text, details={"parameter": names[0]})


def _modules_of(guard: Guard) -> Iterator[nn.Module]:
    for model in guard.models:
        yield from () if (module := model.module) is None else module.modules()


def _untaken_branches(guard: Guard, waiting: set[int]) -> set[int]:
    """The parameters of those members of a list or dict of modules that have never been used."""
    found: set[int] = set()
    for holder in _modules_of(guard):
        if isinstance(holder, nn.ModuleList | nn.ModuleDict):
            members = [
                {id(p) for p in each.parameters() if p.requires_grad} for each in holder.children()
            ]
            if any(member - waiting for member in members):
                found.update(*(member for member in members if member <= waiting))
    return found


def _unused_heads(guard: Guard, waiting: set[int]) -> set[int]:
    """The parameters of each small layer that comes last in a module, such as a backbone's pooler.

    A cut in the graph takes the gradients from the layers before it, and not from the last one.
    """
    found: set[int] = set()
    for holder in _modules_of(guard):
        layers = [each for each in holder.children() if next(each.parameters(), None) is not None]
        if len(layers) < 2 or isinstance(holder, nn.ModuleList | nn.ModuleDict):
            continue
        head = {id(p) for p in layers[-1].parameters() if p.requires_grad}
        if not head or not head <= waiting:
            continue
        is_small = _size(layers[-1]) <= _LARGEST_SHARE_OF_A_HEAD * _size(holder)
        if is_small and _works_before(layers[:-1], waiting):
            found |= head
    return found


def _works_before(layers: list[nn.Module], waiting: set[int]) -> bool:
    """Whether some of them get gradients, or all are frozen."""
    trainable = {id(p) for each in layers for p in each.parameters() if p.requires_grad}
    return not trainable or bool(trainable - waiting)


def _size(module: nn.Module) -> int:
    return sum(getattr(each, "ds_numel", each.numel()) for each in module.parameters())


class _LastLooks(weakref.WeakKeyDictionary[GuardedModel, int]):
    """The update at which each model was last looked at. One of its optimizers looks for all."""


class NoOptimizer(Check):
    """Parameters that get gradients, and that no optimizer holds."""

    due_at = NEVER

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._earlier: dict[str, int] = {}

    def measure(self, moment: Moment) -> Any:
        """Only those that stood still since the last checkup: a script may update by hand."""
        if not trained_parameters(moment.guard):
            return None
        model, *others = moment.guard.models
        if not others:
            if runtime[_LastLooks].get(model) == moment.updates:
                return None
            runtime[_LastLooks][model] = moment.updates
        own = set(map(id, trained_parameters(moment.guard)))
        unowned = {
            name: each
            for name, each in named_parameters(moment.guard).items()
            if id(each) not in own and each.requires_grad and each.is_leaf and each.grad is not None
        }
        held = _held_by_any_optimizer() if unowned else set()
        left_out = {
            name: values
            for name, each in unowned.items()
            if id(each) not in held and (values := local_part(each)) is not None
        }
        earlier, self._earlier = self._earlier, checksums(left_out)
        return [name for name, now in self._earlier.items() if earlier.get(name) == now]

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        names = next(filter(None, measurements.values()), None)
        if not names:
            return None
        text = (
            f"no optimizer holds {list_names(names)}, which get gradients and do not change.\n"
            "  Make the optimizer after the last change to the model. If they are meant to stay "
            "as they are, freeze them with requires_grad_(False)."
        )
        return Finding(notices.NO_OPTIMIZER, text, details={"parameter": names[0]})


def _held_by_any_optimizer() -> set[int]:
    guards = runtime[Guards]
    held = {id(p) for guard in guards.by_optimizer.values() for p in trained_parameters(guard)}
    return held | {id(p) for each in guards.unguarded_optimizers for p in parameters_of(each)}


class StillWeights(Check):
    """Updates that change no weight at all."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self.have_moved = False
        self._at_start: dict[int, int] = {}
        self._rate = 0.0

    def observe(self, moment: Moment) -> None:
        if moment.is_update and moment.updates == 1:
            self.due_at = NEVER
            self._at_start = checksums(weights_of(moment.guard))

    def measure(self, moment: Moment) -> Any:
        if self.have_moved or not self._at_start:
            return None
        self.have_moved = checksums(weights_of(moment.guard)) != self._at_start
        earlier, self._rate = self._rate, max(learning_rates(moment.guard), default=0.0)
        is_warming_up = self._rate > earlier
        # One of several optimizers may be waiting for its turn.
        is_learning = self.have_moved or any(each.have_moved for each in moment.siblings(self))
        return (
            None
            if is_learning or is_warming_up or moment.updates < _UPDATES_WITHOUT_CHANGE
            else True
        )

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        if len(measurements) < moment.vote.voters.size:
            return None
        guard = moment.guard
        text = f"{moment.updates - 1} updates by {guard.describe()} have changed no weight."
        gradients = guard.backend.gradients()
        norm = None if gradients is None else gradients.norm()
        dtypes = {each.dtype for each in weights_of(guard).values()}
        if learning_rates(guard) and not self._rate:
            text += "\n  The learning rate is 0."
        elif gradients is not None and not guard.is_sharded() and not norm:
            text += f"\n  The gradients are {'missing' if norm is None else 'all zero'}."
        elif gradients is not None and dtypes <= {torch.bfloat16, torch.float16}:
            text += (
                f"\n  The weights have 16 bits, in which steps at a learning rate of "
                f"{self._rate:g} may round to nothing. Keep them in float32, with autocast."
            )
        return Finding(notices.STILL_WEIGHTS, text)


class AllSkipped(Check):
    """A run in which every step was skipped."""

    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._updates_of_others: int | None = None
        self._is_off: bool | None = None
        self._skips = 0
        self._cause = self._log_dir = ""
        self._may_fail = False

    def observe(self, moment: Moment) -> None:
        if self._is_off is None:
            self._is_off = moment.step > 1  # a resumed run has learnt before
        if moment.is_update:
            self.due_at, runtime.status.has_updated = NEVER, True
        fault = moment.decision.fault
        # Stock would have applied a step whose gradients are finite.
        if moment.updates or fault is None or fault.has_sound_gradients:
            return
        # Another optimizer may be learning meanwhile.
        before = self._updates_of_others
        now = sum(each.updates.count for each in moment.siblings(self))
        self._is_off |= before is not None and now > before
        self._updates_of_others = now
        self._is_off |= moment.decision.action is Action.RAISE  # that error has said it
        self._skips += 1
        self._cause, self._log_dir = fault.text, log_dir_for(moment.guard.policy)
        # One rank is enough to fail the job, and the launcher cannot end it before it has said why.
        if moment.is_reporter:
            is_all_guarded = not runtime[Guards].unguarded_optimizers
            self._may_fail = may_end_the_job() and exits.is_in_a_script() and is_all_guarded
            exits.at_exit(self._say_at_exit)

    def conclude(self) -> Finding | None:
        """Once, when training ends."""
        is_off, self._is_off = self._is_off or is_silenced(notices.ALL_SKIPPED), True
        if is_off or self.updates.count or self._skips < _FEWEST_SKIPS:
            return None
        text = (
            f"training ended with no update, as all {self._skips} steps were skipped.\n"
            f"  The last cause: {self._cause}."
        )
        return Finding(notices.ALL_SKIPPED, text)

    def _say_at_exit(self) -> None:
        """A hand-written loop does not show where it ends."""
        if not (job_has_started() and (finding := self.conclude())):
            return
        # In a sweep, another model may have learnt.
        if self._may_fail and not runtime.status.has_updated and exits.fatal_error(None) is None:
            finding.text += " The exit status is 1."
            exits.fail()
        report(finding, None, self._log_dir)
