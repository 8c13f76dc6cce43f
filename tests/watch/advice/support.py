"""Runs a scene as it hangs, and again with the advice applied."""

import re

from safestep.watch.advice.causes import NO_CAUSE
from tests.watch.support import incidents, reports, run_watched


class Hang:
    def __init__(self, report, suspects):
        self.report, self.suspects = report, suspects
        lines = report.splitlines()[1:]
        table = re.compile(r"  (ranks? [\d, -]+  |    in |Ending the job)")
        self.advice = " ".join(line.strip() for line in lines if not table.match(line))

    def row(self, ranks):
        """With the framework's line below it."""
        (found,) = re.findall(rf"^  {ranks}  .*\n(?:      in .*\n)?", self.report, re.MULTILINE)
        return found

    @property
    def names_no_cause(self):
        return self.advice.endswith(NO_CAUSE)

    @property
    def allows_for_a_lone_collective(self):
        return self.advice.endswith("the collective in its row. Call it on all ranks.")

    def __repr__(self):
        return self.report


def hang(scene, *args, cwd, **options):
    folder = cwd / "hangs"
    folder.mkdir()
    job = run_watched(scene, *args, cwd=folder, deadline_s=120, **options)
    assert any(job.exit_codes), job.output
    verdicts = [each for each in reports(job.output) if re.search("deadlock|gone", each)]
    assert len(verdicts) == 1, job.output
    print(verdicts[0])
    (incident,) = [each for each in incidents(folder) if each["kind"] == "hang"]
    return Hang(verdicts[0], incident["ranks"])


def finishes(scene, *args, cwd, **options):
    """What the ranks return."""
    job = run_watched(scene, *args, cwd=cwd, deadline_s=120, **options)
    assert not any(job.exit_codes), job.output
    assert not [each for each in incidents(cwd) if each["kind"] == "hang"]
    return job.results
