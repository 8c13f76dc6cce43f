"""For pytest: skips what this machine cannot run or has no time for, and prints a table."""

import re
import time
from collections import Counter, defaultdict

import pytest

from benchmarks.figures import print_head, print_row

_MISSING = re.compile(
    r"No (?:module named '|package metadata was found for )"
    r"(accelerate|deepspeed|lightning|pytorch_lightning|transformers|trl|peft|matplotlib)\b(?!\.)"
)
_STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--minutes", type=float, help="start no test after this")


def pytest_collection():
    from tests.harness.ranks import start_fork_server

    start_fork_server()  # it imports the frameworks while pytest does


def pytest_runtest_setup(item):
    if time.monotonic() - _STARTED > 60 * item.config.getoption("minutes"):
        pytest.skip("the time was up: raise --minutes")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skipped_if_a_framework_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skipped_if_a_framework_is_missing((yield))


def _skipped_if_a_framework_is_missing(report):
    if report.failed and (missing := _MISSING.search(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"{missing[1]} is not installed")
    return report


def pytest_terminal_summary(terminalreporter):
    counts, reasons = defaultdict(Counter), defaultdict(set)
    for outcome in ("passed", "failed", "error", "skipped"):
        for report in terminalreporter.stats.get(outcome, ()):
            counts[report.fspath][outcome] += 1
            if outcome == "skipped":
                reasons[report.fspath].add(report.longrepr[2].removeprefix("Skipped: "))
    print_head("Tests", "Passed", "Failed", "Not run", "Why not")
    for file, count in sorted(counts.items()):
        numbers = count["passed"], count["failed"] + count["error"], count["skipped"]
        print_row(file, *map(str, numbers), "; ".join(sorted(reasons[file])))
