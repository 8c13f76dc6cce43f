"""The fingerprint tells data apart, is the same at each start, and leaves the data alone."""

import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from safestep.recovery.resuming.fingerprint import Fingerprint


class Holder(Dataset):
    """Any use but a look at its attributes is an error."""

    def __init__(self, **held):
        object.__getattribute__(self, "__dict__").update(held)

    def __getattribute__(self, name):
        raise AssertionError(name)

    def __getitem__(self, row):
        raise AssertionError

    def __len__(self):
        raise AssertionError


def table(n):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"text": [f"row {row}" for row in range(99)]}).shuffle(n)


def frame(n):
    return Holder(frame=pytest.importorskip("pandas").DataFrame({"a": range(n, 999 + n), "b": "x"}))


DATA = {
    "rows": lambda n: [{"x": torch.ones(3), "y": torch.tensor(row * n)} for row in range(50)],
    "many rows": lambda n: [([1, 2, row], row % (2 + n)) for row in range(30_000)],
    "tokens": lambda n: [{"ids": [n, 3 - n, 0, 0, 0]}] * 100,
    "tensors": lambda n: TensorDataset(torch.arange(1e6).view(1000, 1000).T * n),
    "array": lambda n: Holder(values=np.arange(10**6).reshape(100, -1)[:, ::2] * n),
    "subset": lambda n: Subset(range(1000), [row for row in range(1000) if row % 5 != n]),
    "sampler": lambda n: DataLoader(range(9), sampler=SubsetRandomSampler([0, n, 7])),
    "paths": lambda n: Holder(files=[f"/data/{n}/{row}.flac" for row in range(100)]),
    "setting": lambda n: ConcatDataset([TensorDataset(torch.ones(2)), Subset(Holder(fold=n), [0])]),
    "loaders": lambda n: {"a": DataLoader([1]), "b": DataLoader(torch.full([9], n))},
    "table": table,
    "frame": frame,
}


@pytest.mark.parametrize("kind", DATA)
def test_it_follows_the_values(kind):
    one, again, other = (Fingerprint(DATA[kind](n)).content for n in (1, 1, 2))
    assert one == again != other


def test_order_ranks_and_the_jobs_own_disk_do_not_count(monkeypatch):
    def at_start(number):
        monkeypatch.setenv("SLURM_JOB_ID", f"7001{number}")
        files = [f"/scratch/7001{number}/{row}.flac" for row in range(20_000)]
        rows = [{"x": torch.full([2], row)} for row in range(300)]
        for each in (files, rows):
            random.Random(number).shuffle(each)
        data = Holder(files=files, rows=rows, rng=random.Random(number), world_size=number)
        sampler = DistributedSampler(range(9), num_replicas=number, rank=0)
        return Fingerprint(DataLoader(Subset(data, [0]), sampler=sampler)).content

    assert at_start(1) == at_start(2)


def test_a_stream_and_the_random_state_stay_where_they_are():
    class Stream(IterableDataset):
        def __init__(self):
            self.rows, self.itself = (torch.rand(1) for _ in range(3)), self

        def __iter__(self):
            return self.rows

    stream, state = Stream(), torch.get_rng_state()
    assert not Fingerprint(DataLoader(stream)).has_rows
    assert torch.equal(state, torch.get_rng_state())
    assert len(list(stream)) == 3


def test_its_memory_does_not_grow_with_the_data():
    huge = torch.ones(1).expand(10**6, 10**6), np.broadcast_to(np.ones(1), (10**6, 10**6))
    data = Holder(huge=huge, nested=[[[[0.5] * 1000] * 1000] * 1000] * 1000)
    tracemalloc.start()
    try:
        assert Fingerprint(data).has_rows
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
