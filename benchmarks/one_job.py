"""One job whose guard is switched from step to step, so that all variants share its luck."""

import random
import statistics
import time
from collections import Counter

import torch

from benchmarks import workloads
from benchmarks.figures import print_head, print_row, with_interval
from benchmarks.stopwatch import PARTS, Stopwatch
from tests.harness import run_ranks

VARIANTS = ("off", "off again", "safestep", "hand-written")
ROUNDS = {"small": 30, "distilgpt2": 12}
WARM_UP_STEPS = 8


def on_rank(front, model, order, device, is_busy):
    clock = time.process_time if is_busy else time.perf_counter
    stopwatch = Stopwatch(time.thread_time if is_busy else time.perf_counter)
    guard = workloads.hand_written_guard
    stopwatch.watch_safestep()
    workloads.start("safestep", device)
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


def report(cases, device, effort, is_busy):
    guards, profiles = VARIANTS[2:], {}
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
        totals = (statistics.median(map(Counter.total, own[name])) for name in guards)
        print_row(
            case := workloads.case_name(front, model),
            f"{1000 * step:.0f} ms",
            *(f"{1000 * seconds:.2f} ms, {seconds / step:.2%}" for seconds in totals),
            *(with_interval(shares, statistics.median) for shares in added),
        )
        profiles[case] = own["safestep"]
    print_head("safestep's own code", *PARTS)
    for case, profile in profiles.items():
        medians = (statistics.median(each[part] for each in profile) for part in PARTS)
        print_row(case, *(f"{1e6 * seconds:.0f} µs" for seconds in medians))
