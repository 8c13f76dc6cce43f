"""The guard's own cost on toy models, where nothing hides it, and that of the import."""

import random
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import safestep
from benchmarks import workloads
from benchmarks.figures import print_head, print_row
from tests.harness import run_ranks

ROUNDS = 1000


def measure(tensors, device, rounds, is_busy):
    """Median seconds: a bare all_reduce, and what it and the guard each add to a step."""
    workloads.start("stock", device)
    clock, loops = time.process_time if is_busy else time.perf_counter, []
    for is_guarded in (False, True):
        model = nn.Linear(4, 4, device=device)
        # The other tensors keep one gradient for good, so that little but the guard is timed.
        model.others = nn.ParameterList(torch.ones(4, device=device) for _ in range(tensors - 2))
        for parameter in model.others:
            parameter.grad = torch.ones_like(parameter)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=True)
        check = safestep.protect(model, optimizer).check if is_guarded else lambda loss: loss
        loops.append((model, optimizer, check))
    flag, batch = torch.zeros(1, device=device), torch.ones(2, 4, device=device)

    def step(model, optimizer, check, with_all_reduce=False):
        check(model(batch).square().mean()).backward()
        if with_all_reduce:
            dist.all_reduce(flag)
        optimizer.step()
        model.weight.grad = model.bias.grad = None

    def timed(action, *args):
        dist.barrier()
        started = clock()
        action(*args)
        if device == "cuda":
            torch.cuda.synchronize()
        return clock() - started

    calls = [(dist.all_reduce, flag), (step, *loops[0]), (step, *loops[0], True), (step, *loops[1])]
    dice, results = random.Random(0), []
    for _ in range(rounds):
        seconds = {index: timed(*calls[index]) for index in dice.sample(range(4), 4)}
        results.append((seconds[0], seconds[2] - seconds[1], seconds[3] - seconds[1]))
    return [statistics.median(column) for column in zip(*results, strict=True)]


def import_seconds(module):
    code = f"import time; t = time.process_time(); import {module}; print(time.process_time() - t)"
    runs = [subprocess.check_output([sys.executable, "-c", code], timeout=120) for _ in range(3)]
    return statistics.median(map(float, runs))


def report(device, effort, is_busy):
    print_head("tensors", "a bare all_reduce", "the same, within a step", "safestep", "ratios")
    for tensors in (10, 100, 1000):
        rounds = max(10, round(effort * ROUNDS * min(1, 300 / tensors)))
        call = measure, tensors, device, rounds, is_busy
        bare, within, ours = run_ranks(*call, backend=None, deadline_s=900)[0]
        cells = (f"{1e6 * seconds:,.0f} µs" for seconds in (bare, within, ours))
        print_row(f"{tensors:,}", *cells, f"{ours / bare:.1f}, {ours / within:.1f}")
    ours, torchs = import_seconds("safestep"), import_seconds("torch")
    print(f"\nimport safestep: {1000 * ours:.1f} ms; import torch: {1000 * torchs:.0f} ms")
