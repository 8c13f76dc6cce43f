"""NCCL groups inherit the world group's timeout, and NCCL's watchdog enforces it."""

import os
import re
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import safestep
from tests.harness import run_job, run_ranks
from tests.harness.cpu_shims import deepspeed_config
from tests.harness.selection import has_old_nccl
from tests.watch.support import wait_until

pytestmark = pytest.mark.nccl
NCCL_DEFAULT_S = 600


def seconds_of(group):
    return group._get_backend(torch.device("cuda")).options._timeout.total_seconds()


def start(is_patched):
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", timeout=timedelta(seconds=613), device_id=device)
    earlier = dist.new_group()
    if is_patched:
        safestep.patch_all()
    return earlier


def make_groups():
    groups = {
        "earlier": start(is_patched=True),
        "later": dist.new_group(),
        "explicit": dist.new_group(timeout=timedelta(seconds=77)),
        "mesh": init_device_mesh("cuda", (1, 2)).get_group(0),
        "split": dist.split_group(split_ranks=[[0, 1]]),
    }
    return {name: seconds_of(group) for name, group in groups.items()}


def test_groups_inherit_the_world_groups_timeout():
    expected = dict.fromkeys(["earlier", "later", "mesh", "split"], 613) | {"explicit": 77}
    assert run_ranks(make_groups, backend=None) == [expected] * 2


def make_an_engine(is_patched):
    import deepspeed

    start(is_patched)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(2))
    return seconds_of(engine.data_parallel_group)


@pytest.mark.parametrize(("is_patched", "expected"), [(False, NCCL_DEFAULT_S), (True, 613)])
def test_deepspeeds_own_group_inherits_only_when_patched(is_patched, expected):
    assert run_ranks(make_an_engine, is_patched, backend=None) == [expected] * 2


def wait_for_an_absent_peer(is_made_first):
    safestep.patch_all(watchdog="warn")
    group = dist.new_group() if is_made_first else None
    dist.barrier(group)
    safestep.set_timeout(8)
    group = group or dist.new_group()
    dist.all_gather_object(pids := [None, None], os.getpid(), group)
    if dist.get_rank() == 0:
        dist.all_reduce(total := torch.ones(1, device="cuda"), group=group)
        total.item()
    wait_until(lambda: not psutil.pid_exists(pids[0]), deadline_s=100)


@pytest.mark.parametrize("is_made_first", [True, False])
def test_the_timeout_is_enforced(is_made_first):
    # torch would wait a minute for the other ranks' dumps before it aborts.
    quick = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
    job = run_job(wait_for_an_absent_peer, is_made_first, backend="nccl", env=quick)
    assert not job.timed_out, job.output
    assert job.exit_codes[0] != 0
    # The new class prints the time that has passed, and not its limit.
    words = r"Timeout\(ms\)=8000" if has_old_nccl() else r"timed out after (8|9|1\d)\d{3} ms"
    assert re.search(words, job.outputs[0]), job.output
