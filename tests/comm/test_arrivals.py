"""The start on a back end that connects only in its first collective, as NCCL does."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep.integrations.patching import patch_everything
from safestep.parts.table import STEPS
from safestep.runtime import runtime
from tests.harness import run_job
from tests.harness.hosts import wait_until

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="gloo cannot connect lazily")


def train(second_rank):
    is_first = os.environ["RANK"] == "0"
    if is_first or second_rank != "stock":
        patch_everything(safestep.Policy(), asked=False)
        runtime.timing.arrival_s = 1.0
        runtime.timing.part_agreement_s = 3.0
    if not is_first and second_rank == "late":
        wait_until(Path("decided").exists, "rank 0's decision")
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((net := nn.Linear(2, 1)).parameters(), lr=0.1)
    is_guarded = (is_first or second_rank != "stock") and STEPS.is_on
    Path("decided").touch()
    model = nn.parallel.DistributedDataParallel(net)
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    dist.barrier()
    return is_guarded


@pytest.mark.slow
@pytest.mark.parametrize("second_rank", ["stock", "late"])
def test_after_a_warning_all_ranks_go_on_unguarded(second_rank):
    job = run_job(train, second_rank, backend=None, env={"TORCH_GLOO_LAZY_INIT": "1"})
    assert job.results == [False, False], job.output
    assert "1 of 2 ranks have come, 1 s after init_process_group began" in job.outputs[0]
    assert "or had not started after 3 s, on rank 1" in job.outputs[0]
