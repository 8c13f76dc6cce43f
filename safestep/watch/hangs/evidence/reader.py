"""Reads the evidence of this rank, from any thread. It never raises or touches the device."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType

from safestep.diagnostics import quietly
from safestep.watch.hangs.evidence.model import Evidence
from safestep.watch.hangs.snapshot import Snapshot
from safestep.watch.source import Line, framework_line


def with_evidence(
    snapshot: Snapshot, stack: Sequence[tuple[FrameType, int]], doomed: bool
) -> Snapshot:
    """Call it only for a snapshot that may end up in a report.

    ``doomed``: the job is not expected to go on, so the frames of the script may be read too.
    """
    with quietly():
        lines = [Line(frame.f_code.co_filename, n, frame.f_code.co_name) for frame, n in stack]
        return snapshot._replace(evidence=Evidence(framework_line(lines)))
    return snapshot
