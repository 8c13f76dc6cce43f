"""A host that falls silent is named, and a job whose link comes back goes on."""

import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safestep
from safestep.watch.hosts import on_lost_host
from tests.harness import run_job
from tests.watch.support import QUICK, incidents, run_watched, wait_until

pytestmark = pytest.mark.cluster

SOON = QUICK | {"silent_host_s": 3}


def train(host=None, fault=None, **options):
    """The first rank on `host` calls `fault(host)` in the third step."""
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(256, 256))
    optimizer = torch.optim.AdamW(model.parameters())
    if host is not None:
        safestep.protect(model, optimizer, policy=safestep.Policy(**options) if options else None)
        on_lost_host(Path(f"told-{dist.get_rank()}").write_text)
    is_there = host and (host.name, os.environ["LOCAL_RANK"]) == (socket.gethostname(), "0")
    for step in range(5):
        if step == 2 and is_there:
            time.sleep(2)  # the watchdogs learn where the ranks are
            fault(host)
        model(torch.full((256,), step + dist.get_rank() + 1.0)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.module.weight.detach()


def lose_power(host):
    host.lose_power()


def kill(host):
    host.kill()


def of_kind(kind, folder):
    return [each for each in incidents(folder) if each["kind"] == kind]


@pytest.mark.parametrize(("lost", "ranks"), [(1, [2, 3]), (0, [0, 1])], ids=["peer", "store"])
def test_a_host_that_loses_power_is_named_and_only_the_limit_ends_the_job(
    cluster, tmp_path, lost, ranks
):
    host, hosts = cluster.nodes[lost], [node for node in cluster.nodes for _ in range(2)]
    setup = {"hosts": hosts, "pace": SOON, "options": {"stall_limit": 12}, "cwd": tmp_path}
    job = run_watched(train, host, lose_power, **setup)
    survivors = sorted({0, 1, 2, 3} - set(ranks))
    assert [job.exit_codes[rank] for rank in survivors] == [1, 1], job.output
    cause = f"host {host.name} (ranks {ranks[0]}-{ranks[1]}) has not answered for"
    assert job.output.count(cause) == 1, job.output
    assert all(cause in (tmp_path / f"told-{rank}").read_text() for rank in survivors)
    (silence,), (end,) = of_kind("host", tmp_path), of_kind("hang", tmp_path)
    assert (silence["ranks"], silence["culprit_hosts"]) == (ranks, [host.name])
    assert (end["cause"], end["culprit_end"]) == ("stall_limit", "silent")
    assert end["culprit_hosts"] == [host.name]


@pytest.mark.parametrize("lost", [1, 0], ids=["peer", "store"])
def test_a_host_whose_processes_are_all_killed_is_blamed(cluster, tmp_path, lost):
    host = cluster.nodes[lost]
    run_watched(train, host, kill, hosts=cluster.nodes, cwd=tmp_path)
    (end,) = of_kind("hang", tmp_path)
    assert (end["culprit_hosts"], end["culprit_end"]) == ([host.name], "killed")


def get_sigterm_after_a_loss(host):
    def signal_and_wait():
        wait_until(lambda: of_kind("stall", "."))
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: os.path.exists("told-0") and os.path.getsize("told-0"))
        os._exit(0)

    threading.Thread(target=signal_and_wait, daemon=True).start()
    train(host, lose_power, recover=True)


def test_sigterm_during_a_silence_does_not_wait_for_the_rest_of_it(cluster, tmp_path):
    pace = QUICK | {"warn_s": 6, "silent_host_s": 600, "hung_rank_s": 600}
    scene = (get_sigterm_after_a_loss, cluster.nodes[1])
    job = run_watched(*scene, hosts=cluster.nodes, pace=pace, cwd=tmp_path)
    assert job.exit_codes[0] == 0, job.output


def cut_for_90_s(host):
    host.cut()
    threading.Timer(90, host.mend).start()


def slow_down(host):
    host.slow_down(500_000)


def train_until_told(host, fault):
    weight = train(host, fault)
    wait_until(lambda: len(of_kind("host", ".")) == 4)
    dist.barrier()
    return weight


def test_a_job_goes_on_when_a_link_comes_back(cluster, tmp_path):
    scene = (train_until_told, cluster.nodes[1], cut_for_90_s)
    job = run_watched(*scene, hosts=cluster.nodes, pace={}, cwd=tmp_path, deadline_s=400)
    assert job.exit_codes == [0, 0], job.output
    assert torch.equal(job.results[0], run_job(train).results[0])
    # Each side has missed the other.
    told = {(each["cause"], *each["culprit_hosts"]) for each in of_kind("host", tmp_path)}
    assert told == {(cause, host.name) for cause in ("silent", "back") for host in cluster.nodes}
    assert "has lost the job's store" not in job.output


def test_a_slow_link_is_no_lost_host(cluster, tmp_path):
    scene = (train, cluster.nodes[1], slow_down)
    job = run_watched(*scene, hosts=cluster.nodes, pace={}, cwd=tmp_path, deadline_s=240)
    assert job.exit_codes == [0, 0], job.output
    assert not incidents(tmp_path)
