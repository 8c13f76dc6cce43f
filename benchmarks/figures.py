"""Prints results as the tables of docs/benchmarks.md."""

import random


def print_head(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def with_interval(shares, average):
    """The average, with a 95% bootstrap interval."""
    dice = random.Random(0)
    again = sorted(average(dice.choices(shares, k=len(shares))) for _ in range(2000))
    return f"{average(shares):+.1%} ({again[50]:+.1%} to {again[-51]:+.1%})"
