"""Warnings before a save: the disk has no room for it, or its weights are empty."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from safestep import job
from safestep.checkpoints.marker import files_in
from safestep.events import Event, emit
from safestep.events.notices import EMPTY_WEIGHTS, NO_ROOM
from safestep.text import describe_bytes
from safestep.trees import has_type, leaves_of, value_in

_MOST_NODES = 2**18


def shortfall(path: Path, size: int) -> tuple[int, int] | None:
    """The further bytes that a save of ``size`` needs and those that are free, if too few."""
    try:
        if path.is_char_device() or path.is_fifo():
            return None
        disk = shutil.disk_usage(next(place for place in path.parents if place.exists()))
        needed = size - size_of(path)
    except (OSError, StopIteration):
        return None
    # A bucket that is mounted as a folder may report no size at all.
    return (needed, disk.free) if disk.total and needed > disk.free else None


def warn_if_no_room(path: Path, size: int) -> None:
    if sizes := shortfall(path, size):
        needed, free = map(describe_bytes, sizes)
        emit(
            Event(
                f"the save to {path} needs about {needed}, and its disk on "
                f"{job.identity()['host']} has {free} free. "
                "Make room now, or it is likely to fail.",
                NO_ROOM,
            )
        )


def size_of(path: Path) -> int:
    files = files_in(path) if path.is_dir() else [path]
    return sum(file.lstat().st_size for file in files if file.exists())


def bytes_in(saved: Any) -> int:
    """On this rank. Tied weights count once."""
    sizes: dict[int, int] = {}
    for _, tensor in _tensors_in(saved):
        local = getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))
        if type(local) in (Tensor, nn.Parameter) and not local.is_meta:
            with contextlib.suppress(RuntimeError):  # a layout with no storage of its own
                sizes[local.data_ptr()] = min(local.nbytes, local.untyped_storage().size())
    return sum(sizes.values())


def warn_of_placeholders(saved: Any, where: Callable[[], str]) -> None:
    """Outside a gather, a ZeRO-3 parameter is an empty tensor, and saves as one with no error."""
    zero = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    has_partitioned = getattr(getattr(zero, "Init", None), "param_id", 0) > 0
    # DeepSpeed's own checkpoints hold placeholders by design, and the weights elsewhere.
    if (
        not has_partitioned
        or not has_type(saved, dict)
        or value_in(saved, "ds_version") is not None
    ):
        return
    weights = [
        (name, each) for name, each in _tensors_in(saved) if name.endswith(("weight", "bias"))
    ]
    empty = [name for name, each in weights if not each.is_nested and each.shape == (0,)]
    if empty:
        emit(
            Event(
                f"{len(empty)} of the {len(weights)} weights being saved to {where()} are empty, "
                f"such as {empty[0]}. Under ZeRO-3 a parameter is a placeholder until it is "
                "gathered.\n  On every rank, call trainer.save_model() or "
                "engine.save_16bit_model() with stage3_gather_16bit_weights_on_model_save set, "
                "or save within "
                "deepspeed.zero.GatheredParameters.",
                EMPTY_WEIGHTS,
            )
        )


def _tensors_in(saved: Any) -> Iterator[tuple[str, Tensor]]:
    for _, key, value, _ in leaves_of(saved, _MOST_NODES):
        parts = [(key, value)]
        if has_type(value, nn.Module):  # frozen weights are left out of an adapter's checkpoint
            parts = [(name, each) for name, each in value.named_parameters() if each.requires_grad]
        for name, each in parts:
            if has_type(each, Tensor) and not nn.parameter.is_lazy(each):
                yield name, each
