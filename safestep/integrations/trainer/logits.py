"""With ``compute_metrics``, Trainer keeps every logit of the evaluation set. This says so early."""

from __future__ import annotations

import os
from collections.abc import Sized
from typing import Any

import torch

from safestep.diagnostics import quietly
from safestep.events import Event, Show, emit, notices
from safestep.health.memory_limits import least_room
from safestep.step.batches import is_readable
from safestep.text import describe_bytes
from safestep.trees import value_in

KEEP_LESS = (
    "Pass preprocess_logits_for_metrics to keep only what the metric needs, "
    "such as logits.argmax(-1)."
)
# Trainer keeps float32, and joins each batch to the earlier ones in a new tensor.
_BYTES_PER_LOGIT, _COPIES = 4, 2
_LEAST_BYTES_TOLD = 512 * 2**20


def keeps_logits(trainer: Any) -> bool:
    options = ("prediction_loss_only", "batch_eval_metrics", "predict_with_generate")
    return (
        trainer.compute_metrics is not None
        and trainer.preprocess_logits_for_metrics is None
        and not any(getattr(trainer.args, name, False) for name in options)
    )


def tell_of_kept_logits(trainer: Any, batch: Any) -> None:
    """Call it before the first forward pass. Its batch stands for the evaluation's rows.

    Loading one of those would run the dataset's code, which may draw random numbers.
    """
    with quietly():
        labels, rows = value_in(batch, "labels"), _most_rows(trainer.eval_dataset)
        config = getattr(trainer.model, "config", None)
        words = getattr(getattr(config, "text_config", None) or config, "vocab_size", None)
        has_head = any(
            getattr(each, "out_features", None) == words for each in trainer.model.modules()
        )
        if not (type(words) is int and has_head and is_readable(labels) and labels.dim() == 2):
            return
        size = rows * labels.shape[1] * words * _BYTES_PER_LOGIT
        text = (
            f"for compute_metrics, an evaluation keeps about {describe_bytes(size)} of logits on "
            f"each rank ({rows:,} rows x {labels.shape[1]:,} tokens x {words:,} scores)"
        )
        if lack := _lack_of_room(trainer.args, size):
            incident = {"kind": "memory", "cause": notices.KEPT_LOGITS, "bytes": size}
            text = f"{text}, and needs twice that to join them. {lack}\n  {KEEP_LESS}"
            emit(Event(text, notices.KEPT_LOGITS, incident=incident))
        elif size >= _LEAST_BYTES_TOLD:
            emit(Event(f"{text}.\n  {KEEP_LESS}", notices.KEPT_LOGITS, show=Show.INFO))


def _most_rows(datasets: Any) -> int:
    """Several sets are evaluated one after another."""
    sets = datasets.values() if isinstance(datasets, dict) else [datasets]
    try:
        return max((len(each) for each in sets if isinstance(each, Sized)), default=0)
    except (TypeError, NotImplementedError):  # as Trainer allows of an iterable one
        return 0


def _lack_of_room(arguments: Any, size: int) -> str:
    if arguments.device.type == "cuda" and arguments.eval_accumulation_steps is None:
        total = torch.cuda.get_device_properties(arguments.device).total_memory
        if _COPIES * size > (free := total - torch.cuda.memory_allocated(arguments.device)):
            return f"The GPU has {describe_bytes(free)} free."
    room = least_room()
    ranks = 1 if room.is_per_process else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if _COPIES * size * ranks <= room.bytes_left:
        return ""
    for_whom = f" for {ranks} ranks" if ranks > 1 else ""
    return f"Of {room.name}, {describe_bytes(max(room.bytes_left, 0))} are left{for_whom}."
