"""``on_out_of_memory``: keeps a rank in step with the others after it has run out of memory.

The rank calls the collectives that the others call, and no more. It brings them either the
micro-batch's gradients, computed in parts, or a note that makes the vote skip the step.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.backends.deepspeed_engine import engine_of
from safestep.backends.fsdp import is_distributed_tensor, is_sharded
from safestep.backends.wrappers import wrappers_of
from safestep.backends.zero_loss import zero_loss
from safestep.events import Event, emit, notices
from safestep.integrations.splitting.deepspeed_engine import EngineReductions, engine_obstacle
from safestep.integrations.splitting.gradients import (
    Gradients,
    LateGradients,
    PartsBackward,
    noting_arrivals,
)
from safestep.integrations.splitting.loss_terms import HasCollective, Kind
from safestep.integrations.splitting.parts import (
    BatchPart,
    MicroBatchPass,
    Splitter,
    free_memory,
    joined_extras,
    joined_loss,
)
from safestep.integrations.splitting.rows import CannotSplit, Rows
from safestep.parts.table import OUT_OF_MEMORY
from safestep.patches import wrap_method
from safestep.policy import Policy
from safestep.runtime import log_dir_for, runtime
from safestep.step import random_states
from safestep.step.evidence import Batch
from safestep.step.faults import Cause
from safestep.step.graphs import graph_nodes, leaves_of
from safestep.step.guard import Adapter
from safestep.step.memory_errors import (
    Obstacles,
    add_line,
    describe_batch,
    explain_out_of_memory,
    is_out_of_memory,
)
from safestep.step.model import GuardedModel

# After so many, only the 16th, the 32nd and so on are told.
_MOST_SPLITS_TOLD = 10


def note_obstacle(adapter: Adapter, model: GuardedModel, policy: Policy) -> None:
    """When training starts: say so if the option cannot keep its promise."""
    why = "" if model.module is None else _obstacle(adapter, model.module) or ""
    runtime[Obstacles][model] = why
    if why and policy.on_out_of_memory != "raise":
        text = f'on_out_of_memory="{policy.on_out_of_memory}" has no effect here, as {why}.'
        emit(Event(text, notices.UNGUARDED))


def _obstacle(adapter: Adapter, module: nn.Module) -> str | None:
    if not adapter.runs_forward:
        return "only Trainer and Lightning let safestep catch the error"
    if (engine := _engine_in(adapter)) is not None and (why := engine_obstacle(engine)):
        return why
    if is_sharded(module) or any(map(is_distributed_tensor, module.parameters())):
        return "FSDP and tensor parallelism have collectives throughout both passes"
    if job.world_size() > 1 and any(isinstance(m, nn.SyncBatchNorm) for m in module.modules()):
        return "the other ranks would wait in SyncBatchNorm"
    return None


def _engine_in(adapter: Adapter) -> Any:
    return next((each for each in map(engine_of, adapter.guards) if each is not None), None)


class Outcome(NamedTuple):
    """Of a forward pass that ran out of memory. Without a loss, the step will be skipped."""

    loss: Tensor | None
    extras: dict[Any, Any]
    rows: int = 0


@dataclass
class _Pass:
    """A micro-batch, from its forward pass to its backward pass."""

    micro_batch: MicroBatchPass
    # What the framework got as the loss, its node, and the gradient that arrived there.
    loss: Tensor | None = None
    node: Any = None
    scales: list[Tensor] = field(default_factory=list)


class MemoryGuard:
    """An adapter sends each forward pass and each backward pass of its model through this."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._model = adapter, adapter.models[0]
        self._splits = adapter.policy.on_out_of_memory == "split"
        self._wrappers = [
            each for each in wrappers_of(self._model) if isinstance(each, DistributedDataParallel)
        ][-1:]
        engine = _engine_in(adapter)
        self._reductions = None if engine is None else EngineReductions(engine)
        self._is_in_a_part = False
        self._pass: _Pass | None = None
        self._last_fitting: Rows | None = None
        self._kinds: list[Kind] | None = None
        self._count = 0

    @classmethod
    def if_wanted(cls, adapter: Adapter) -> MemoryGuard | None:
        module = adapter.models[0].module
        if adapter.policy.on_out_of_memory == "raise" or module is None:
            return None
        return None if _obstacle(adapter, module) or not OUT_OF_MEMORY.check() else cls(adapter)

    def forward(
        self,
        run: Callable[[], Any],
        batch: Any,
        compute: Callable[[Any], tuple[Any, dict[Any, Any]]] | None,
        step_count: object = None,
    ) -> Any:
        """What ``run`` returns, or an :class:`Outcome`. ``MicroBatchPass`` explains the rest.

        ``compute`` is None if the script calls ``backward`` itself.
        """
        if self._is_in_a_part:  # the script's loss calls itself
            return run()
        device, passes = self._model.device(), runtime.status.backward_passes
        state = random_states.capture(device=device) if self._splits else {}
        in_a_part = functools.partial(self._compute_part, compute)
        current = _Pass(MicroBatchPass(Rows(batch), in_a_part, step_count, device, state))
        self._pass = current
        try:
            return run()
        except Exception as caught:
            if not is_out_of_memory(caught) or runtime.status.backward_passes != passes:
                raise
            error = self._without_activations(caught)
        self._pass = None
        if self._reductions and (doubt := self._reductions.doubt()):
            self._give_up(error, doubt)
        try:
            splitter, parts = self._plan(
                current.micro_batch, looks_for_collectives=compute is not None
            )
        except HasCollective as why:
            self._give_up(error, f"{why}")
        except CannotSplit as why:
            self._skip("forward", current.micro_batch, why)
            return Outcome(None, {})
        if self._reductions:
            # The parameters are reached from within, as by a reentrant checkpoint.
            waiting = [torch.zeros((), requires_grad=True)]
            finish = functools.partial(self._finish_for_engine, splitter, parts, error)
        else:
            waiting = self._parameters()
            finish = functools.partial(self._finish, "forward", splitter, parts, waiting)
        with torch.enable_grad():
            loss = LateGradients.apply(joined_loss(parts), finish, *waiting)
        return Outcome(loss, joined_extras(parts), len(current.micro_batch.rows))

    def watched(self, loss: Any) -> Any:
        """The loss of a forward pass that has fitted, as the framework must get it."""
        is_trained = isinstance(loss, Tensor) and loss.requires_grad
        if self._pass is None or not is_trained:
            return loss
        # A copy has no hooks of the script's, which would run before this one.
        self._pass.loss = loss = loss.clone()
        self._pass.node = loss.grad_fn
        loss.register_hook(self._pass.scales.append)
        return loss

    def backward(self, run: Callable[[Tensor], Any], loss: Tensor, others: Any = ()) -> Any:
        """``others`` are more results of the forward pass, which may hold its activations."""
        current, self._pass = self._pass, None
        if current is None or current.loss is None:
            return run(loss)
        forward = self._model.current
        try:
            with noting_arrivals(parameters := self._parameters()) as arrived:
                result = run(loss)
            self._last_fitting = current.micro_batch.rows if self._splits else None
            if self._reductions and not (forward and forward.has_stand_in_loss):
                self._reductions.note(arrived)
            return result
        except Exception as caught:
            if self._reductions or not is_out_of_memory(caught):
                raise
            error = caught
            waiting = self._still_waiting(error, parameters, arrived, loss)
            is_only_term = _reaches_only(loss, current.node)
        finally:
            own, current.loss, current.node = current.loss, None, None
        # The framework still holds these, and through them all that the failed pass did not reach.
        for each in (loss, own, *others):
            if isinstance(each, Tensor) and not each._is_view():
                each.detach_()
        self._without_activations(error)
        try:
            splitter, parts = self._plan(current.micro_batch, looks_for_collectives=False)
            if len(current.scales) != 1 or not is_only_term:
                raise CannotSplit("the backward pass began from more than that batch's loss")
        except CannotSplit as why:
            self._skip("backward", current.micro_batch, why)
            return run(
                loss.detach() + zero_loss(self._module(), current.micro_batch.device, waiting)
            )

        def finish(_: Tensor) -> Gradients:
            return self._finish("backward", splitter, parts, waiting, current.scales[0])

        return run(LateGradients.apply(loss.detach(), finish, *waiting))

    def loss_from(self, run: Callable[[], Any], *description: Any) -> Any:
        """:meth:`forward`, for a framework whose forward pass holds the call of DDP's wrapper."""
        entered: set[nn.Module] = set()
        with contextlib.ExitStack() as hooks:
            for ddp in self._wrappers:
                hooks.enter_context(ddp.register_forward_pre_hook(lambda m, _: entered.add(m)))
            output = self.forward(run, *description)
        if type(output) is not Outcome:
            return self.watched(output)
        if (loss := output.loss) is None:
            loss = zero_loss(self._module(), self._model.device(), self.gradient_order())
        for ddp in self._wrappers:
            if ddp not in entered:
                ddp._pre_forward(loss)  # broadcasts buffers, as the other ranks are doing
            loss = ddp._post_forward(loss)
        return self._reductions.as_output(loss) if self._reductions else loss

    def gradient_order(self) -> list[Tensor] | None:
        """The one that a stand-in for the loss must keep, if any."""
        return self._reductions.order() if self._reductions else None

    def _module(self) -> nn.Module:
        assert self._model.module is not None
        return self._model.module

    def _parameters(self) -> list[Tensor]:
        return [each for each in self._module().parameters() if each.requires_grad]

    def _without_activations(self, error: Exception) -> Exception:
        explain_out_of_memory(error, self._model)
        chained: BaseException | None = error
        while chained is not None:
            traceback.clear_frames(chained.__traceback__)
            chained = chained.__context__
        free_memory()
        return error

    def _still_waiting(
        self, error: Exception, parameters: list[Tensor], arrived: Counter[int], loss: Tensor
    ) -> list[Tensor]:
        """The parameters that a failed backward pass has yet to reach. Raises if in doubt."""
        if any(each._post_accumulate_grad_hooks for each in parameters):
            self._give_up(error, "hooks on the parameters have acted on some of the gradients")
        if any(ddp.static_graph for ddp in self._wrappers):
            self._give_up(error, "DDP with static_graph=True cannot go on with a backward pass")
        if any(ddp.find_unused_parameters for ddp in self._wrappers):  # it does not wait for those
            reached = set(map(id, leaves_of(graph_nodes([loss]))))
            parameters = [each for each in parameters if id(each) in reached]
        if not (waiting := [each for each in parameters if id(each) not in arrived]):
            self._give_up(error, "the error came after the last parameter's gradient")
        return waiting

    def _plan(
        self, described: MicroBatchPass, looks_for_collectives: bool
    ) -> tuple[Splitter, list[BatchPart]]:
        if not self._splits:
            raise CannotSplit
        splitter = Splitter(self._module(), described)
        if looks_for_collectives and job.world_size() > 1:
            # Even a skip would leave the other ranks waiting in it.
            with _eagerly():
                splitter.look_for_collectives(self._last_fitting or described.rows)
        if any(ddp.static_graph for ddp in self._wrappers):
            raise CannotSplit("DDP has static_graph=True")
        if any(type(each) is not nn.Parameter for each in self._parameters()):
            raise CannotSplit("the model trains a subclass of Parameter")
        with _eagerly():
            parts = splitter.plan(self._last_fitting, self._kinds)
        self._kinds = splitter.kinds
        return splitter, parts

    def _compute_part(self, compute: Any, batch: Any) -> tuple[Any, dict[Any, Any]]:
        if compute is None:
            raise CannotSplit("the script calls backward itself")
        with contextlib.ExitStack() as undo, torch.enable_grad():
            # A wrapper's own forward prepares a reduction, and DDP's has collectives.
            for each in [self._reductions.engine] if self._reductions else self._wrappers:
                undo.callback(wrap_method(each, "forward", functools.partial(_past, each)))
            undo.callback(setattr, self, "_is_in_a_part", False)
            self._is_in_a_part = True
            return compute(batch)

    def _finish(
        self,
        phase: str,
        splitter: Splitter,
        parts: list[BatchPart],
        waiting: list[Tensor],
        scale: Tensor,
    ) -> Gradients:
        """Runs within the backward pass that the framework has begun."""
        trained = {id(p) for guard in self._adapter.guards for p in guard.backend.parameters()}
        backward = PartsBackward(self._module(), splitter, waiting, trained)
        try:
            with torch.enable_grad(), _eagerly():
                gradients = backward.run(parts, scale)
        except CannotSplit as why:
            self._skip(phase, splitter.micro_batch, why)
        else:
            self._tell_of_split(phase, splitter.micro_batch, backward.parts_run)
            return gradients
        finally:
            backward.release()
        free_memory()
        with torch.enable_grad():
            zero = zero_loss(self._module(), splitter.micro_batch.device, waiting)
        return list(torch.autograd.grad(zero, waiting))

    def _finish_for_engine(
        self, splitter: Splitter, parts: list[BatchPart], error: Exception, scale: Tensor
    ) -> Gradients:
        """As :meth:`_finish`, but it hands the gradients over itself."""
        reductions, parameters = self._reductions, self._parameters()
        assert reductions is not None
        backward = PartsBackward(self._module(), splitter, parameters, set())
        try:
            with torch.enable_grad(), _eagerly():
                gradients = backward.run(parts, scale)
        except CannotSplit as why:
            self._skip("forward", splitter.micro_batch, why)
            gradients = []
        finally:
            backward.release()
        if not reductions.is_usual(backward.orders):
            self._give_up(error, "its gradients do not come in the order that ZeRO has had so far")
        if gradients:
            reductions.send(parameters, gradients)
            self._tell_of_split("forward", splitter.micro_batch, backward.parts_run)
        else:
            free_memory()
            with torch.enable_grad():
                zero_loss(
                    self._module(), splitter.micro_batch.device, reductions.order()
                ).backward()
        return [None]

    def _skip(self, phase: str, described: MicroBatchPass, why: CannotSplit) -> None:
        note = Cause.OUT_OF_MEMORY, f"the {phase} pass ran out of memory"
        self._model.open_forward().notes.append(note)
        ending = f"It cannot be split, as {why}." if self._splits else ""
        self._tell(phase, described, ending, {"cause": "not_split"} if self._splits else None)

    def _tell_of_split(self, phase: str, described: MicroBatchPass, parts: int) -> None:
        self._count = count = self._count + 1
        runtime.status.out_of_memory = ""
        if count <= _MOST_SPLITS_TOLD or count.bit_count() == 1:
            ending = f"Did it again in {parts} parts ({count} so far on this rank)."
            self._tell(phase, described, ending, {"cause": "split", "parts": parts, "count": count})

    def _tell(self, phase: str, described: MicroBatchPass, ending: str, details: Any) -> None:
        runtime.status.out_of_memory = ""
        shape, origin = describe_batch(Batch(described.rows.value))
        text = (
            f"memory ran out on rank {job.rank()}, in the {phase} pass of step "
            f"{runtime.status.step}{shape and f': {shape}'}."
        )
        text += "".join(f"\n  {line}" for line in (origin, ending) if line)
        fields = {"kind": "memory", "phase": phase, "rows": len(described.rows)}
        incident = details and fields | details
        folder = log_dir_for(self._adapter.policy)
        emit(Event(text, notices.OUT_OF_MEMORY, incident=incident, log_dir=folder))

    def _give_up(self, error: Exception, why: str) -> NoReturn:
        explain_out_of_memory(error, self._model)
        add_line(error, f"  The batch can be neither split nor skipped, as {why}.")
        raise error from error.__cause__


def _past(wrapper: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Each part would be compiled anew. torch has had the switch since 2.6."""
    stance = getattr(torch.compiler, "set_stance", None)
    with contextlib.nullcontext() if stance is None else stance("force_eager"):
        yield


def _reaches_only(root: Tensor, node: Any) -> bool:
    """Whether every way from ``root`` to a leaf goes through ``node``."""
    waiting, seen = list[Any]([root.grad_fn]), {None, node}
    for each in waiting:  # grows as it goes
        if each not in seen:
            seen.add(each)
            waiting += [following for following, _ in each.next_functions]
    return not any(hasattr(each, "variable") for each in seen)
