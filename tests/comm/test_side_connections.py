"""Our own connections between ranks fall back soon, and only if they cannot be made."""

import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

from safestep.comm import addresses, pairwise
from safestep.comm.voters import Voters
from safestep.runtime import runtime
from tests.harness import run_job, run_ranks


def count_ranks():
    (total,) = Voters().connect_on_cpu(torch.device("cpu")).sum_on_cpu(torch.tensor([1]))
    return total, len(pairwise.open_channels())


class WithClosedPort(dist.Store):
    """Stands for a firewall: it publishes a port of this process on which nobody listens."""

    def __init__(self, store):
        super().__init__()
        self.store, self.closed = store, socket.socket()
        self.closed.bind(("127.0.0.1", 0))

    def set(self, key, value):
        if (at := value.find(socket.inet_aton("127.0.0.1"))) > 0:
            value = value[: at - 2] + self.closed.getsockname()[1].to_bytes(2, "big") + value[at:]
        self.store.set(key, value)

    def get(self, key):
        return self.store.get(key)

    def wait(self, keys, *timeout):
        self.store.wait(keys, *timeout)


def connect_through_a_firewall():
    connect, stores, patience = pairwise._connect_pair, [], []

    def blocked(store, *rest):
        stores.append(WithClosedPort(store))
        patience.append(rest[-1].total_seconds())
        return connect(stores[-1], *rest)

    pairwise._connect_pair = blocked
    return count_ranks(), count_ranks(), sum(patience)


@pytest.mark.slow
def test_ranks_that_cannot_reach_each_other_all_fall_back_after_one_short_try():
    job = run_job(connect_through_a_firewall, world=3)
    assert [result[:2] for result in job.results] == [((3, 0), (3, 0))] * 3, job.output
    assert all(result[2] < 3 for result in job.results)
    assert job.output.count("gloo could not connect the ranks") == 1


def connect_with_a_slow_rank():
    runtime.timing.connect_s = 3
    connect, delays = pairwise._connect_pair, [4]

    def slowly(*args):
        pair = connect(*args)
        if dist.get_rank() == 0 and delays:  # its second partner is kept waiting
            time.sleep(delays.pop())
        return pair

    pairwise._connect_pair = slowly
    return count_ranks()


@pytest.mark.slow
def test_a_partner_that_is_later_than_the_patience_is_still_connected():
    assert run_ranks(connect_with_a_slow_rank, world=3) == [(3, 1)] * 3


def connect_without_a_named_interface():
    def unreachable():
        raise AssertionError("gloo's default was used")

    # Tests keep to loopback, so here its address stands for one of the network.
    del os.environ["GLOO_SOCKET_IFNAME"]
    addresses._is_routable, pairwise._gloo_device = bool, unreachable
    return count_ranks()


def test_pairs_listen_on_the_address_that_reached_the_store():
    assert run_ranks(connect_without_a_named_interface) == [(2, 1)] * 2


def test_the_choice_of_an_address(monkeypatch):
    monkeypatch.setattr(addresses, "_towards", "towards {}".format)
    known = ["127.0.0.1", "", "10.0.0.2"]
    assert addresses.for_peers("10.0.0.2", known) == ""  # the user has named an interface
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    assert addresses.for_peers("10.0.0.2", known) == "10.0.0.2"
    assert addresses.for_peers("127.0.0.1", known) == "towards 10.0.0.2"
    assert addresses.for_peers("127.0.0.1", ["127.0.0.1", "::1"]) == ""
    assert addresses.towards_store(dist.PrefixStore("a", dist.HashStore())) == ""
