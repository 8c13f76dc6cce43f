"""What Trainer, Lightning and generate() know, and whether this rank is acting on a signal."""

from __future__ import annotations

import signal
import zlib
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from safestep.watch import frameworks
from safestep.watch.hangs.evidence.model import Loops, Monitor


def read_loops(frames: Sequence[FrameType]) -> Loops:
    loops = Loops(generates_alone=_local(frames, *frameworks.DECODING_LOOPS) is False)
    if (trainer := _local(frames, frameworks.TRAINER_RUN)) is not None:
        loops = loops._replace(trainer_step=trainer.state.global_step)
    if (trainer := _local(frames, *frameworks.LIGHTNING_RUNS)) is not None:
        train = trainer.fit_loop.epoch_loop
        evaluations = [train.val_loop, trainer.validate_loop, trainer.test_loop]
        results = [each for loop in (train, *evaluations) for each in list(loop._results.values())]
        synced = sorted({each.meta.name for each in results if _is_synced(each)})
        evaluated = sum(loop.batch_progress.total.ready for loop in evaluations)
        loops = loops._replace(
            epoch=trainer.current_epoch,
            batches=(train.batch_progress.total.ready, evaluated),
            monitors=tuple(_monitors(trainer, results)),
            synced_keys=tuple(synced),
        )
    return loops


def read_signal(frames: Sequence[FrameType]) -> str:
    if number := _signal_being_handled(frames):
        return number.name
    trainer = _local(frames, *frameworks.LIGHTNING_RUNS)
    if trainer is not None and trainer.received_sigterm:
        return "SIGTERM"
    saves = any(frameworks.is_frame(frame, *frameworks.JIT_CHECKPOINT) for frame in frames)
    return "SIGTERM" if saves else ""


def _signal_being_handled(frames: Sequence[FrameType]) -> signal.Signals | None:
    handled = [number for number in signal.Signals if callable(signal.getsignal(number))]
    # By id, since code that torch.compile has made may hold constants that cannot be hashed.
    codes = {id(_code_of(signal.getsignal(number))) for number in handled}
    for frame in frames:
        if id(frame.f_code) in codes:
            # The script may call the same function itself. Python passes a number and a frame.
            values = list(frame.f_locals.values())
            values += [each for value in values if type(value) is tuple for each in value]
            if any(type(value) is FrameType for value in values):
                numbers = (value for value in values if type(value) is int and value in handled)
                return next(map(signal.Signals, numbers), None)
    return None


def _code_of(handler: Any) -> Any:
    function = getattr(handler, "func", handler)  # functools.partial
    return getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)


def _monitors(trainer: Any, results: Sequence[Any]) -> Iterator[Monitor]:
    for callback in trainer.checkpoint_callbacks:
        if hasattr(callback, "best_k_models") and (name := callback.monitor):
            logged = [
                each
                for each in results
                if name in (each.meta.name, f"{each.meta.name}_epoch", f"{each.meta.name}_step")
            ]
            # Not trainer.callback_metrics: that property reduces across the ranks.
            is_logged = bool(logged) or name in trainer._logger_connector._callback_metrics
            # The scores may be on the device. The paths that they picked are not.
            ranking = sorted(callback.best_k_models), callback.kth_best_model_path
            is_local = any(each.is_tensor and not _is_synced(each) for each in logged)
            yield Monitor(name, is_logged, is_local, zlib.crc32(repr(ranking).encode()))


def _is_synced(result: Any) -> bool:
    return result.meta.sync.should and not result.meta.sync.rank_zero_only


def _local(frames: Sequence[FrameType], *places: tuple[str, str, str]) -> Any:
    for frame in frames:
        for path, function, name in places:
            if frameworks.is_frame(frame, path, function):
                return frame.f_locals.get(name)
    return None
