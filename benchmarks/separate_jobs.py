"""A job for each variant, so that stock is truly stock and the watchdog counts too.

The variants of a heat take turns. A process's luck with memory lasts for its life, so each heat
starts new ones.
"""

import random
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks import workloads
from benchmarks.figures import print_head, print_row, with_interval
from benchmarks.turns import take_turns

VARIANTS = ("stock again", "safestep", "hand-written", "DETAIL")
WARM_UP_ROUNDS = 3


class Schedule(NamedTuple):
    heats: int
    rounds: int
    # How many variants run beside stock at once. Ten ranks of distilgpt2 would need 20 GiB.
    variants_alive: int


SCHEDULES = {"small": Schedule(8, 10, 4), "distilgpt2": Schedule(3, 4, 2)}


def on_rank(variant, end_turn, front, model, steps, device):
    workloads.start(variant, device)
    started = time.perf_counter()

    def step_ended():
        nonlocal started
        if device == "cuda":
            torch.cuda.synchronize()
        end_turn(time.perf_counter() - started)
        started = time.perf_counter()

    workloads.WORKLOADS[front](variant, model, steps, device, step_ended)


def measure(front, model, schedule, device):
    """Stock's step and, for each variant and heat, the median share that it adds."""
    steps, added = [], {name: [] for name in VARIANTS}
    dice = random.Random(0)
    for _ in range(schedule.heats):
        for first in range(0, len(VARIANTS), schedule.variants_alive):
            rivals = VARIANTS[first : first + schedule.variants_alive]
            starting_order = dice.sample(["stock", *rivals], len(rivals) + 1)
            rounds = WARM_UP_ROUNDS + schedule.rounds
            call = on_rank, front, model, rounds + 1, device
            times, _ = take_turns(starting_order, rounds, *call, world=2)
            times = {variant: each[WARM_UP_ROUNDS:] for variant, each in times.items()}
            steps += times["stock"]
            for name in rivals:
                pairs = zip(times[name], times["stock"], strict=True)
                added[name].append(statistics.median(theirs / base - 1 for theirs, base in pairs))
    return statistics.median(steps), added


def report(cases, device, effort):
    print_head("separate jobs", "step", *VARIANTS)
    for front, model in cases:
        schedule = SCHEDULES[model]._replace(heats=max(1, round(effort * SCHEDULES[model].heats)))
        step, added = measure(front, model, schedule, device)
        cells = (with_interval(shares, statistics.mean) for shares in added.values())
        print_row(workloads.case_name(front, model), f"{1000 * step:.0f} ms", *cells)
