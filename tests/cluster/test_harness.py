"""The test hosts are as far apart as the other tests here assume."""

import socket

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.harness import run_ranks
from tests.harness.hosts import Cluster

pytestmark = pytest.mark.cluster


def look_around(disk):
    (disk / socket.gethostname()).touch()
    dist.all_reduce(total := torch.ones(()))
    return socket.gethostname(), [each.name for each in disk.iterdir()], total.item()


def test_ranks_meet_across_hosts_that_have_their_own_names_and_disks(cluster):
    results = run_ranks(look_around, cluster.disk, hosts=cluster.nodes)
    assert results == [("node1", ["node1"], 2), ("node2", ["node2"], 2)]


def test_a_host_has_no_route_beyond_the_cluster(cluster):
    (route,) = cluster.nodes[0].run("ip", "route").splitlines()
    assert route.startswith("10.213.0.0/24 dev eth0")


def test_nothing_outlives_a_cluster():
    with Cluster(nodes=1) as cluster:
        process = cluster.nodes[0].start("sleep", "600", stdout=None, stderr=None)
        while psutil.Process(process.pid).name() != "sleep":
            assert process.poll() is None
    assert process.wait(timeout=60) == -9
    assert not cluster.folder.exists()
