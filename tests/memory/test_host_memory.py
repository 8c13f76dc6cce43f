"""Host memory that grows: when it is told, when the job stops, and when neither may happen."""

import math
import random
import resource
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep.health.host_memory import MemoryWatch
from safestep.health.memory_limits import Room, least_room
from safestep.runtime import runtime
from tests.harness import run_job
from tests.memory.jobs import incidents

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
MIB, GIB = 2**20, 2**30
LIMIT = 64 * GIB


def follow(used_at, seconds, own_at=None, is_shared=False):
    """One look a second. Returns the warnings as (time, time left), and the time of the stop."""
    watch, noise, warnings = MemoryWatch(), random.Random(0), []
    for now in range(seconds):
        used = used_at(now) + noise.randrange(20 * MIB)
        assert used < LIMIT or is_shared, "killed"
        room = Room(LIMIT - used, LIMIT, "the limit", is_shared)
        if growth := watch.add(now, used if own_at is None else own_at(now), room):
            if watch.is_warning_due(growth, room):
                warnings.append((now, room.bytes_left / growth.per_second))
            if watch.must_stop(growth, room, for_a_save=GIB):
                return warnings, now
    return warnings, None


@pytest.mark.parametrize(
    ("used_at", "killed_at"),
    [
        (lambda t: 4 * GIB + t * 60 * MIB, 1024),
        (lambda t: 4 * GIB + t // 100 * 2 * GIB, 3000),
        (lambda t: 4 * GIB + max(0, t - 500) * 120 * MIB, 1012),
    ],
    ids=["each step", "each save", "from the middle on"],
)
def test_a_leak_is_told_with_the_time_left_and_stops_the_job_late_but_in_time(used_at, killed_at):
    warnings, stopped_at = follow(used_at, 2 * killed_at)
    assert 1 <= len(warnings) <= 4
    now, left = warnings[-1]
    assert warnings[0][0] < 0.6 * killed_at
    assert left == pytest.approx(killed_at - now, rel=0.5)
    assert 0.85 * killed_at < stopped_at < killed_at


def test_pages_that_workers_copy_stop_the_job_though_no_process_grows():
    warnings, stopped_at = follow(lambda t: t * 64 * MIB, 1100, own_at=lambda _: GIB)
    assert warnings
    assert 950 < stopped_at < 1024


@pytest.mark.parametrize(
    "used_at",
    [
        lambda t: 63.5 * GIB,
        lambda t: min(t * 200 * MIB, 60 * GIB),
        lambda t: 63 * GIB * (1 - math.exp(-t / 20)),
        lambda t: 10 * GIB + 53 * GIB * (t > 300),
        lambda t: 20 * GIB + t % 200 * 200 * MIB,
    ],
    ids=["nearly full", "a cache that fills", "start-up", "one jump", "freed after each epoch"],
)
def test_a_healthy_job_is_never_stopped(used_at):
    assert follow(used_at, 1500)[1] is None


def test_memory_that_is_level_or_that_other_jobs_take_gives_no_warning():
    assert follow(lambda t: 60 * GIB, 1000) == ([], None)
    assert follow(lambda t: t * 64 * MIB, 1020, lambda _: GIB, is_shared=True) == ([], None)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/task",
            {
                "job/task/memory.max": "max",
                "job/memory.max": 100 * MIB,
                "job/memory.swap.max": 0,
                "job/memory.stat": f"anon {30 * MIB}\nfile {70 * MIB}\nshmem {5 * MIB}",
            },
        ),
        (
            "4:memory:/job",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 100 * MIB,
                "memory/job/memory.memsw.limit_in_bytes": 100 * MIB,
                "memory/job/memory.stat": (
                    f"total_cache {70 * MIB}\ntotal_rss {30 * MIB}\ntotal_shmem {5 * MIB}"
                ),
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_cgroups_page_cache_counts_as_room(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": membership, "proc/meminfo": "SwapFree: 8000000 kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert least_room(tmp_path) == Room(65 * MIB, 100 * MIB, "the cgroup's limit")


def leaking_job(recover):
    import transformers

    class Net(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).pow(2).mean()}

    class Leak(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if dist.get_rank() == 1 and state.global_step == 2:
                limit = psutil.Process().memory_info().data + 300 * MIB
                resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
            if dist.get_rank() == 1:
                kept.append(b"x" * (4 * MIB))

    kept = []
    safestep.patch_all(recover=recover, log_dir="logs")
    runtime.timing.memory_poll_s = 0
    arguments = transformers.TrainingArguments(
        "out", max_steps=200 if recover else 50, use_cpu=True, report_to="none", disable_tqdm=True
    )
    rows = [{"x": x} for x in torch.rand(64, 2)]
    transformers.Trainer(Net(2, 1), arguments, train_dataset=rows, callbacks=[Leak()]).train()
    return [each["message"] for each in incidents()]


def test_a_leak_on_one_rank_is_told_with_the_option_that_would_save_the_job():
    job = run_job(leaking_job, False)
    assert job.exit_codes == [0, 0], job.output
    assert "host memory has grown steadily on rank 1" in job.results[1][0]
    assert "SAFESTEP_RECOVER=1" in job.results[1][0]


def test_with_recover_all_ranks_save_and_stop_before_the_limit(tmp_path):
    job = run_job(leaking_job, True, cwd=tmp_path)
    assert job.exit_codes == [75, 75], job.output
    assert "host memory is about to run out on rank 1. All ranks saved step" in job.output
    (checkpoint,) = Path(tmp_path, "out").glob("checkpoint-*")
    assert (checkpoint / "trainer_state.json").exists()
