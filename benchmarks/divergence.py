"""The divergence detector's false alarms and misses, on small models.

    python -m benchmarks.divergence              # the seeds that the manual reports
    python -m benchmarks.divergence --tuning     # the seeds on which to change a rule

Each run is trained once, and its losses are kept in build/divergence. They are then replayed.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import statistics
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import divergence_runs as runs
from safestep.health.trend import FACTOR_WITH_LABELS, FACTOR_WITHOUT, Rise, Trend

FOLDER = Path("build/divergence")
TUNING_SEEDS, REPORTED_SEEDS = range(2), range(10, 13)
# A replay that begins here sees a model that is already trained, as in fine-tuning.
LATE_START = 320
HEALED, RUINED = "A fault that heals by itself", "A fault that ruins the run"


def record(seed: int) -> list[dict]:
    path = FOLDER / f"seed-{seed}.json"
    if path.exists():
        return json.loads(path.read_text())
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    found = []

    def train(kind, name, steps, held_out=None):
        torch.manual_seed(seed)
        losses, norms = zip(*steps(), strict=True)
        run = {"kind": kind, "name": name, "losses": losses, "norms": norms}
        found.append({**run, "seed": seed, "held_out": held_out})

    for kind, recipes in {**runs.HEALTHY, "fault": runs.FAULTS}.items():
        for name, recipe in recipes.items():
            for task_name, task in runs.TASKS.items():
                held_out: list[float] = []
                steps = functools.partial(runs.supervised, task, recipe, held_out)
                train(kind, f"{task_name} {name}", steps, held_out)
    for kind, programs in runs.UNSUPERVISED.items():
        for name, steps in programs.items():
            train(kind, name, steps)
    FOLDER.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(found))
    return found


def kind_of(run: dict) -> str:
    """A run is ruined if, at its end, a quarter of what it had learnt before the fault is lost."""
    if run["kind"] != "fault":
        return run["kind"]
    start, before, end = run["held_out"]
    return HEALED if end < before + (start - before) / 4 else RUINED


def replay(run: dict, has_labels: bool, start: int) -> Rise | None:
    factor = FACTOR_WITH_LABELS if has_labels else FACTOR_WITHOUT
    trend, skips = Trend(math.inf if run["kind"] == "GANs" else factor), 0
    for step, (loss, norm) in enumerate(zip(run["losses"], run["norms"], strict=True), 1):
        skips = 0 if math.isfinite(loss + norm) else skips + 1
        if step > start and not skips:
            trend.add([(step, loss)])
        elif skips == 3:
            trend.add_overflow(step)
        if trend.rise is not None:
            break
    return trend.rise


def can_have_labels(run: dict) -> bool:
    return run["name"].startswith(("language", "classifier"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true")
    seeds = TUNING_SEEDS if parser.parse_args().tuning else REPORTED_SEEDS
    everything = [run for seed in seeds for run in record(seed)]
    views = {
        "labels": (True, 0),
        "labels, fine-tuning": (True, LATE_START),
        "no labels": (False, 0),
        "no labels, fine-tuning": (False, LATE_START),
    }
    table, wrong, delays, good_steps = Table("Runs with a verdict", *views), [], [], []
    for kind in [*runs.HEALTHY, *runs.UNSUPERVISED, HEALED, RUINED]:
        cells = []
        for view, (has_labels, start) in views.items():
            chosen = [run for run in everything if kind_of(run) == kind]
            chosen = [run for run in chosen if can_have_labels(run) or not has_labels]
            rises = [replay(run, has_labels, start) for run in chosen]
            cells.append(f"{sum(map(bool, rises))} of {len(rises)}" if rises else "")
            for run, rise in zip(chosen, rises, strict=True):
                if bool(rise) != (kind == RUINED):
                    error = "false alarm" if rise else "miss"
                    wrong.append(f"{error}: {run['name']}, seed {run['seed']} ({view})")
                elif rise and "rate-grows" not in run["name"]:
                    delays.append(rise.step - runs.FAULT)
                    good_steps.append(rise.good_step)
        table.add_row(kind, *cells)
    print(*sorted(wrong), sep="\n")
    Console().print(table)
    print(
        f"After a sudden fault, the verdict took {statistics.median(delays):g} steps (median), "
        f"and at most {max(delays)}. Its good step was from before the fault in "
        f"{sum(step <= runs.FAULT for step in good_steps)} of {len(good_steps)} replays."
    )
    healthy = [run["norms"] for run in everything if run["kind"] != "fault"]
    ratio = max(max(norms) / max(1, statistics.median(norms)) for norms in healthy)
    print(f"The largest healthy gradient norm was {ratio:.0f} times max(1, its run's median).")


if __name__ == "__main__":
    main()
