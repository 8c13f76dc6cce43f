"""The report as one HTML page, with no script and nothing to fetch. It needs the extra ``html``."""

from __future__ import annotations

from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from safestep import __version__
from safestep.cli.runs import groups, plots, words
from safestep.cli.runs.costs import time_spent
from safestep.cli.runs.verdict import summarize
from safestep.cli.runs.view import Job, RunView
from safestep.text import describe_seconds, printable

_MOST_JOBS, _MOST_RUNS, _MOST_EXAMPLES, _MOST_ROWS, _LONGEST_TEXT = 5, 5, 5, 100, 5000


def render(jobs: list[Job]) -> str:
    """``jobs`` has the latest first."""
    environment = jinja2.Environment(
        autoescape=True, finalize=_as_text, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"clock": words.clock, "duration": describe_seconds}
    environment.filters |= {"message": words.message_of, "state": words.tell_state}
    source = (resources.files("safestep.cli.runs") / "page.html").read_text(encoding="utf-8")
    others = [run for job in jobs[_MOST_JOBS:] for run in job.runs[-1:]]
    return environment.from_string(source).render(
        jobs=list(map(_job, jobs[:_MOST_JOBS])), others=others[:_MOST_ROWS], version=__version__
    )


def _as_text(value: Any) -> Any:
    """Browsers too obey some control characters, and a lone surrogate cannot be encoded."""
    if isinstance(value, Markup):
        return value
    text = "-" if value is None else str(value)
    return printable(text[:_LONGEST_TEXT]) + "..." * (len(text) > _LONGEST_TEXT)


def _job(job: Job) -> dict[str, Any]:
    summary, plot = summarize(job), plots.draw(job)
    spent, record = time_spent(job, summary.losses), job.runs[-1].record
    return {
        "summary": summary,
        "plot": plot and Markup(plot),
        "models": plots.models_of(job),
        "spent": spent,
        "total_s": sum(cost.seconds for cost in spent),
        "history": groups.history_rows(job)[-_MOST_ROWS:],
        "guarded": record.guarded if record else [],
        "unguarded": record.unguarded if record else [],
        "runs": list(map(_run, job.runs[::-1][:_MOST_RUNS])),
    }


def _run(run: RunView) -> dict[str, Any]:
    return {
        "name": run.name,
        "failure": run.log.first_failure,
        "places": groups.places_at_failure(run),
        "groups": groups.incident_groups(run, _MOST_EXAMPLES),
        "notes": groups.notes_on(run),
    }
