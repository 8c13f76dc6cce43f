"""A job for each variant, so that stock is truly stock and the watchdog counts too.

The variants of a heat are alive at once, each on two ranks of its own, and take single steps in
turn, in a fresh random order each round. So whatever the machine does, it does to all of them
alike. A process's luck with memory lasts for its life, so each heat starts new ones.
"""

import contextlib
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from typing import NamedTuple

import torch

from benchmarks import workloads
from benchmarks.figures import print_head, print_row, with_interval
from tests.harness import run_ranks

VARIANTS = ("stock again", "safestep", "hand-written", "DETAIL")
WARM_UP_ROUNDS = 3


class Schedule(NamedTuple):
    heats: int
    rounds: int
    # How many variants run beside stock at once. Ten ranks of distilgpt2 would need 20 GiB.
    variants_alive: int


SCHEDULES = {"small": Schedule(8, 10, 4), "distilgpt2": Schedule(3, 4, 2)}


def on_rank(front, variant, model, steps, device, pipes):
    pipe = pipes[int(os.environ["RANK"])]
    workloads.start(variant, device)
    started = time.perf_counter()

    def step_ended():
        nonlocal started
        if device == "cuda":
            torch.cuda.synchronize()
        pipe.send(time.perf_counter() - started)
        pipe.recv()
        started = time.perf_counter()

    workloads.WORKLOADS[front](variant, model, steps, device, step_ended)


def take_turns(variants, front, model, rounds, device):
    """For each variant, the seconds of its step in each round."""
    pipes = {variant: [Pipe() for _ in range(2)] for variant in variants}
    times = {variant: [] for variant in variants}

    def collect(variant):
        while not all(ours.poll(1) for ours, _ in pipes[variant]):
            if jobs[variant].done():
                raise RuntimeError(f"{variant} ended early") from jobs[variant].exception()
        return max(ours.recv() for ours, _ in pipes[variant])

    def release(variant):
        for ours, _ in pipes[variant]:
            ours.send(None)

    with ThreadPoolExecutor(len(variants)) as pool, contextlib.ExitStack() as hang_up:
        for pairs in pipes.values():  # so that after a failure no rank waits for its turn
            for ours, _ in pairs:
                hang_up.callback(ours.close)
        jobs = {}
        for variant in variants:
            call = (front, variant, model, WARM_UP_ROUNDS + rounds + 1, device)
            theirs = [end for _, end in pipes[variant]]
            jobs[variant] = pool.submit(
                run_ranks, on_rank, *call, theirs, backend=None, deadline_s=3600
            )
            collect(variant)
        dice = random.Random(0)
        for _ in range(WARM_UP_ROUNDS + rounds):
            for variant in dice.sample(variants, len(variants)):
                release(variant)
                times[variant].append(collect(variant))
        for variant in variants:
            release(variant)
            jobs[variant].result()
    return {variant: each[WARM_UP_ROUNDS:] for variant, each in times.items()}


def measure(front, model, schedule, device):
    """Stock's step and, for each variant and heat, the median share that it adds."""
    steps, added = [], {name: [] for name in VARIANTS}
    dice = random.Random(0)
    for _ in range(schedule.heats):
        for first in range(0, len(VARIANTS), schedule.variants_alive):
            rivals = VARIANTS[first : first + schedule.variants_alive]
            starting_order = dice.sample(["stock", *rivals], len(rivals) + 1)
            times = take_turns(starting_order, front, model, schedule.rounds, device)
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
        print_row(f"{front}, {model}", f"{1000 * step:.0f} ms", *cells)
