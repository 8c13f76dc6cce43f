"""A model under guard: its current forward pass, its buffers, and who trains it.

``runtime[Models]`` knows all such models, and ``runtime[ThisThread]`` which one is running.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from safestep import exits, job
from safestep.errors import BadIndexError
from safestep.events import Event, emit
from safestep.policy import Policy
from safestep.runtime import runtime
from safestep.step import phase
from safestep.step.batches import argument_names
from safestep.step.buffers import BufferSnapshot
from safestep.step.evidence import BackwardPass, Batch, ForwardPass, MicroBatch
from safestep.step.graphs import is_in_backward
from safestep.step.index_messages import error_message, headline
from safestep.step.index_records import CudaRecords, IndexRecords
from safestep.step.names import class_name, plain_name
from safestep.step.weak import ByIdentity, WeakList

MOST_REPLAYS = 3
_will_vote_on_indices = operator.methodcaller("will_vote", on_indices=True)


class ModelGuard(Protocol):
    """What a model needs of ``Guard``, which imports this module."""

    policy: Policy
    observer: Any
    has_freed_model: bool

    def step_number(self) -> int: ...

    def is_sharded(self) -> bool: ...

    def will_vote(self, on_indices: bool = False) -> bool: ...

    def forward_begins(self) -> None: ...


class GuardedModel:
    """Lives as long as its module, so that lookups after training are checked too."""

    def __init__(self, module: nn.Module) -> None:
        self.name = class_name(module)
        self.argument_names = argument_names(module)
        self.guards: WeakList[ModelGuard] = WeakList()
        self.adapters: list[Any] = []
        self.current: ForwardPass | None = None
        # How many bad steps were replayed, and how many of their batches saved.
        self.replays = self.saved_batches = 0
        self.cuda_records = CudaRecords()
        self.tokenizer_length: int | None = None
        # The voters and policies that training has started with.
        self.started: list[object] = []
        # Set where something that cannot be guarded trains this model.
        self.is_left_alone = False
        self.is_freed = self.window_is_open = False
        # Whether buffers are copied after each micro-batch too, for on_invalid="drop".
        self.drops_micro_batches = False
        # How many of its forward passes with gradients began in training mode.
        self.training_passes = 0
        # When its last call with gradients returned.
        self.returned_at = 0.0
        # Set while a framework says that it is running one.
        self.micro_batch: MicroBatch | None = None
        # The most calls of the model that one backward pass has followed.
        self._most_calls = 0
        self.reference = weakref.ref(module, self._release)
        self._thread = threading.get_ident()
        self.read_structure()

    @property
    def module(self) -> nn.Module | None:
        return self.reference()

    def read_structure(self) -> None:
        """Calling it again picks up new submodules."""
        module = self.module
        assert module is not None
        models = runtime[Models]
        for path, submodule in module.named_modules():
            # DataParallel's replicas share their module's hooks. A dict takes no weak reference.
            hooks = vars(submodule).get("_forward_hooks")
            key = hooks if isinstance(hooks, OrderedDict) else submodule
            models.submodules[key] = self, plain_name(path)
        models.generation += 1
        if not self.window_is_open:
            self.buffers = BufferSnapshot(module)
            self.micro_batch_buffers = BufferSnapshot(module)

    def device(self) -> torch.device:
        module = self.module
        parameter = None if module is None else next(iter(module.parameters()), None)
        return torch.device("cpu") if parameter is None or parameter.is_meta else parameter.device

    def all_ranks_step(self) -> bool:
        return any(adapter.all_ranks_step for adapter in self.adapters)

    def wants_replay(self, policy: Policy) -> bool:
        return policy.locate and self.replays < MOST_REPLAYS

    def wants_batches(self, policy: Policy) -> bool:
        return self.saved_batches < policy.save_batches

    def note_tokenizer(self, tokenizer: Any) -> None:
        """Remember the tokenizer's length, which is what most bad indices come down to."""
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        if hasattr(tokenizer, "__len__"):
            self.tokenizer_length = len(tokenizer)

    def begin_forward(self, batch: Any, replay: Callable[[], Tensor] | None = None) -> ForwardPass:
        """The model is about to be called with gradients enabled, or a framework says so."""
        runtime.status.forward_passes += 1
        if (module := self.reference()) is not None and module.training:
            self.training_passes += 1
        guards = list(self.guards)
        for guard in guards:
            guard.forward_begins()
        self._thread = threading.get_ident()
        forward = self.open_forward(seen := Batch(batch), guards)
        if guards:
            phase.enter("forward", guards[0].step_number())
            self.open_window()
        forward.calls += 1
        # More calls than training has needed so far: the script may be predicting.
        if 0 < self._most_calls < forward.calls and not self._skips_bad_indices():
            self._report_if_bad(forward)
        forward.batch, forward.replay, forward.backward_has_begun = seen, replay, False
        return forward

    def backward_has_ended(self) -> None:
        if (forward := self.current) is not None:
            forward.has_backward = True
            self._most_calls = max(self._most_calls, forward.calls)
        if self.drops_micro_batches:
            self.micro_batch_buffers.save()

    def open_forward(
        self, batch: Batch | None = None, guards: Sequence[ModelGuard] = ()
    ) -> ForwardPass:
        """The pass that the next lookup belongs to. Checkpointing looks up again in backward."""
        forward, here = self.current, runtime[ThisThread]
        if forward is None or (forward.has_backward and not is_in_backward()):
            seen = 0 if forward is None else forward.indices.indices_seen
            indices = IndexRecords(self.cuda_records, seen)
            indices.clamps = any(map(_will_vote_on_indices, guards or self.guards))
            if batch is None:  # under a framework: a second optimizer's loss, on the same batch
                batch = Batch() if self.micro_batch is None else self.micro_batch.batch
            forward = self.current = ForwardPass(indices, here.votes, batch)
            here.last_model = weakref.ref(self)
        elif forward.votes_before != here.votes and self._thread == threading.get_ident():
            # Another model was updated, and this one's optimizer may never step.
            forward.votes_before = here.votes
            self._report_if_bad(forward)
        return forward

    def open_window(self) -> None:
        """Before a step's first forward pass, and before DDP broadcasts buffers for it."""
        if not self.window_is_open:
            self.window_is_open = True
            self.save_buffers()

    def close_window(self) -> None:
        if self.micro_batch is not None:
            self.micro_batch.skip_was_agreed = False
        if not self.window_is_open:
            # Compiled code, or a call of another method than forward, does not tell us that a
            # step begins. So this may be the last chance to copy the buffers for the next one.
            self.save_buffers()
        self.window_is_open = False

    def save_buffers(self) -> None:
        if self.buffers.owners:
            self.buffers.save()
        if self.drops_micro_batches:
            self.micro_batch_buffers.save()
        if torch.cuda.is_initialized():
            self.cuda_records.allocate(self.device())

    def checkpoint_was_loaded(self) -> None:
        if self.guards:
            self.buffers.save_loaded()
            if self.drops_micro_batches:
                self.micro_batch_buffers.save_loaded()

    def report_unvoted(self, fault: dict[str, Any], forward: ForwardPass) -> None:
        """Tell of a clamped index that no vote will see. Without us it would have raised."""
        if self._skips_bad_indices():
            emit(
                Event(
                    f"{headline(fault)}, on rank {job.rank()}, in a step that was not taken.",
                    once=True,
                )
            )
            return
        forward.indices.clear()
        where = f"rank {job.rank()}, in a forward pass that no optimizer step followed"
        raise BadIndexError(error_message(fault, where))

    def warn_of_unvoted(self) -> None:
        """For when nothing can be raised any more: the model, its guard or the process ends."""
        forward, self.current = self.current, None
        if forward is not None and (fault := forward.indices.fault_after_error()):
            # Without safestep, that lookup would have ended the script.
            fails = exits.is_in_a_script()
            emit(
                Event(
                    f"{headline(fault)}. It was clamped in a training-mode forward pass that "
                    "no optimizer step followed, so the output of that pass was wrong."
                    + " The exit status will be 1."
                    * fails
                )
            )
            if fails:
                exits.fail()

    def first_of(self, parameters: list[Tensor]) -> tuple[int, str] | None:
        """The place and name of whichever of ``parameters`` comes first in the model."""
        wanted, module = {id(parameter) for parameter in parameters}, self.module
        named = module.named_parameters() if wanted and module is not None else ()
        for place, (name, parameter) in enumerate(named):
            if id(parameter) in wanted:
                return place, plain_name(name)
        return None

    def part_with(self, parameters: list[Tensor]) -> str:
        """The name of the smallest submodule that has all of ``parameters``."""
        wanted, module, name = set(map(id, parameters)), self.module, ""
        for path, each in () if module is None else module.named_modules():
            if wanted and wanted <= set(map(id, each.parameters())):
                name = plain_name(path)
        return f"{self.name}.{name}" if name else self.name

    def _skips_bad_indices(self) -> bool:
        return all(guard.policy.on_bad_index == "skip" for guard in self.guards)

    def _report_if_bad(self, forward: ForwardPass) -> None:
        if fault := forward.indices.first_fault():
            self.report_unvoted(fault, forward)

    def _release(self, _: object) -> None:
        self.is_freed = True
        for guard in self.guards:
            guard.has_freed_model = True
        self.warn_of_unvoted()
        self.buffers.release()
        self.micro_batch_buffers.release()


class Models:
    """The process's models and wrappers. All are held weakly."""

    # Patched classes and plans refer to it, so close() empties it in place.
    outlasts_reset = True

    def __init__(self) -> None:
        # By the user's module, and by each wrapper around it.
        self.by_module: ByIdentity[GuardedModel] = ByIdentity()
        self.submodules: ByIdentity[tuple[GuardedModel, str]] = ByIdentity()
        # Modules with parameters or children, among which an optimizer's model is looked for.
        self.known_modules: WeakList[Any] = WeakList()
        # DDP, FSDP and the like.
        self.wrappers: WeakList[Any] = WeakList()
        # Rises with each new wrapper or model, when a model's entry points change, and with
        # DDP's Join. Plans are then made again.
        self.generation = 0

    def place_of(self, module: Any) -> tuple[GuardedModel, str] | None:
        """The guarded model that ``module`` is part of, and its path there."""
        places = self.submodules.by_id
        return places.get(id(vars(module).get("_forward_hooks"))) or places.get(id(module))

    def close(self) -> None:
        for table in (self.by_module, self.submodules, self.known_modules, self.wrappers):
            table.clear()
        self.generation += 1


class ThisThread(threading.local):
    """Where a thread is. Other threads, autograd's included, find their model by the module."""

    # The model whose training forward pass, or whose framework's micro-batch, is running.
    model: GuardedModel | None = None
    # Takes every lookup during an evaluation batch or a replay.
    records: IndexRecords | None = None
    # Within a guarded update, optimizers that it calls are part of that update.
    is_updating = False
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

    def after_fork(self) -> None:
        vars(self).clear()
        ThisThread.__init__(self)
