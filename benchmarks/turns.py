"""Jobs that are alive at once, and take single steps in turn, in a fresh order each round.

So whatever the machine does, it does to all of them alike.
"""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

from tests.harness import run_ranks


def _on_rank(function, variant, pipes, args):
    pipe = pipes[int(os.environ["RANK"])]

    def end_turn(seconds):
        pipe.send(seconds)
        pipe.recv()

    return function(variant, end_turn, *args)


def take_turns(variants, rounds, function, *args, world):
    """Each rank runs `function(variant, end_turn, *args)`, which ends `rounds + 1` turns.

    Returns, by variant, the seconds of each turn but the first, and rank 0's result.
    """
    pipes = {variant: [Pipe() for _ in range(world)] for variant in variants}
    times, results = {variant: [] for variant in variants}, {}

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
            call = _on_rank, function, variant, [end for _, end in pipes[variant]], args
            jobs[variant] = pool.submit(
                run_ranks, *call, world=world, backend=None, deadline_s=3600
            )
            collect(variant)
        dice = random.Random(0)
        for _ in range(rounds):
            for variant in dice.sample(variants, len(variants)):
                release(variant)
                times[variant].append(collect(variant))
        for variant in variants:
            release(variant)
            results[variant] = jobs[variant].result()[0]
    return times, results
