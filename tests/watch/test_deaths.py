"""Real faults, and what is said about them."""

import ctypes
import json
import mmap
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from safestep.step import phase
from tests.harness import run_job
from tests.watch.support import (
    failures,
    only_report,
    place,
    reports,
    row,
    run_watched,
    watch,
)

CLONE_NEWNS = 0x20000

# The harness reaps a rank at once, where launchers poll. test_launchers.py kills on any kernel.
needs_exit_status = pytest.mark.skipif(
    tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 15),
    reason="before Linux 6.15, a reaped process leaves no exit status",
)


def mapped(path, size=2**20):
    with open(path, "wb+") as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)


def read_truncated():
    data = mapped("shard-00042.bin")
    os.truncate("shard-00042.bin", 0)
    return data[-1]  # bus error


def read_null():
    return ctypes.string_at(0)  # segfault


def abort():
    os.abort()  # abort


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def dies_in_step_7(fault):
    for step in range(10):
        phase.enter("forward", step)
        dist.barrier()
        phase.enter("backward")
        if step == 7 and dist.get_rank() == 1:
            fault()
        dist.all_reduce(torch.ones(1))  # victim


def test_stock_torch_leaves_a_bare_exit_code_and_a_misleading_traceback(tmp_path):
    job = run_job(dies_in_step_7, read_truncated, cwd=tmp_path)
    assert job.exit_codes == [1, -signal.SIGBUS]
    assert job.outputs[1] == ""
    assert "by peer" in job.outputs[0]


@pytest.mark.parametrize(
    ("fault", "name", "marker"),
    [
        (read_truncated, "SIGBUS", "bus error"),
        (read_null, "SIGSEGV", "segfault"),
        (abort, "SIGABRT", "abort"),
        pytest.param(kill, "SIGKILL", None, marks=needs_exit_status),
    ],
)
def test_a_death_is_explained_and_told_from_its_victims(tmp_path, fault, name, marker):
    job = run_watched(dies_in_step_7, fault, cwd=tmp_path)
    assert job.exit_codes == [1, -signal.Signals[name]]
    (death,) = reports(job.outputs[1])
    headline = death.splitlines()[0]
    assert headline.startswith(f"safestep: rank 1 on {os.uname().nodename} (pid ")
    assert f"died of {name} in step 7 (backward)" in headline
    assert "No earlier failure is known" in death
    if marker:
        assert place(fault, marker) in headline
        assert "in dies_in_step_7" in death
    else:
        assert "No Python stack" in death
        assert "The evidence settles nothing" in death

    (aftermath,) = reports(job.outputs[0])
    assert "rank 1 is gone" in aftermath
    assert place(dies_in_step_7, "victim") in row(aftermath, "rank 0")
    assert "a victim" in row(aftermath, "rank 0")
    records = failures(tmp_path)
    assert (records[1]["signal"], records[1]["step"], records[1]["victim"]) == (name, 7, False)
    assert records[0]["victim"]


def alone(fault):
    time.sleep(0.3)
    os.environ["SECRET_TOKEN"] = "hunter2"
    fault()


def death_of(fault, tmp_path, **options):
    return only_report(run_watched(alone, fault, world=1, cwd=tmp_path, **options))


def test_a_mapped_file_that_shrank_is_named(tmp_path):
    error_file = tmp_path / "error.json"
    death = death_of(read_truncated, tmp_path, env={"TORCHELASTIC_ERROR_FILE": str(error_file)})
    assert f"Mapped files that shrank: {tmp_path}/shard-00042.bin (now 0 bytes" in death
    assert "A mapped file was cut short" in death
    assert "/dev/shm: " in death
    assert (
        json.loads(error_file.read_text())["message"]["extraInfo"]["py_callstack"] + "\n" == death
    )
    assert "hunter2" not in json.dumps(failures(tmp_path))


def bus_error_without_a_cause():
    _kept = mapped("cache.arrow")
    os.unlink("cache.arrow")
    signal.raise_signal(signal.SIGBUS)


def test_a_vanished_file_is_named_but_not_blamed(tmp_path):
    death = death_of(bus_error_without_a_cause, tmp_path)
    assert f"Mapped files that vanished: {tmp_path}/cache.arrow\n" in death
    assert "Mapped files that shrank: none" in death
    assert "The evidence settles nothing" in death


def fill_small_tmpfs(mountpoint):
    # The mount is private to this rank and its sidecar.
    if ctypes.CDLL(None).unshare(CLONE_NEWNS) != 0:
        return "no permission"
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", mountpoint], check=True)
    watch()
    dist.init_process_group("gloo")
    time.sleep(0.3)
    mapped(f"{mountpoint}/batch", 2**22).write(bytes(2**22))


@pytest.mark.parametrize(
    ("mountpoint", "cause"),
    [("/dev/shm", "/dev/shm is full"), ("scratch", "mapped from a full filesystem")],
)
def test_a_full_tmpfs_is_measured(tmp_path, mountpoint, cause):
    (tmp_path / "scratch").mkdir()
    job = run_job(fill_small_tmpfs, mountpoint, world=1, backend=None, cwd=tmp_path)
    if job.results == ["no permission"]:
        pytest.skip("needs the right to mount")
    assert job.exit_codes == [-signal.SIGBUS]
    assert cause in only_report(job)
    assert ("/dev/shm: 1 MiB of 1 MiB used" in job.output) == (mountpoint == "/dev/shm")


def grow_then_get_killed():
    hoard = []
    for _ in range(8):
        hoard.append(torch.ones(2**23))
        time.sleep(0.4)
    kill()


@needs_exit_status
def test_a_kill_comes_with_the_memory_trend_and_the_cgroups_counters(tmp_path):
    death = death_of(grow_then_get_killed, tmp_path)
    trend = death.split("workers included: ")[1].split()
    assert (trend[1], trend[4]) == ("MiB,", "MiB")
    assert float(trend[0]) > float(trend[3]) + 30
    assert "OOM kills in the cgroup" in death


class Crashes(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        data = mapped("shard-00042.bin")
        time.sleep(2.5)  # a worker's files are only sampled
        os.truncate("shard-00042.bin", 0)
        return data[-1]


def load():
    list(torch.utils.data.DataLoader(Crashes(), num_workers=1))


def test_a_dead_data_loader_worker(tmp_path):
    death = death_of(load, tmp_path)
    assert death.startswith("safestep: data-loader worker ")
    assert "of rank 0 on" in death and "died of SIGBUS" in death
    assert f"Mapped files that shrank: {tmp_path}/shard-00042.bin" in death
    assert failures(tmp_path)[0]["signal"] == "SIGBUS"


def abort_before_the_sidecar_is_up():
    watch()
    os.abort()


def test_a_rank_that_aborts_at_once_is_not_held_for_good(tmp_path):
    job = run_job(abort_before_the_sidecar_is_up, world=1, cwd=tmp_path, deadline_s=45)
    assert (job.timed_out, job.exit_codes) == (False, [-signal.SIGABRT])
    assert "died of SIGABRT" in only_report(job)


def raise_value_error():
    raise ValueError("bad batch: [1, 2, 3]")  # raises


def test_the_first_exception_is_told_from_its_victims(tmp_path):
    job = run_watched(dies_in_step_7, raise_value_error, world=3, cwd=tmp_path)
    assert job.exit_codes == [1, 1, 1]
    report = only_report(job)
    assert report.startswith("safestep: rank 1 on ")
    assert (
        f"raised ValueError in step 7 (backward), at {place(raise_value_error, 'raises')}" in report
    )
    records = failures(tmp_path)
    assert [records[rank]["victim"] for rank in range(3)] == [True, False, True]
    assert "bad batch" not in "".join(map(Path.read_text, tmp_path.glob("safestep-logs/*/*")))
