"""Decides what becomes of each lookup's evidence.

Within a training step, the evidence waits in a ledger for the vote. Anywhere else no vote is
coming, so a lookup of a watched model is read at once, and raises.
"""

from __future__ import annotations

import atexit
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safestep import job
from safestep.errors import BadIndexError
from safestep.incidents import warn
from safestep.step.indices.ledger import Ledger, Table, error_message, headline
from safestep.step.voters import Voters

# One for the process: a bad lookup in any model spoils the step that is under way.
training_ledger = Ledger()

# Set while a framework's step or evaluation is running, and is sure to look at this ledger.
_scoped_ledger: Ledger | None = None
# Set from a model's training forward pass to the vote, in loops that tell us nothing else.
_in_training_forward = False
_tokenizer_length: int | None = None


class WatchedModel:
    """Lives as long as its model, so that generation after training is checked too."""

    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)
        # Whoever will vote on this model's training lookups without announcing its steps.
        self.voters: weakref.WeakSet[Any] = weakref.WeakSet()

    def awaits_vote(self, grad_enabled: bool) -> bool:
        model = self.model()
        is_training = model is not None and model.training
        return bool(self.voters) and is_training and (grad_enabled or _in_training_forward)


_modules: weakref.WeakKeyDictionary[nn.Module, tuple[WatchedModel, str]]
_modules = weakref.WeakKeyDictionary()
_tables: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch(model: nn.Module) -> WatchedModel:
    """Check the lookups of ``model`` from now on. Calling it again picks up new submodules."""
    known, path = _modules.get(model, (None, None))
    watched = known if known is not None and path == "" else WatchedModel(model)
    for path, module in model.named_modules():
        _modules[module] = watched, plain_name(path)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            _tables.add(module)
    return watched


def plain_name(path: str) -> str:
    """A module's or parameter's path without what FSDP, compile and checkpointing put in."""
    wrappers = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
    return ".".join(part for part in path.split(".") if part not in wrappers)


def note_tokenizer(tokenizer: Any) -> None:
    """Remember the tokenizer's length, which is what most bad indices come down to."""
    global _tokenizer_length
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    _tokenizer_length = len(tokenizer) if hasattr(tokenizer, "__len__") else None


def note_forward(is_training: bool) -> None:
    global _in_training_forward
    _in_training_forward = is_training


@contextlib.contextmanager
def recorded_in(ledger: Ledger) -> Iterator[None]:
    """Send every lookup to ``ledger``. The caller must look at it before results are used."""
    global _scoped_ledger
    outer, _scoped_ledger = _scoped_ledger, ledger
    try:
        yield
    except Exception as error:
        # An operation that we do not check may have met the same bad index.
        fault = None
        with contextlib.suppress(RuntimeError):  # the device may be lost
            fault = None if isinstance(error, BadIndexError) else ledger.first_fault()
        if fault is None:
            raise
        ledger.clear()
        raise BadIndexError(error_message(fault, f"rank {job.rank()}")) from error
    finally:
        _scoped_ledger = outer


@contextlib.contextmanager
def checked_together(voters: Voters, device: torch.device) -> Iterator[None]:
    """Around one evaluation batch: a bad index on any rank raises on all of them."""
    ledger = Ledger()
    with recorded_in(ledger):
        yield
    alarm = ledger.alarm(device)
    if voters.all_reduce_sum(torch.zeros((), device=device) if alarm is None else alarm.float()):
        reports = voters.all_gather_json([job.rank(), ledger.first_fault()], device)
        rank, fault = next(report for report in reports if report[1])
        raise BadIndexError(error_message(fault, f"rank {rank}, in evaluation"))


def clamp_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Within a step, record ``labels`` and return them in range. Otherwise leave them to torch."""
    ledger = _scoped_ledger or (training_ledger if _in_training_forward else None)
    if ledger is None or not _can_check(labels) or classes == 0:
        return labels
    table = Table("the model's output", is_labels=True, tokenizer_length=_tokenizer_length)
    return ledger.clamp(labels, classes, table, ignore_index)


def clamp_indices(ids: Tensor, weight: Tensor, grad_enabled: bool, caller: Any = None) -> Tensor:
    if not _can_check(ids):
        return ids
    found = _modules.get(caller) if isinstance(caller, nn.Module) else None
    watched, path = found or _owner_of(weight) or (None, None)
    name = path or (type(caller).__name__ if found else "an embedding table")
    table = Table(name, tokenizer_length=_tokenizer_length)
    if _scoped_ledger is not None:
        return _scoped_ledger.clamp(ids, weight.shape[0], table)
    if _in_training_forward if watched is None else watched.awaits_vote(grad_enabled):
        return training_ledger.clamp(ids, weight.shape[0], table)
    if watched is not None and not ids.is_meta:
        ledger = Ledger()
        ledger.clamp(ids, weight.shape[0], table)
        if fault := ledger.first_fault():
            where = f"rank {job.rank()}, outside a training step"
            raise BadIndexError(error_message(fault, where))
    return ids


def _can_check(ids: Tensor) -> bool:
    """Leave alone what is being transformed or recorded, as our ledger would not be replayed."""
    return (
        type(ids) is Tensor
        and not ids.is_nested
        and ids.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and not torch.jit.is_tracing()
        and not (ids.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _owner_of(weight: Tensor) -> tuple[WatchedModel, str] | None:
    """In a compiled graph no module makes the call, but the weight's memory gives it away."""
    if type(weight) not in (Tensor, nn.Parameter):
        return None
    candidates = [(table, table._parameters.get("weight")) for table in _tables]
    owners = [
        _modules[table]
        for table, held in candidates
        if type(held) in (Tensor, nn.Parameter) and held.data_ptr() == weight.data_ptr()  # type: ignore[union-attr]
    ]
    return min(owners, key=lambda owner: owner[1], default=None)


@atexit.register
def _report_unvoted_fault() -> None:
    with contextlib.suppress(RuntimeError):  # the device may be gone
        if fault := training_ledger.first_fault():
            warn(
                f"{headline(fault)}. It was clamped in a training-mode forward pass that "
                "no optimizer step followed, so the output of that pass was wrong."
            )
