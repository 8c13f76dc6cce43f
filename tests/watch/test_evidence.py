"""Evidence that a test cannot bring about: an OOM kill in a cgroup, and a network filesystem."""

import mmap
import os
from types import SimpleNamespace

import psutil
import pytest

from safestep.watch.sidecar import machine
from safestep.watch.sidecar.machine import MachineSamples


@pytest.mark.parametrize(
    ("limit_file", "counter_file", "no_limit"),
    [
        ("memory.max", "memory.events", "max"),
        ("memory.limit_in_bytes", "memory.oom_control", "9223372036854771712"),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_only_a_counter_that_has_risen_blames_memory(
    tmp_path, monkeypatch, limit_file, counter_file, no_limit
):
    task = tmp_path / "task"
    task.mkdir()
    monkeypatch.setattr(machine, "memory_cgroups", lambda: [task, tmp_path])
    (tmp_path / limit_file).write_text(f"{2**35}\n")
    (task / limit_file).write_text(f"{no_limit}\n")
    (task / counter_file).write_text("oom_kill_disable 0\noom_kill 2\n")
    seen = MachineSamples(os.getpid())
    seen.sample()
    assert "settles nothing" in seen.on_kill()[-1]

    (task / counter_file).write_text("oom_kill_disable 0\noom_kill 3\n")
    seen.sample()
    _, limit, count, cause = seen.on_kill()
    assert limit.startswith("The cgroup's limit: 32.0 GiB")
    assert count == "OOM kills in the cgroup: 3"
    assert "out of memory" in cause


def test_a_file_on_a_network_filesystem_is_listed_as_a_guess(tmp_path, monkeypatch):
    mount = SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4", opts="rw")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    (tmp_path / "a shard.bin").write_bytes(bytes(5000))
    seen = MachineSamples(os.getpid())
    with (tmp_path / "a shard.bin").open("r+b") as file, mmap.mmap(file.fileno(), 0):
        seen.sample()
    _, shrunk, _, remote, cause = seen.on_bus_error(look_back=False)
    assert shrunk.endswith("none")
    assert remote.endswith(f"{tmp_path}/a shard.bin (nfs4)")
    assert cause.startswith("The evidence settles nothing. A network filesystem")
