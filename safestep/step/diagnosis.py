"""What is found out about a fault beyond the vote: a replay, and a copy of the batch.

It may fail, and never stops the run.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep import job
from safestep.events import Event, emit, incidents
from safestep.policy import Policy
from safestep.runtime import log_dir_for, runtime
from safestep.step import batches, random_states
from safestep.step.batches import tensors_in
from safestep.step.buffers import BufferSnapshot
from safestep.step.faults import Cause, Fault
from safestep.step.graphs import graph_nodes, leaves_of
from safestep.step.index_records import IndexRecords
from safestep.step.model import GuardedModel, ThisThread
from safestep.step.names import plain_name
from safestep.step.step import Step
from safestep.step.vote import Vote


def examine(fault: Fault, vote: Vote, number: int, model: GuardedModel, is_sharded: bool) -> None:
    """Every voter must call this."""
    if fault.cause in (Cause.LOSS, Cause.GRADIENT) and vote.all_can_replay:
        # With sharded parameters a second backward pass would disturb the real gradients.
        _replay(fault, vote, model, with_backward=not is_sharded)
    _save_batches(fault, model, vote.step, number, vote.policy)


def _replay(fault: Fault, vote: Vote, model: GuardedModel, with_backward: bool) -> None:
    """Replay the window on all ranks, since a forward pass may hold collectives."""
    module, here = model.module, runtime[ThisThread]
    assert module is not None
    model.replays += 1
    buffers = BufferSnapshot(module)
    buffers.save()
    findings = []
    for compute_loss in filter(None, [forward.replay for forward in vote.step.forwards]):
        here.records = IndexRecords()
        try:
            findings.append(locate(module, compute_loss, with_backward))
        except Exception as error:  # the user's own code runs here
            emit(
                Event(f"could not replay the step: it raised {type(error).__name__}", once="replay")
            )
        finally:
            here.records = None
        buffers.restore()
    mine = {"rank": job.rank(), "source": next(filter(None, findings), None)}
    everyone = vote.voters.all_gather_json(mine if mine["source"] else None, vote.device)
    found = list(filter(None, everyone))
    if not found:
        fault.text += "; a replay found nothing that was not finite"
        return
    fault.ranks = fault.ranks or [entry["rank"] for entry in found]
    fault.details["located"] = found[0]
    fault.text += f"; first not finite on rank {found[0]['rank']}: {found[0]['source']}"


def _save_batches(
    fault: Fault, model: GuardedModel, step: Step, number: int, policy: Policy
) -> None:
    """Save this rank's bad micro-batches or, if the fault does not tell which, all of them."""
    if not model.wants_batches(policy) or (fault.ranks and job.rank() not in fault.ranks):
        return
    seen = [loss.batch for loss in step.losses] or [each.batch for each in step.forwards]
    noted = step.noted_batch()
    given_up = [(seen.index(noted) + 1 if noted in seen else len(seen) + 1, noted)] if noted else []
    for place, batch in step.bad_batches() or given_up or enumerate(seen, 1):
        if model.wants_batches(policy) and batch.value is not None:
            model.saved_batches += 1
            name = f"batch-step{number}-rank{job.rank()}-{place}.safetensors"
            try:
                batches.save(batch.value, incidents.run_dir(log_dir_for(policy)) / name)
            except Exception as error:
                emit(Event(f"could not save the bad batch: {error!r}", once="batch"))


class RandomState:
    """Every random stream that a forward pass may draw from."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._state = device, random_states.capture(device=device)

    def rerun(self, function: Callable[[], Tensor]) -> Tensor:
        """Call ``function`` with this state, and leave the streams where they were."""
        present = random_states.capture(device=self._device)
        random_states.restore(self._state, device=self._device)
        try:
            return function()
        finally:
            random_states.restore(present, device=self._device)


def locate(model: nn.Module, compute_loss: Callable[[], Tensor], backward: bool) -> str | None:
    """Say what first went non-finite, or ``None``. It never touches ``.grad``."""
    tracer = _Tracer()
    with tracer.attached(model), torch.set_grad_enabled(backward):
        loss = compute_loss()
    if tracer.finding is None and not _is_finite(loss):
        tracer.finding = "the loss, computed from finite module outputs"
    # Also with a finding in hand: the other ranks' backward passes may hold collectives.
    if backward and loss.grad_fn is not None:
        tracer.trace_backward(loss)
    return tracer.finding


class _Tracer:
    def __init__(self) -> None:
        self.finding: str | None = None
        self._entered: list[int] = []
        # Autograd numbers its nodes as it makes them: each call's range, innermost first.
        self._calls: list[tuple[range, str]] = []

    @contextlib.contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    continue
                name = f"{plain_name(path) or 'the model'} ({type(module).__name__})"
                leave = functools.partial(self._leave, name)
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._entered.append(torch._C._autograd._get_sequence_nr())

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._calls.append(
            (range(self._entered.pop(), torch._C._autograd._get_sequence_nr()), name)
        )
        if self.finding is None and not _is_finite(output):
            cause = "" if _is_finite(args) else ", whose input was not finite either"
            self.finding = f"the output of {name}{cause}"

    def trace_backward(self, loss: Tensor) -> None:
        nodes = list(graph_nodes([loss]))
        for node in nodes:
            node.register_hook(functools.partial(self._inspect, node.name(), node._sequence_nr()))
        torch.autograd.grad(loss.sum(), list(leaves_of(nodes)), allow_unused=True)

    def _inspect(self, operation: str, number: int, produced: Any, received: Any) -> None:
        if self.finding is None and not _is_finite(produced):
            owner = next((name for made, name in self._calls if number in made), "the loss")
            self.finding = f"the backward of {owner}, in {operation}"


def _is_finite(value: Any) -> bool:
    tensors = (tensor for _, tensor in tensors_in(value) if tensor.is_floating_point())
    return all(tensor.isfinite().all() for tensor in tensors)
