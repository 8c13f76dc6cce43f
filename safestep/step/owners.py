"""Which guard owns what. Every key is held weakly, so that nothing here keeps a model alive."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from safestep.integrations.handle import Handle
    from safestep.step.early_exit import EarlyExits
    from safestep.step.evidence import BackwardPass
    from safestep.step.guard import Guard
    from safestep.step.history import History
    from safestep.step.index_records import IndexRecords
    from safestep.step.model import GuardedModel
    from safestep.step.schedulers import SchedulerHold

_V = TypeVar("_V")


class ByIdentity(Generic[_V]):
    """A weak-key dictionary for keys that may be unhashable, such as dataclasses."""

    def __init__(self) -> None:
        self.by_id: dict[int, _V] = {}
        self._keys: dict[int, weakref.ref[Any]] = {}

    def __setitem__(self, key: object, value: _V) -> None:
        number = id(key)
        self._keys[number] = weakref.ref(key, lambda _: self._forget(number))
        self.by_id[number] = value

    def get(self, key: object) -> _V | None:
        return self.by_id.get(id(key))

    def discard(self, key: object) -> None:
        self._forget(id(key))

    def keys(self) -> list[Any]:
        return [key for each in list(self._keys.values()) if (key := each()) is not None]

    def values(self) -> list[_V]:
        return list(self.by_id.values())

    def clear(self) -> None:
        self._keys.clear()
        self.by_id.clear()

    def _forget(self, number: int) -> None:
        self._keys.pop(number, None)
        self.by_id.pop(number, None)


class WeakList(Generic[_V]):
    """Keeps its order, which a ``WeakSet`` does not. All ranks must pick the same first item."""

    def __init__(self) -> None:
        self._items: ByIdentity[None] = ByIdentity()

    def __iter__(self) -> Iterator[_V]:
        return iter(self._items.keys())

    def __contains__(self, item: object) -> bool:
        return id(item) in self._items.by_id

    def __len__(self) -> int:
        return len(self._items.by_id)

    def add(self, item: _V) -> None:
        if item not in self:
            self._items[item] = None

    def discard(self, item: object) -> None:
        self._items.discard(item)

    def clear(self) -> None:
        self._items.clear()


class ThisThread(threading.local):
    """Where a thread is. Other threads, autograd's included, find their owner by the module."""

    # The model whose training forward pass, or whose framework's micro-batch, is running.
    model: GuardedModel | None = None
    # Takes every lookup during an evaluation batch or a replay.
    records: IndexRecords | None = None
    early_exits: EarlyExits | None = None
    # Within a guarded update, optimizers that it calls are part of that update.
    is_updating = False
    # Accelerate's prepare methods call each other.
    is_preparing = False
    # The id of a loss that a GradScaler has just scaled, and its value before.
    scaled_loss: tuple[int, Any] | None = None
    # Within the step of a pipeline schedule, whose end is where all stages meet.
    is_in_pipeline = False
    # Within the trial of an optimizer on non-finite gradients.
    is_on_trial = False
    votes = 0

    def __init__(self) -> None:
        # Weak references.
        self.last_model: Callable[[], GuardedModel | None] = lambda: None
        self.last_backward: Callable[[], BackwardPass | None] = lambda: None

    @contextlib.contextmanager
    def updating(self, is_updating: bool = True) -> Iterator[None]:
        outer, self.is_updating = self.is_updating, is_updating
        try:
            yield
        finally:
            self.is_updating = outer


class Owners:
    def __init__(self) -> None:
        self.here = ThisThread()
        # By optimizer or DeepSpeed engine, which thereby keeps its guard alive.
        self.guards: ByIdentity[Guard] = ByIdentity()
        # By the user's module, and by each wrapper around it.
        self.models: ByIdentity[GuardedModel] = ByIdentity()
        self.submodules: ByIdentity[tuple[GuardedModel, str]] = ByIdentity()
        self.holds: ByIdentity[SchedulerHold] = ByIdentity()
        # By Accelerator.
        self.handles: ByIdentity[Handle] = ByIdentity()
        # Asked about an optimizer that steps without a guard, and those that it has turned down.
        self.adopt_optimizer: Callable[[Any], Guard | None] | None = None
        self.unguarded_optimizers: WeakList[Any] = WeakList()
        # Every optimizer, guarded or not, and whether those from before safestep are among them.
        self.optimizers: WeakList[Any] = WeakList()
        self.knows_older_optimizers = False
        # By a process group, and then by the key of the voters whose first group it is.
        self.meeting_points: ByIdentity[dict[object, Any]] = ByIdentity()
        # Whether weights that are not finite may be saved now, in a script that never asked.
        self.weights_are_ruined = False
        # The settings that DDP keeps from Join blocks that are over.
        self.finished_joins: ByIdentity[object] = ByIdentity()
        # Modules with parameters or children, among which an optimizer's model is looked for.
        self.known_modules: WeakList[Any] = WeakList()
        # DDP, FSDP and the like. `generation` rises with each new wrapper or model.
        self.wrappers: WeakList[Any] = WeakList()
        self.generation = 0
        # For should_skip() in a process that has no guard.
        self.unguarded_history: History | None = None

    def place_of(self, module: Any) -> tuple[GuardedModel, str] | None:
        """The guarded model that ``module`` is part of, and its path there."""
        return self.submodules.by_id.get(id(_shared_with_replicas(module)))

    def note_place(self, module: Any, model: GuardedModel, path: str) -> None:
        self.submodules[_shared_with_replicas(module)] = model, path

    def guards_here(self) -> list[Guard]:
        thread = threading.get_ident()
        return [guard for guard in self.guards.values() if guard.thread == thread]

    def close_all(self) -> None:
        handles = [handle for model in self.models.values() for handle in model.handles]
        for handle in (*handles, *self.handles.values()):
            handle.close()
        for table in (self.guards, self.models, self.submodules, self.holds, self.handles):
            table.clear()
        for items in (self.known_modules, self.wrappers, self.unguarded_optimizers):
            items.clear()
        self.meeting_points.clear()
        self.knows_older_optimizers = self.weights_are_ruined = False
        self.unguarded_history = None

    def after_fork(self) -> None:
        """A loader's worker inherits an open step, and will never vote on it."""
        self.here = ThisThread()
        for guard in self.guards.values():
            guard.sleep()


def _shared_with_replicas(module: Any) -> object:
    """DataParallel's replicas have their module's hooks. A plain dict takes no weak reference."""
    hooks = vars(module).get("_forward_hooks")
    return hooks if isinstance(hooks, OrderedDict) else module


owners = Owners()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=owners.after_fork)
