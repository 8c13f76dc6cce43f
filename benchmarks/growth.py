"""Each of the unusual shapes at two sizes, in one process: its CPU time, and what is added."""

import statistics
import time

from benchmarks import shapes, workloads
from benchmarks.counts import count
from benchmarks.figures import print_head, print_row
from benchmarks.turns import take_turns

VARIANTS = ("stock", "hand-written", "safestep")
# Its title, its size, and how many rounds that size and ten times that size get.
SHAPES = {
    "python_lists": ("Python lists of {:,} numbers in each of 4 micro-batches", 65536, 99, 99),
    "tables": ("{:,} embedding tables", 1000, 11, 3),
    "clamped_tables": ("{:,} embedding tables, clamped", 1000, 11, 3),
    "compiled_tables": ("{:,} embedding tables, compiled", 240, 19, 4),
    "accumulated_tables": ("{:,} tables and 32 micro-batches", 130, 7, 3),
    "optimizers": ("{:,} optimizers on one loss", 300, 11, 3),
    "models": ("{:,} models, each with its own loss and optimizer", 10, 41, 4),
    "constant_buffer": ("A constant buffer of {:,} MiB", 51, 99, 99),
    "generate": ("`generate()` of {:,} tokens", 32, 31, 7),
    "decoding_loop": ("A hand-written loop that decodes {:,} tokens", 100, 41, 11),
}


def in_process(variant, end_turn, name, size, rounds):
    workloads.keep_freed_memory()
    step = getattr(shapes, name)(variant, size)
    for _ in range(rounds + 1):
        started = time.process_time()
        step()
        end_turn(time.process_time() - started)
    return None if variant == "hand-written" else count(step)


def report(names, effort):
    added = ("Python calls", "kernels", "host reads", "bytes copied")
    print_head("one step of", *VARIANTS, *(f"added {each}" for each in added))
    for name in names:
        title, first_size, *all_rounds = SHAPES[name]
        for size, usual_rounds in zip((first_size, 10 * first_size), all_rounds, strict=True):
            rounds = _clear_of_checkups(max(1, round(effort * usual_rounds)))
            times, counts = take_turns(VARIANTS, rounds, in_process, name, size, rounds, world=1)
            print_row(
                title.format(size),
                f"{1000 * statistics.median(times['stock']):,.1f} ms",
                *(f"{_ratio(times[each], times['stock']):.2f} times" for each in VARIANTS[1:]),
                *(f"{each:,}" for each in vars(counts["safestep"] - counts["stock"]).values()),
            )


def _clear_of_checkups(rounds):
    """The two steps that are counted follow the timed ones, and must be ordinary."""
    has_checkup = any(step % 8 == 0 for step in (rounds + 2, rounds + 3))
    return rounds + 2 if has_checkup else rounds


def _ratio(times, stock_times):
    return statistics.median(own / stock for own, stock in zip(times, stock_times, strict=True))
