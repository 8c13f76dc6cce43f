"""Reads the evidence of this rank, from any thread.

It runs no collective and no tensor operation, and never raises. Nothing is recorded for it while
the job runs: it reads stacks, source text, and what the frameworks keep anyway.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from safestep.diagnostics import quietly
from safestep.runtime import runtime
from safestep.watch import source
from safestep.watch.hangs.evidence import control_flow, replicas
from safestep.watch.hangs.evidence.loops import read_loops, read_signal
from safestep.watch.hangs.evidence.model import Evidence, Place
from safestep.watch.hangs.evidence.origins import read_origins
from safestep.watch.hangs.snapshot import Snapshot
from safestep.watch.source import Line


def with_evidence(
    snapshot: Snapshot, stack: Sequence[tuple[FrameType, int]], doomed: bool
) -> Snapshot:
    """Call it only for a snapshot that may end up in a report.

    ``doomed``: the job is not expected to go on, so the slow and the intrusive may be read too.
    Before Python 3.13, reading a frame's variables keeps their tensors alive.
    """
    # A traceback begins at the frame that handles the error, and not at the script's start.
    if stack and (caller := stack[-1][0].f_back):
        stack = [*stack, *traceback.walk_stack(caller)]
    frames = [frame for frame, _ in stack]
    lines = [Line(frame.f_code.co_filename, n or 0, frame.f_code.co_name) for frame, n in stack]
    found: dict[str, Any] = {}
    buffers: list[tuple[str, str]] = []
    # Each part stands alone, so that a framework's change costs only the advice that needs it.
    with _attempt():
        found["framework_line"] = source.framework_line(lines)
    if (step := runtime.status.zero_loss_step) is not None:
        found["gave_zero_loss"] = snapshot.step in (step, step + 1)
    if doomed or snapshot.ending:
        with _attempt():
            found["signal"] = read_signal(frames)
        with _attempt():
            found["loops"] = read_loops(frames)
    if doomed:
        with _attempt():
            found["places"] = tuple(_places(frames, lines))
        with _attempt():
            models = replicas.find_wrapped_models()
            buffers = [
                (name, str(buffer.dtype).removeprefix("torch."))
                for each in models
                for name, buffer in replicas.buffers_of(each).items()
            ]
            found["replicas"] = tuple(
                sorted(replicas.read_replica(each, snapshot.rank) for each in models)
            )
    with _attempt():
        found["origins"] = tuple(read_origins(snapshot, lines, buffers, doomed))
    return snapshot._replace(evidence=Evidence(**found))


@contextlib.contextmanager
def _attempt() -> Iterator[None]:
    with quietly():
        try:
            yield
        except RuntimeError as error:
            # A main thread that is not blocked may change a dict that is being read.
            if "during iteration" not in str(error):
                raise


def _places(frames: Sequence[FrameType], lines: Sequence[Line]) -> Iterator[Place]:
    script = list(zip(frames, source.without_bootstrap(lines) if lines else (), strict=False))
    for frame, line in reversed(script):
        if not source.is_plumbing(line.file):
            yield control_flow.place_of(line, frame.f_locals)
