"""A step's time and host syncs on GPUs, with and without safestep. `make test-gpu` prints them.

One job trains the model four times, without and with safestep in turn.
"""

import contextlib
import statistics
import time
from importlib.util import find_spec

import torch

import safestep
from benchmarks import workloads
from benchmarks.figures import print_head, print_row
from tests.harness import run_ranks
from tests.harness.host_syncs import counting_host_syncs

WARM_UP_STEPS = 3
COUNTED_STEPS = 2


def plain(wrap):
    def run(variant, name, steps, device, step_ended):
        model = wrap(workloads.build(name).to(device))
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        guard = safestep.protect(model, optimizer) if variant == "safestep" else None
        for batch in workloads.loader(name, steps):
            loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
            (guard.check(loss) if guard else loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step_ended()

    return run


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model)


# Each with the package that it needs.
LOOPS = {
    "PyTorch, DDP": (plain(torch.nn.parallel.DistributedDataParallel), "torch"),
    "PyTorch, FSDP2": (plain(fsdp2), "torch"),
    "Trainer, DDP": (workloads.trainer, "accelerate"),
    "Lightning, DDP": (workloads.lightning, "lightning"),
    "DeepSpeed, ZeRO-2": (workloads.zero(2), "deepspeed"),
    "DeepSpeed, ZeRO-3": (workloads.zero(3), "deepspeed"),
}


def train_once(loop, variant, timed_steps):
    """The seconds of each timed step, and the host syncs in a step. Counting comes last."""
    ends, syncs = [], None
    last_timed = WARM_UP_STEPS + timed_steps

    def step_ended():
        nonlocal syncs
        if len(ends) < last_timed:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
        if len(ends) == last_timed:
            syncs = counting.enter_context(counting_host_syncs())
        elif len(ends) == last_timed + COUNTED_STEPS:
            counting.close()

    with contextlib.ExitStack() as counting:
        LOOPS[loop][0](variant, "small", last_timed + COUNTED_STEPS, "cuda", step_ended)
    seconds = [ends[step] - ends[step - 1] for step in range(WARM_UP_STEPS, last_timed)]
    return seconds, syncs.count / COUNTED_STEPS


def on_rank(loop, timed_steps):
    seconds, syncs = {"stock": [], "safestep": []}, {}
    for variant in ("stock", "safestep") * 2:
        if variant == "safestep":
            safestep.patch_all()
        timed, syncs[variant] = train_once(loop, variant, timed_steps)
        seconds[variant] += timed
        safestep.unpatch_all()
    return [(statistics.median(seconds[variant]), syncs[variant]) for variant in seconds]


def report(ranks, timed_steps):
    print_head(
        f"Ranks: {ranks}",
        *("Step without", "Step with safestep", "Added", "Syncs without", "Syncs with safestep"),
    )
    for loop, (_, package) in LOOPS.items():
        if not find_spec(package):
            print_row(loop, f"not run: {package} is not installed")
            continue
        results = run_ranks(on_rank, loop, timed_steps, world=ranks, backend="nccl", deadline_s=300)
        (stock_s, stock_syncs), (guarded_s, guarded_syncs) = results[0]
        times = f"{1000 * stock_s:.1f} ms", f"{1000 * guarded_s:.1f} ms"
        added = f"{1000 * (guarded_s - stock_s):+.1f} ms"
        print_row(loop, *times, added, f"{stock_syncs:g}", f"{guarded_syncs:g}")
