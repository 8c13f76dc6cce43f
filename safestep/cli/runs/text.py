"""The report as text for a terminal."""

from __future__ import annotations

from safestep.cli.output import Screen
from safestep.cli.runs.groups import history_rows, incident_groups, notes_on, places_at_failure
from safestep.cli.runs.verdict import summarize
from safestep.cli.runs.view import Job, RunView
from safestep.cli.runs.words import STYLES, clock, message_of, report_command, tell_state
from safestep.events.run_log import Entry
from safestep.text import one_line

_MOST_JOBS, _MOST_RUNS, _MOST_FAILURES = 5, 3, 5
# For each group of incidents: in a log_dir, and in a run whose folder was named.
_FEW_EXAMPLES, _MANY_EXAMPLES = 3, 50


def show_report(jobs: list[Job], is_one_run: bool) -> None:
    """``jobs`` has the latest first."""
    screen = Screen()
    for job in jobs[:_MOST_JOBS]:
        if job is not jobs[0]:
            screen.say()
        summary = summarize(job)
        screen.say(one_line(summary.headline), STYLES.get(summary.state, "bold"))
        screen.table(summary.lines, has_heading=False, indent=2)
        if job.history is not None:
            heading = "Run", "From step", "End", "Steps lost"
            screen.say()
            screen.table([heading, *history_rows(job)], has_heading=True, indent=2)
        for run in job.runs[::-1][:_MOST_RUNS]:
            if run.log.incidents or run.log.first_failure or notes_on(run):
                screen.say()
                screen.say(f"In run {one_line(run.name)}", "bold", indent=2)
                _tell_run(screen, run, _MANY_EXAMPLES if is_one_run else _FEW_EXAMPLES)
    if len(jobs) > 1:
        _list_runs(screen, sorted((run for job in jobs for run in job.runs), key=lambda r: r.name))
    screen.show()


def _tell_run(screen: Screen, run: RunView, most_examples: int) -> None:
    log = run.log
    if log.first_failure is not None:
        screen.say("First failure", "red", indent=4)
        _quote(screen, log.first_failure)
    # The other failures are among the incidents.
    later = [failure for failure in log.later_failures if failure.kind == "failure"]
    for failure in later[:_MOST_FAILURES]:
        screen.say("Also: " + message_of(failure).partition("\n")[0], indent=4)
    if places := places_at_failure(run):
        screen.table([("Ranks", "State", "Step", "Line"), *places], has_heading=True, indent=4)
    for group in incident_groups(run, most_examples):
        screen.say(one_line(group.title), "yellow", indent=4)
        for entry in group.examples:
            if group.left_out and entry is group.examples[-1]:
                how = report_command(run) + " --json" * (most_examples == _MANY_EXAMPLES)
                screen.say(one_line(f"... {group.left_out:,} more: {how}"), "dim", indent=6)
            _quote(screen, entry)
    for note in notes_on(run):
        screen.say(one_line(note), indent=4)


def _quote(screen: Screen, entry: Entry) -> None:
    first, _, rest = message_of(entry).partition("\n")
    screen.say(f"{clock(entry.time)}  {first}", indent=6)
    if rest:
        screen.say(rest, indent=6)


def _list_runs(screen: Screen, runs: list[RunView]) -> None:
    rows: list[tuple[object, ...]] = [
        ("Started (UTC), id", "Job", "Ranks", "Incidents", "End", "Script")
    ]
    for run in runs:
        log = run.log
        cells = log.job_id, log.world_size, len(log.incidents), tell_state(run), log.script
        rows.append((run.name, *cells))
    screen.say()
    screen.table(rows, has_heading=True)
    screen.say(f"\nFor one run, name its folder: {one_line(report_command(runs[-1]))}")
