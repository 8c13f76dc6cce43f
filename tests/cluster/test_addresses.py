"""Hosts whose own name resolves to 127.0.1.1, as Debian and Ubuntu set them up."""

import os

import pytest
import torch.distributed as dist

import safestep
from safestep.comm import pairwise
from tests.cluster import slurm_script
from tests.harness import run_job

pytestmark = pytest.mark.cluster


def train_with_lightning(is_guarded):
    del os.environ["GLOO_SOCKET_IFNAME"]  # a job on NCCL names the interface for NCCL alone
    os.environ["SLURM_NNODES"], slurm_script.STEPS = str(dist.get_world_size()), 3
    if is_guarded:
        safestep.patch_all()
    slurm_script.main("lightning")
    return len(pairwise.open_channels())


def test_lightning_trains_as_in_stock_and_our_own_connections_are_made(cluster, tmp_path):
    for node in cluster.nodes:
        node.resolve_own_name_to_loopback()
    weights = []
    for is_guarded in (False, True):
        (folder := tmp_path / str(is_guarded)).mkdir()
        job = run_job(train_with_lightning, is_guarded, hosts=cluster.nodes, cwd=folder)
        assert job.results == [int(is_guarded)] * 2, job.output
        assert "could not connect" not in job.output
        weights.append((folder / "weights").read_text())
    assert weights[0] == weights[1]
