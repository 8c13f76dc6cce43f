"""A long run on four ranks with seeded faults and a resume, against a run that left them out."""

import argparse
import collections
import os
import random
import re
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")

import psutil
import torch
import torch.distributed as dist

import safestep
from tests.contract.runs import digest, read_incidents
from tests.contract.toy import CAUSES, Plan, Toy
from tests.harness import run_job

RANKS, FAULT_RATE = 4, 0.02


def train(windows, faults, guarded):
    """Continues from this folder's checkpoint, if there is one, and writes it again."""
    model = torch.nn.parallel.DistributedDataParallel(Toy())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9999**step)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if guarded:
        policy = safestep.Policy(on_bad_index="skip")
        parts["guard"] = safestep.protect(model, optimizer, scheduler, policy=policy)
    checkpoint = Path(f"checkpoint{dist.get_rank()}.pt")
    for name, state in torch.load(checkpoint).items() if checkpoint.exists() else ():
        parts[name].load_state_dict(state)
    memory = []
    for count, window in enumerate(windows):
        (batch,) = Plan((window,), accumulation=1, faults=faults).batches()
        loss = model(**batch)["loss"]
        (parts["guard"].check(loss) if guarded else loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if count in (len(windows) // 10, len(windows) - 1):
            memory.append(psutil.Process().memory_info().rss / 2**20)
    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    return [digest(value) for value in model.state_dict().values()], memory[-1] - memory[0]


def run(legs, faults, guarded):
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            run_job(train, leg, faults, guarded, world=RANKS, cwd=folder, deadline_s=1800)
            for leg in legs
        ]
        for job in jobs:
            assert job.exit_codes == [0] * RANKS, job.output
        return jobs, read_incidents(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments, _ = parser.parse_known_args()  # `make soak` has one ARGS for two programs
    dice, half = random.Random(arguments.seed), arguments.steps // 2
    legs = [range(1, half + 1), range(half + 1, arguments.steps + 1)]
    # DDP lays out its buckets anew after its first step, which changes the order of its sums. So
    # that step must be the same one in both runs.
    faults = {
        (window, 1, dice.randrange(RANKS)): dice.choice(sorted(CAUSES))
        for leg in legs
        for window in leg[1:]
        if dice.random() < FAULT_RATE
    }
    # An infinite loss with finite gradients is skipped only while it is rare: twice in 100 steps.
    infinite = [key for key, kind in faults.items() if kind == "inf_loss"]
    for first, third in zip(infinite, infinite[2:], strict=False):
        if third[0] - first[0] <= 100:
            faults[third] = "nan_input"
    started = time.monotonic()
    jobs, incidents = run(legs, faults, guarded=True)
    seconds = time.monotonic() - started
    faulty = {window for window, _, _ in faults}
    references, _ = run([[w for w in leg if w not in faulty] for leg in legs], {}, guarded=False)

    expected = [
        (window, CAUSES[kind], [] if kind == "nan_gradient" else [rank])
        for (window, _, rank), kind in faults.items()
    ]
    lines = [line for job in jobs for line in re.findall("safestep: (?!guarding ).*", job.output)]
    checks = {
        "every fault is one incident, with its step, cause and rank": expected
        == [(each.get("step"), each.get("cause"), each.get("ranks")) for each in incidents],
        "nothing else was said": len(lines) == len(faults),
        "the count outlasted the resume": f"{len(faults)} in all" in lines[-1],
        "weights and buffers equal the reference's": [state for state, _ in jobs[-1].results]
        == [state for state, _ in references[-1].results],
    }
    print(f"{arguments.steps} steps on {RANKS} ranks in {seconds:.0f} s")
    print(f"faults: {dict(collections.Counter(faults.values()))}")
    for name, each in [("safestep", jobs), ("stock", references)]:
        growth = max(growth for job in each for _, growth in job.results)
        print(f"largest growth of a rank's resident memory, {name}: {growth:.1f} MiB")
    for name, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {name}")
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
