"""Of the ranks that are left, one for each disk writes the checkpoint, without a collective.

It writes a hidden draft, and gives it the checkpoint's name only once it is complete.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safestep import job
from safestep.backends.deepspeed_engine import is_engine
from safestep.backends.fsdp import is_distributed_tensor, is_sharded
from safestep.backends.optimizers import parameters_of
from safestep.checkpoints import marker
from safestep.checkpoints.flaws import flaw_of
from safestep.comm import process_groups
from safestep.comm.voters import Voters
from safestep.patches import wrap_method
from safestep.recovery.loop import Loop, Mark
from safestep.recovery.rescue.last_step import CannotSave
from safestep.recovery.saving.latest import use_folder
from safestep.step.names import is_a

_DRAFTS = ".rescue-"
# In a draft that holds the only complete copy of a checkpoint.
_KEEP = "keep"
# Rank 0's buffers and callbacks are the ones that a usual checkpoint holds.
_HEAD_START_S = 1.0
_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather"),
    *("scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "send", "recv"),
)


class Survivor:
    """Make it when training starts."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._folder = Path(loop.folder())
        # An earlier call of train() may have left a checkpoint of the same step.
        self._earlier = {path: _written_at(path) for path in self._folder.glob(loop.name_for("*"))}

    def saved(self, step: int) -> Path | None:
        """The complete checkpoint that this run has written of that step."""
        # NFS remembers a failed lookup, and another host may be about to write this name.
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        there = (path for path in self._paths(step) if path.name in names)
        own = (path for path in there if self._earlier.get(path) != _written_at(path))
        return next((p for p in own if flaw_of(p) is None and self._loop.is_resumable(p)), None)

    def save(
        self, mark: Mark, verify: Callable[[], None], is_hopeless: Callable[[], bool]
    ) -> Path | None:
        """Returns the checkpoint if this rank wrote it. All wait for the one that does.

        ``verify`` raises if the state has changed. If the writer dies, the next rank takes over.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        time.sleep(_HEAD_START_S if job.rank() else 0)
        while not (found := self.saved(mark.step)):
            # A rank that got through the last vote may be one step ahead.
            if self.saved(mark.step + 1) or is_hopeless():
                return None
            with _turn(self._folder) as is_mine:
                is_due = is_mine and not (self.saved(mark.step) or self.saved(mark.step + 1))
                if is_due and (written := self._write(mark, verify)):
                    return written
        with _draft_in(self._folder) as draft:
            self._loop.add_own_part(mark, found, draft)
        return None

    def _paths(self, step: int) -> list[Path]:
        """With leading zeros, a name is another one for the same step."""
        return [self._folder / self._loop.name_for("0" * n + str(step)) for n in range(3)]

    def _write(self, mark: Mark, verify: Callable[[], None]) -> Path | None:
        with _draft_in(self._folder) as draft:
            try:
                with as_the_only_rank():
                    written = self._loop.save_alone(mark, draft)
            finally:
                use_folder(self._folder)  # later messages must not look in the draft
            verify()
            if flaw := flaw_of(written):
                raise CannotSave(f"one rank alone writes no complete checkpoint: {flaw.text}")
            if self.saved(mark.step):
                return None  # on a file system without locks, another rank was quicker
            # An incomplete checkpoint of this step stays as it is: its writer may still be at work.
            free = [path for path in self._paths(mark.step) if not path.exists()]
            if not free:
                raise CannotSave(f"other checkpoints of step {mark.step} are in the way")
            return _put_in_place(written, free[0])


def remove_drafts(folder: Path) -> None:
    """Those of an earlier run, whose ranks were killed while they wrote."""
    for path in folder.glob(f"{_DRAFTS}*"):
        if path.is_dir():
            _remove_draft(path)
        else:
            path.unlink(missing_ok=True)


def _remove_draft(draft: Path) -> None:
    if not os.path.exists(draft / _KEEP):
        shutil.rmtree(draft, ignore_errors=True)


def _put_in_place(written: Path, target: Path) -> Path:
    """Returns where the checkpoint is. A bucket's mount may be unable to rename, or to copy."""
    with contextlib.suppress(OSError):
        return written.rename(target)
    keep = written.with_name(_KEEP)
    keep.write_text(written.name)
    try:
        if written.is_dir():
            target.mkdir()  # it fails if another survivor is copying
            for file in marker.in_order_of_writing(written):
                copy = target / file.relative_to(written)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        else:
            with written.open("rb") as source, target.open("xb") as file_copy:
                shutil.copyfileobj(source, file_copy)
    except OSError:
        return written
    keep.unlink()
    return target


def _written_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[bool]:
    lock = filelock.FileLock(folder / f"{_DRAFTS}lock")
    try:
        lock.acquire(timeout=0.1)
        is_mine = True
    except filelock.Timeout:
        is_mine = False
    except (OSError, NotImplementedError):
        is_mine = True  # the lock only saves work
    try:
        yield is_mine
    finally:
        if is_mine:  # scripts take each name in this folder for a checkpoint's
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)
        lock.release()


@contextlib.contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    draft = folder / f"{_DRAFTS}{job.rank()}-{os.urandom(4).hex()}"
    draft.mkdir()
    try:
        yield draft
    finally:
        _remove_draft(draft)


@contextlib.contextmanager
def as_the_only_rank() -> Iterator[None]:
    """Other threads see no change. ``save_pretrained`` writes nothing unless it is on rank 0."""
    thread = threading.get_ident()

    def answer(substitute: Callable[[], Any], method: Any, *args: Any, **kwargs: Any) -> Any:
        return substitute() if threading.get_ident() == thread else method(*args, **kwargs)

    substitutes: dict[str, Callable[[], Any]] = {"get_rank": lambda: 0, "barrier": lambda: None}
    substitutes |= {name: functools.partial(_refuse, name) for name in _COLLECTIVES}
    with contextlib.ExitStack() as undo:
        for name, substitute in substitutes.items():
            undo.callback(wrap_method(dist, name, functools.partial(answer, substitute)))
        yield


@contextlib.contextmanager
def on_a_free_stream(device: torch.device) -> Iterator[None]:
    """The training stream may be waiting for a collective that never ends."""
    if device.type != "cuda":
        yield
        return
    # With a priority, it is not one of the pool that NCCL's streams come from by default.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device, priority=-1)):
        yield


def _refuse(name: str) -> None:
    raise CannotSave(f"the save calls torch.distributed.{name}, which needs the other ranks")


def sharding_of(chain: list[nn.Module]) -> str | None:
    """Why one rank does not hold the whole model, if it does not."""
    if any(map(is_engine, chain)):
        return "DeepSpeed's save needs every rank"
    if is_sharded(chain[0]) or any(map(is_distributed_tensor, chain[-1].parameters())):
        return "each rank holds only a shard of the model"
    return None


def why_ranks_differ(chain: list[nn.Module], optimizers: list[Any], voters: Voters) -> str | None:
    """Why one rank's state may not stand for that of all ranks, if it may not."""
    ddp = next((each for each in chain if isinstance(each, DistributedDataParallel)), None)
    if ddp is None or ddp.process_group.size() != voters.size:
        return "the model is not under DDP on all ranks"
    if process_groups.unknown_backends([ddp.process_group]):
        return "this backend does not tell safestep whether a collective has failed"
    if any(hasattr(each, "consolidate_state_dict") for each in optimizers):
        return "each rank holds only a shard of the optimizer"
    if any(is_a(state, "PostLocalSGDState") for _, state in ddp._comm_hooks):
        return "under local SGD each rank has weights of its own"
    ignored = ddp.parameters_to_ignore
    shared = {id(each) for name, each in ddp.module.named_parameters() if name not in ignored}
    trained = (each for optimizer in optimizers for each in parameters_of(optimizer))
    if ignored or any(id(each) not in shared for each in trained):
        return "DDP does not keep all of the state equal on the ranks"
    return None
