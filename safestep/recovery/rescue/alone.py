"""Lets one thread run a framework's save as if it were rank 0, and no other rank were needed."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from safestep.patches import wrap_method
from safestep.recovery.rescue.last_step import CannotSave

_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather"),
    *("scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "send", "recv"),
)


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
