"""One job whose guard is switched from step to step, so that all variants share its luck."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter

import torch

from benchmarks import workloads
from benchmarks.figures import print_head, print_row, with_interval
from benchmarks.stopwatch import IDLE, PARTS, REST, Stopwatch
from safestep.runtime import runtime
from tests.harness import run_ranks

VARIANTS = ("off", "off again", "safestep", "hand-written")
ROUNDS = {"small": 30, "distilgpt2": 12}
WARM_UP_STEPS = 8
# Another checkout is measured by its own copy of this file, since a stopwatch knows private names.
_IN_CHECKOUT = """
import json, pathlib, sys
from benchmarks.one_job import measure
_, own = measure(*json.loads(sys.argv[1]))
pathlib.Path(sys.argv[2]).write_text(json.dumps(own["safestep"]))
"""


def on_rank(front, model, order, device, is_busy):
    clock = time.process_time if is_busy else time.perf_counter
    stopwatch = Stopwatch(time.thread_time if is_busy else time.perf_counter)
    guard = workloads.hand_written_guard
    stopwatch.watch_safestep()
    workloads.start("safestep", device)
    # Its steps come so much more rarely, and must not each pay for a look at the memory.
    runtime.timing.memory_poll_s *= len(VARIANTS)
    times, started = [], clock()

    def step_ended():
        nonlocal started
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((clock() - started, stopwatch.take()))
        variant = order[len(times) % len(order)]
        stopwatch.bypasses_safestep = variant != "safestep"
        is_by_hand = variant == "hand-written"
        workloads.hand_written_guard = stopwatch.timed(guard) if is_by_hand else lambda *_: None
        started = clock()

    workloads.WORKLOADS[front]("hand-written", model, len(order), device, step_ended)
    return times


def measure(front, model, rounds, device, is_busy):
    """For each variant and round: the step's seconds, and those of its guard's code, by part."""
    dice, order = random.Random(0), ["safestep"] * WARM_UP_STEPS
    for _ in range(rounds):
        order += dice.sample(VARIANTS, len(VARIANTS))
    ranks = run_ranks(on_rank, front, model, order, device, is_busy, backend=None, deadline_s=3600)
    steps, own = ({variant: [] for variant in VARIANTS} for _ in range(2))
    for variant, *timings in list(zip(order, *ranks, strict=True))[WARM_UP_STEPS:]:
        steps[variant].append(statistics.mean(seconds for seconds, _ in timings))
        # The rank that comes to a collective first also waits there for the other.
        own[variant].append(min((parts for _, parts in timings), key=Counter.total))
    return steps, own


def measure_in(checkout, *args):
    """For each round, the seconds of that checkout's safestep, by part."""
    with tempfile.NamedTemporaryFile("r") as result:
        command = sys.executable, "-c", _IN_CHECKOUT, json.dumps(args), result.name
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        subprocess.run(command, cwd=checkout, env=environment, check=True)
        return list(map(Counter, json.load(result)))


def report(cases, device, effort, is_busy, other_checkout=None):
    guards, profiles, idle, other_profiles = VARIANTS[2:], {}, {}, {}
    own_code = (f"own code: {name}" for name in guards)
    print_head("framework", "step", *own_code, *(f"step: {name}" for name in VARIANTS[1:]))
    for front, model in cases:
        rounds = max(2, round(effort * ROUNDS[model]))
        steps, own = measure(front, model, rounds, device, is_busy)
        step = statistics.median(steps["off"])
        added = (
            [theirs / base - 1 for theirs, base in zip(steps[name], steps["off"], strict=True)]
            for name in VARIANTS[1:]
        )
        totals = (
            statistics.median(each.total() - each[IDLE] for each in own[name]) for name in guards
        )
        print_row(
            case := workloads.case_name(front, model),
            f"{1000 * step:.0f} ms",
            *(f"{1000 * seconds:.2f} ms, {seconds / step:.2%}" for seconds in totals),
            *(with_interval(shares, statistics.median) for shares in added),
        )
        profiles[case], idle[case] = own["safestep"], [each[IDLE] for each in own["off"]]
        if other_checkout:
            other_profiles[case] = measure_in(other_checkout, front, model, rounds, device, is_busy)
    print_head("safestep's own code", *PARTS, f"of all that, {IDLE}")
    for case, profile in profiles.items():
        medians = [statistics.median(each[part] for each in profile) for part in PARTS]
        medians.append(statistics.median(idle[case]))
        print_row(case, *(f"{1e6 * seconds:.0f} µs" for seconds in medians))
    if other_profiles:
        _compare(profiles, other_profiles, other_checkout.name)


def _compare(profiles, other_profiles, name):
    columns = f"in {name}", "ratio"
    print_head("framework", "bookkeeping", *columns, "own code", *columns)
    for case in profiles:
        cells = []
        for seconds_of in (lambda parts: parts[REST], Counter.total):
            ours, theirs = (
                statistics.median(map(seconds_of, each[case]))
                for each in (profiles, other_profiles)
            )
            cells += f"{1e6 * ours:.0f} µs", f"{1e6 * theirs:.0f} µs", f"{ours / theirs:.2f}"
        print_row(case, *cells)
