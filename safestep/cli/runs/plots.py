"""Draws a job's loss and gradient norm as SVG. No text of the user's goes into the drawing."""

from __future__ import annotations

import io
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from safestep.cli.runs.checkpoint import saves_of
from safestep.cli.runs.costs import rollbacks_of
from safestep.cli.runs.view import FAILED, STOPPED, Job, skipped_steps
from safestep.events.progress import LOSS, NORM

# Each kind of mark has a row under the curves: its colour and its marker.
_MARKS = {
    "save": ("#1a7f37", "^"),
    "skip": ("#bf8700", "|"),
    "rollback": ("#8250df", "<"),
    "restart": ("#57606a", ">"),
    "stop": ("#57606a", "s"),
    "failure": ("#cf222e", "X"),
}
# Of these, up to _MOST_LINES are also drawn across the curves.
_ACROSS, _MOST_LINES = ("rollback", "restart", "stop", "failure"), 30
# Marks of one kind that are closer than this share of the width are drawn as one.
_RESOLUTION = 1 / 400
# A curve gets a logarithmic axis if its values differ by this factor.
_LOG_FROM = 50
# So many times the usual distance between two points is a gap in a curve.
_GAP_FACTOR = 8
_COLOURS = ("#0969da", "#bc4c00", "#1b7c83", "#bf3989")
_STYLE: Any = {"svg.fonttype": "none", "font.size": 10, "axes.spines.top": False}
_STYLE |= {"axes.spines.right": False, "axes.edgecolor": "#8c959f"}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])

_Points = list[tuple[float, float, float]]


def models_of(job: Job) -> dict[str, str]:
    """The colour of each model's curves."""
    curves = (curve for run in job.runs if run.record for curve in run.record.curves)
    names = dict.fromkeys(curve.model for curve in curves if curve.points)
    return dict(zip(names, _COLOURS, strict=False))


def draw(job: Job) -> str | None:
    curves = {name: found for name in (LOSS, NORM) if (found := list(_curves(job, name)))}
    marks = {kind: steps for kind, steps in _marks(job).items() if steps}
    if not curves and not marks:
        return None
    heights = [2.1] * len(curves) + [0.25 + 0.22 * len(marks)] * bool(marks)
    with matplotlib.style.context(_STYLE, after_reset=True):
        figure = Figure(figsize=(9.6, 0.5 + sum(heights)), layout="constrained")
        grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
        for axes, (name, lines) in zip(grid[:, 0], curves.items(), strict=False):
            _draw_curves(axes, name, lines)
            _draw_across(axes, job, marks)
        if marks:
            _draw_marks(grid[-1, 0], marks)
        grid[-1, 0].set_xlabel("step")
        grid[-1, 0].xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
        grid[-1, 0].xaxis.set_major_formatter("{x:,.0f}")
        figure.align_ylabels()
        figure.savefig(text := io.StringIO(), format="svg", metadata=_NO_METADATA)
    return "<svg" + text.getvalue().partition("<svg")[2]


def _curves(job: Job, name: str) -> Iterator[tuple[str, _Points, bool]]:
    """Stretches of rising steps, with their colour and whether a rollback has undone them."""
    colours = models_of(job)
    for run in job.runs:
        undone = [list(map(run.job_step, pair)) for pair in rollbacks_of(run)]
        for curve in run.record.curves if run.record else ():
            if curve.name != name or curve.model not in colours:
                continue
            points = [(step + (run.step_offset or 0), *values) for step, *values in curve.points]
            for stretch, is_undone in _stretches(points, undone):
                yield colours[curve.model], stretch, is_undone


def _stretches(points: list[Any], rollbacks: list[Any]) -> Iterator[tuple[_Points, bool]]:
    """A line ends where the steps go back, and where a rollback has left some out."""
    gaps = [later[0] - point[0] for point, later in itertools.pairwise(points)]
    longest, start = _GAP_FACTOR * statistics.median(gaps or [1]), 0
    for end, gap in enumerate([*gaps, math.inf], start=1):
        if 0 < gap <= longest:
            continue
        stretch, start = points[start:end], end
        # Steps also go back when a process trains a second model.
        targets = [to for left, to in rollbacks if gap <= 0 and to < points[end][0] <= left]
        kept = [point for point in stretch if point[0] <= max(targets, default=math.inf)]
        yield kept, False
        if targets:
            yield stretch[max(0, len(kept) - 1) :], True


def _marks(job: Job) -> dict[str, list[int]]:
    marks: dict[str, list[Any]] = {kind: [] for kind in _MARKS}
    for run in job.runs:
        marks["save"] += {saved.step for saved in saves_of(run)}
        marks["skip"] += map(run.job_step, skipped_steps(run.log))
        marks["rollback"] += [run.job_step(left) for left, _ in rollbacks_of(run)]
        marks["restart"].append(run.steps_before or None)
        if kind := {FAILED: "failure", STOPPED: "stop"}.get(run.state):
            marks[kind].append(run.job_step(run.end.step))
    return {kind: [step for step in steps if step is not None] for kind, steps in marks.items()}


def _draw_curves(axes: Any, name: str, lines: list[tuple[str, _Points, bool]]) -> None:
    for colour, points, is_undone in (line for line in lines if line[1]):
        steps, means, highest = zip(*points, strict=True)
        colour = _MARKS["rollback"][0] if is_undone else colour
        axes.plot(steps, means, color=colour, linewidth=1.1, marker="." * (len(points) == 1))
        if means != highest:
            axes.fill_between(steps, means, highest, color=colour, alpha=0.2, linewidth=0)
    values = [value for _, points, _ in lines for point in points for value in point[1:]]
    if values and 0 < min(values) * _LOG_FROM < max(values):
        axes.set_yscale("log")
    axes.set_ylabel(name)
    axes.grid(axis="y", color="#eaeef2")


def _draw_across(axes: Any, job: Job, marks: dict[str, list[int]]) -> None:
    for kind in _ACROSS:
        for step in marks.get(kind, [])[-_MOST_LINES:]:
            axes.axvline(step, color=_MARKS[kind][0], linewidth=0.8, linestyle=":")
    undone = [list(map(run.job_step, pair)) for run in job.runs for pair in rollbacks_of(run)]
    for left, target in undone[-_MOST_LINES:]:
        axes.axvspan(target, left, color=_MARKS["rollback"][0], alpha=0.07, linewidth=0)


def _draw_marks(axes: Any, marks: dict[str, list[int]]) -> None:
    every = [step for steps in marks.values() for step in steps]
    gap = max(1, math.floor((max(every) - min(every)) * _RESOLUTION))
    for row, (kind, steps) in enumerate(marks.items()):
        apart = list({step // gap: step for step in steps}.values())
        colour, marker = _MARKS[kind]
        axes.plot(apart, [row] * len(apart), marker, color=colour, gid=f"marks-{kind}")
    axes.set_yticks(range(len(marks)), [f"{kind} ({len(marks[kind]):,})" for kind in marks])
    axes.set_ylim(len(marks) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
