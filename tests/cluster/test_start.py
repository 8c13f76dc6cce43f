"""Ranks that come late or never, or that run without safestep, are named with their hosts."""

import logging
import re
import socket
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep.integrations.patching import patch_everything
from safestep.runtime import runtime
from tests.harness import run_job
from tests.harness.hosts import wait_until

pytestmark = pytest.mark.cluster


def turn_on(asked=False):
    patch_everything(safestep.Policy(), asked)
    runtime.timing.arrival_s, runtime.timing.connect_s = 3.0, 1.0


def train(bad_step=None):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        value = torch.nan if step == bad_step else dist.get_rank() + 1.0
        model(torch.full((2,), value)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    return model.module.weight.tolist()


def come_after_the_warning(late_host):
    turn_on()
    warned = Path("warned")
    if socket.gethostname() == late_host:
        wait_until(warned.exists, "the warning")
    else:
        handler = logging.Handler()
        handler.emit = lambda record: "only a warning" in record.getMessage() and warned.touch()
        logging.getLogger("safestep").addHandler(handler)
        logging.getLogger("safestep").addHandler(logging.StreamHandler())
    return train(bad_step=1)


@pytest.mark.parametrize(
    ("late_host", "words"),
    [
        ("node2", ["2 of 3 ranks have come", "Missing: rank 2.", "as ranks 0-1 on node1 did"]),
        ("node1", ["rank 2 of 3 on node2 has not reached", "Connection refused"]),
    ],
)
def test_a_late_host_gets_a_warning_and_the_job_is_guarded(cluster, late_host, words):
    first, second = cluster.nodes
    job = run_job(come_after_the_warning, late_host, hosts=[first, first, second], backend=None)
    assert job.exit_codes == [0, 0, 0], job.output
    for each in (*words, f"the store at {first.address}:", "skipped step 2 on all 3 ranks"):
        assert each in job.output
    assert "only a warning" not in job.outputs[1]


def train_with_safestep_on(hosts):
    if socket.gethostname() in hosts:
        turn_on()
    return train()


@pytest.mark.parametrize(("guarded", "other"), [(0, 1), (1, 0)])
def test_a_host_without_safestep_is_named_and_the_job_trains_as_in_stock(cluster, guarded, other):
    stock, job = (
        run_job(train_with_safestep_on, hosts, hosts=cluster.nodes, backend=None)
        for hosts in ([], [cluster.nodes[guarded].name])
    )
    assert job.exit_codes == [0, 0], job.output
    assert job.results == stock.results
    assert f"missing, off or older on rank {other} (on {cluster.nodes[other].name})" in job.output
    assert job.output.count("safestep:") == 1


def train_with_another_release_on_node2():
    if socket.gethostname() == "node2":
        safestep.__version__ = "9.0.0"
    turn_on(asked=True)
    return train()


def test_another_release_is_named_with_its_host(cluster):
    job = run_job(train_with_another_release_on_node2, hosts=cluster.nodes, backend=None)
    assert job.exit_codes == [0, 0], job.output
    assert re.search(r"rank 1 on node2 has (safestep )?9\.0\.0", job.output)
    assert re.search(rf"rank 0 on node1 has (safestep )?{safestep.__version__}", job.output)
