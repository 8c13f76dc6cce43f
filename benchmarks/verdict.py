"""Times the watchdog: its verdict at scale, its cost to a healthy rank, and a real hang.

Run from the repository's root: python -m benchmarks.verdict
"""

import os
import statistics
import time
import timeit
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import psutil
import torch
import torch.distributed as dist

import safestep
from safestep.cli.demos.stage import loopback_store
from safestep.step import phase
from safestep.watch.inspector import Inspector
from safestep.watch.report import explain
from safestep.watch.rounds import RoundStore
from safestep.watch.snapshot import Channel, Collective, Position, Snapshot, encode
from safestep.watch.verdict import judge
from tests.harness import run_job, run_ranks

REPEATS = 5
NODE = 8


def simulated(rank, world):
    """A rank in three groups, with a deep stack. Rank 777 calls the wrong collective."""

    def channel(name, span, last=None):
        calls = [Collective(n, "all_reduce", False, "bfloat16[4096]", 8192) for n in range(1, 5)]
        calls += [last] if last else []
        return Channel(name, "nccl", (span,), len(calls), tuple(calls))

    operation, line = ("all_reduce", 262) if rank == 777 else ("all_gather", 257)
    first = rank - rank % NODE
    frames = tuple(f"/opt/env/site-packages/torch/nn/module.py:{n} in forward" for n in range(16))
    return Snapshot(
        rank,
        round=1,
        step=907,
        phase="forward",
        idle_s=5.0,
        position=Position(f"train.py:{line} in training_step", frames),
        channels=(
            channel("default", (0, world, 1), Collective(5, operation, True, "float32[1]", 4)),
            channel(f"tensor{first}", (first, first + NODE, 1)),
            channel(f"data{rank % NODE}", (rank % NODE, world, NODE)),
        ),
        blocked_on=((0, 5),),
    )


def verdict_at_scale(world):
    store = loopback_store(use_libuv=True)  # as under torchrun
    exchange = RoundStore(0, patience_s=60)
    exchange.join(store, Snapshot(0))
    timings = []
    for _ in range(REPEATS):
        snapshots = [simulated(rank, world) for rank in range(world)]
        started = time.perf_counter()
        for snapshot in snapshots:
            exchange.publish(snapshot)
        published = time.perf_counter()
        found = exchange.read(range(world))
        report = explain(judge(found), found, world)
        timings.append((published - started, time.perf_counter() - published))
        assert report.ranks == [777]
    exchange.close()
    publish_s, verdict_s = map(statistics.median, zip(*timings, strict=True))
    print(
        f"{world} ranks: {sum(len(encode(each)) for each in snapshots) / world:.0f} bytes each, "
        f"{publish_s:.2f} s to publish all in turn, {verdict_s:.2f} s to read, judge and word"
    )
    print(report.message)


def healthy_costs():
    def micros(call, number):
        return min(timeit.repeat(call, number=number, repeat=REPEATS)) / number * 1e6

    started = time.perf_counter()
    safestep.patch_all()
    start_ms = (time.perf_counter() - started) * 1e3
    for _ in range(2000):  # fills the Flight Recorder
        dist.all_reduce(torch.ones(1))
    inspector = Inspector(dist.get_rank(), 0)
    note_us = micros(lambda: phase.enter("forward"), 10_000)
    look_us = micros(inspector.look, 100)
    snapshot_us = micros(lambda: inspector.snapshot(inspector.stack(), "left"), 1)
    (sidecar,) = [
        process
        for process in psutil.process_iter(["cmdline"])
        if f'"pid": {os.getpid()},' in " ".join(process.info["cmdline"] or ())
    ]
    cpu_s = sum(sidecar.cpu_times()[:2])
    time.sleep(20)
    share = (sum(sidecar.cpu_times()[:2]) - cpu_s) / 20
    return (
        f"patch_all: {start_ms:.0f} ms; noting a phase: {note_us:.1f} us; "
        f"a tick: {look_us:.0f} us; "
        f"a snapshot with a full recorder: {snapshot_us / 1e3:.0f} ms; "
        f"sidecar: {sidecar.memory_info().rss / 2**20:.0f} MiB, {share:.1%} of a core"
    )


def hang(folder):
    safestep.patch_all()
    dist.barrier()
    Path(folder, "fault").touch()
    dist.all_reduce(torch.ones(1)) if dist.get_rank() else dist.barrier()


def seconds_from_fault_to_exit():
    with TemporaryDirectory() as folder:
        ended = run_job(hang, folder, world=4)
        assert "safestep: deadlock" in ended.output
        return time.time() - Path(folder, "fault").stat().st_mtime


if __name__ == "__main__":
    for world_size in (1024, 10240):
        verdict_at_scale(world_size)
    print(run_ranks(healthy_costs)[0])
    seconds = sorted(seconds_from_fault_to_exit() for _ in range(REPEATS))
    print(f"a hang on 4 ranks, from fault to exit: {seconds[0]:.1f} to {seconds[-1]:.1f} s")
