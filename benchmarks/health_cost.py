"""The share of a distilgpt2 step that goes to the health checks and to following samples.

Checkups are rare and dear, so a median would hide them. They are timed apart, and spread over the
steps between two of them. The clock is the training thread's CPU time, which a busy machine hardly
changes. It leaves out gloo's threads, in the step as in the checks.
"""

import statistics
import time

from benchmarks import workloads
from benchmarks.figures import print_head, print_row
from benchmarks.stopwatch import Stopwatch
from safestep.health.monitor import FIRST_CHECKUP, LONGEST_GAP, Monitor
from safestep.samples import patches as loader_patches
from safestep.step.evidence import Loss
from safestep.step.vote import Vote
from tests.harness import run_ranks

HEALTH, SAMPLES = "health checks", "following samples"
CHECKUPS = [FIRST_CHECKUP * 2**n for n in range(6)]
STEPS = CHECKUPS[2] + 1


def on_rank(device):
    """For each step: its seconds, and those of each part."""
    stopwatch = Stopwatch(time.thread_time)
    # In a healthy run, only a checkup compares reports. Most of Loss() is the vote's own work.
    for owner, name in [
        (Monitor, "after_vote"),
        (Vote, "compare_reports"),
        (Loss, "__init__"),
    ]:
        setattr(owner, name, stopwatch.timed(getattr(owner, name), HEALTH))

    def around(wrapper):
        return stopwatch.timed(
            lambda inner, *rest: wrapper(stopwatch.timed(inner, None), *rest), SAMPLES
        )

    for each in loader_patches._PATCHES:
        each.wrapper = around(each.wrapper)
    steps, started = [], time.thread_time()

    def step_ended():
        nonlocal started
        steps.append((time.thread_time() - started, stopwatch.take()))
        started = time.thread_time()

    workloads.start("safestep", device)
    workloads.trainer("safestep", "distilgpt2", STEPS, device, step_ended)
    return steps


def report(device):
    steps = run_ranks(on_rank, device, backend=None, deadline_s=3600)[0]
    ordinary = [each for number, each in enumerate(steps, 1) if number not in (1, *CHECKUPS)]
    step = statistics.median(seconds for seconds, _ in ordinary)
    health, samples = (
        statistics.mean(parts[p] for _, parts in ordinary) for p in (HEALTH, SAMPLES)
    )
    first, *checkups = (steps[number - 1][1][HEALTH] for number in (1, *CHECKUPS[:3]))
    # The last one includes a reading of the losses, as every later one does.
    early = first + sum(checkups) + checkups[-1] * len(CHECKUPS[3:])
    print_head("step", HEALTH, SAMPLES, "first update", "checkup", "first 256 steps", "later")
    print_row(
        f"{1000 * step:.0f} ms",
        *(f"{1000 * seconds:.2f} ms" for seconds in (health, samples)),
        *(f"{1000 * seconds:.0f} ms" for seconds in (first, checkups[-1])),
        *(
            f"{(health + samples + rare / LONGEST_GAP) / step:.2%}"
            for rare in (early, checkups[-1])
        ),
    )
