"""Loader workers and hosts that repeat each other's batches, and programs that only look so."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import safestep
from tests.harm.entry_points import Loop, sgd
from tests.health.support import findings, mlp, on_ranks, rank, rows


class Stream(IterableDataset):
    """`number_of(turn, worker)` says which batch a worker gives."""

    def __init__(self, number_of):
        self.number_of = number_of

    def __iter__(self):
        return (rows(self.number_of(turn, get_worker_info().id)) for turn in range(17))


def train_on(data, workers=2):
    loop, model = Loop("patch_all"), mlp()
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    for batch in DataLoader(data, None, num_workers=workers, multiprocessing_context="fork"):
        loop.step(wrapped(batch).square().mean(), optimizer)


def repeat_the_stream():
    train_on(Stream(lambda turn, _: turn))


def test_workers_that_repeat_the_stream_are_named_once():
    job, found = on_ranks(repeat_the_stream)
    assert list(found) == ["repeating-workers"] and job.output.count("get_worker_info()") == 1
    assert "each batch of Stream came 2 times in a row on ranks 0" in found["repeating-workers"]


LOOK_ALIKES = {
    "a split stream": Stream(lambda turn, worker: 2 * turn + worker),
    "a constant batch": Stream(lambda *_: 0),
    "each worker's own echo": Stream(lambda turn, worker: turn // 2 * 2 + worker),
    "a rare coincidence": Stream(lambda turn, worker: 2 * turn + worker * (turn % 3 > 0)),
    "repeated rows of a list": [rows(turn // 2) for turn in range(34)],
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_workers_that_do_not_repeat_each_other_are_left_alone(kind):
    train_on(LOOK_ALIKES[kind])
    assert findings() == {}


def share_batches(how):
    """Four ranks, as on two hosts."""
    os.environ["LOCAL_RANK"] = str(rank() % 2)
    torch.manual_seed(0)
    model, group = mlp(), None
    if how == "tensor parallelism":  # ranks 0 and 2 hold parts of one replica
        group = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]
    wrapped, optimizer = DistributedDataParallel(model, process_group=group), sgd(model)
    guard = safestep.protect(wrapped, optimizer, group=dist.group.WORLD)
    seed = rank() // 2 if how == "sequence parallelism" else rank() % 2
    for step in range(17):
        guard.check(wrapped(rows(step, seed)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow
def test_hosts_that_repeat_each_other_are_named():
    text = on_ranks(share_batches, "by local rank", world=4)[1]["same-batches"]
    assert "the 4 ranks got only 2 different batches" in text and "not by the local rank" in text


@pytest.mark.slow
@pytest.mark.parametrize("how", ["tensor parallelism", "sequence parallelism"])
def test_ranks_that_share_a_batch_by_design_are_left_alone(how):
    assert "same-batches" not in on_ranks(share_batches, how, world=4)[1]
