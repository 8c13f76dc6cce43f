"""Looking at batches, outputs and datasets runs none of the user's code, and is bounded."""

import collections
import dataclasses
import enum
import tracemalloc
from collections.abc import Mapping, Sequence

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import safestep
from benchmarks.counts import count_calls
from safestep.samples import datasets, ledger
from safestep.step import batches
from safestep.trees import leaves_of
from tests.harm.entry_points import NAN, Loop, X, sgd, values_of
from tests.samples.programs import BAD, Clips, incidents, train
from tests.step.test_counts import OURS

READS = []
HOOKS = ("__getitem__", "__len__", "__iter__", "__contains__", "__getattribute__", "__str__")


def noting(base):
    """A subclass that notes each read, also that of an attribute or of `__class__`."""

    def noted(name):
        def method(self, *args):
            READS.append((base.__name__, name, *map(repr, args)))
            return getattr(base, name)(self, *args)

        return method

    return type(base.__name__, (base,), {n: noted(n) for n in HOOKS if hasattr(base, n)})


class Lazy(Mapping):
    def __init__(self, x):
        self.x = x

    def __getitem__(self, key):
        return self.x + 0 * torch.rand(1)

    def __iter__(self):
        return iter(["x", "labels", "loss"])

    def __len__(self):
        return 3


@dataclasses.dataclass
class WithProperty:
    x: torch.Tensor
    noise: torch.Tensor = dataclasses.field(init=False, default=property(lambda _: torch.rand(1)))

    def __init__(self, x):
        self.x = x


@dataclasses.dataclass(slots=True)
class WithSlots:
    x: torch.Tensor
    unset: int = dataclasses.field(init=False)


class Key(str, enum.Enum):
    X = "x"


def transformers_class(name):
    import transformers.modeling_outputs

    return getattr(transformers, name, None) or getattr(transformers.modeling_outputs, name)


# How a tensor is packed, and its name in an incident, if it can be found.
CONTAINERS = {
    "Mapping": (lambda x: noting(Lazy)(x), None),
    "dict": (lambda x: noting(dict)(x=x), "x"),
    "OrderedDict": (lambda x: noting(collections.OrderedDict)(x=x), "x"),
    "UserDict": (lambda x: noting(collections.UserDict)(x=x), "x"),
    "list": (lambda x: noting(list)([x]), "0"),
    "tuple": (lambda x: noting(tuple)([x]), "0"),
    "namedtuple": (lambda x: noting(collections.namedtuple("Row", "x"))(x), "x"),
    "dataclass": (lambda x: noting(WithProperty)(x), "x"),
    "slots": (lambda x: noting(WithSlots)(x), "x"),
    "keys": (lambda x: {noting(object)(): {Key.X: x}}, "0.x"),
    "ids": (lambda x: {"x": x, "id": [noting(str)("a")] * 2, "path": noting(list)("ab")}, "x"),
    "BatchEncoding": (lambda x: transformers_class("BatchEncoding")({"x": x}), "x"),
    "BatchFeature": (lambda x: transformers_class("BatchFeature")({"x": x}), "x"),
    "ModelOutput": (lambda x: transformers_class("CausalLMOutput")(logits=x), "logits"),
}


class Echo(nn.Linear):
    """Returns its batch as the output, and reads neither."""

    def forward(self, batch):
        self.loss = super().forward(self.given).sum()
        return batch


def reads_of_a_run(entry_point, pack, inputs):
    loop, model = Loop(entry_point, save_batches=1), Echo(2, 1)
    _kept, optimizer = loop.set_up(model, sgd(model))
    READS.clear()
    loader = DataLoader(inputs, collate_fn=lambda rows: pack(rows[0]))
    for model.given, batch in zip(inputs, loader, strict=True):
        for _ in range(2):
            model.train()(batch)
            loop.backward(model.loss)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model.eval()(batch)
        torch.save({"model": model.state_dict(), "extra": None}, "checkpoint.pt")
    return list(READS), torch.rand(1).item()


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_batch_is_read_from_its_storage_or_not_at_all(kind):
    (pack, name), inputs = CONTAINERS[kind], [X, NAN, X]
    stock = reads_of_a_run(None, pack, inputs)
    assert reads_of_a_run("patch_all", pack, inputs) == stock
    (incident,) = incidents()
    assert list(incident["losses"][0]["non_finite_rows"]) == ([name] if name else [])


class Rows(Sequence):
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, place):
        return self.rows[place]

    def __len__(self):
        return len(self.rows)


LOADERS = {
    "dataset": lambda: DataLoader(noting(Clips)(), 4),
    "list of rows": lambda: DataLoader(noting(list)(Clips()[n] for n in range(32)), 4),
    "subset": lambda: DataLoader(Subset(Clips(), noting(Rows)(range(32))), 4),
    "sampler": lambda: DataLoader(Clips(), 4, sampler=noting(Rows)(range(32))),
    "batch sampler": lambda: DataLoader(Clips(), batch_sampler=[noting(list)([20, BAD])]),
    "loader": lambda: noting(DataLoader)(Clips(), 4),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_datasets_samplers_and_loaders_are_read_as_often_as_in_stock(kind):
    def reads(entry_point):
        loop, loader = Loop(entry_point), LOADERS[kind]()
        READS.clear()
        train(loop, loader)
        if entry_point:
            assert datasets.known_length(loader) in (None, 1, 8)
            assert (datasets.batches_in_flight(loader), datasets.mapped_folders(loader)) == (
                0,
                set(),
            )
        return list(READS)

    assert reads(None) == reads("patch_all")
    assert len(incidents()) == 1


def test_a_loaders_length_is_known_once_somebody_has_asked_for_it():
    safestep.patch_all()
    loader = DataLoader(Clips(), 4)
    assert datasets.known_length(loader) is None
    assert len(loader) == datasets.known_length(loader) == 8
    assert datasets.known_length(DataLoader(Subset(Clips(), range(9)), 4, shuffle=True)) == 3


def test_a_batch_that_draws_random_numbers_when_read_trains_as_in_stock(entry_point):
    def run(loop):
        model = nn.Linear(2, 1)
        wrapped, optimizer = loop.set_up(model, sgd(model))
        for batch in DataLoader([X] * 4, collate_fn=lambda rows: Lazy(rows[0])):
            loop.step(wrapped(batch["x"] * torch.rand(1)).sum(), optimizer)
        return values_of(model)

    assert run(Loop(None)) == run(Loop(entry_point))


TREES = st.recursive(
    st.just(X) | st.integers() | st.none(),
    lambda parts: st.lists(parts, max_size=4) | st.dictionaries(st.text(), parts, max_size=4),
    max_leaves=8,
)


def tensor_count(tree, depth=5):
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    return (tree is X) + sum(tensor_count(each, depth - 1) for each in parts if depth)


@given(TREES)
def test_a_small_tree_is_read_whole(tree):
    assert len(list(batches.tensors_in(tree))) == tensor_count(tree)


def records(count):
    return [{"tokens": [{"word": "a", "pos": n} for n in range(200)]}] * count


def test_a_large_part_of_a_batch_hides_no_other_part():
    batch = {"records": records(256), "inner": {"x": X}, "y": X}
    found = leaves_of(batch, batches.MOST_NODES_ROUTINELY)
    assert [leaf.path for leaf in found] == ["y", "inner.x"]


def test_the_size_of_a_batch_of_many_tensors_is_estimated():
    assert batches.size_of([{"x": X, "id": 1}] * 5000) == 5000 * X.nbytes


def test_the_work_for_a_batch_does_not_grow_with_it():
    def calls(count):
        loader = DataLoader([records(count)], collate_fn=lambda rows: rows[0])
        return count_calls(lambda: next(iter(loader)), OURS).python_calls

    safestep.patch_all()
    calls(1)  # imports
    assert calls(256) == calls(25_600) < 8 * batches.MOST_NODES_ROUTINELY


@pytest.mark.parametrize(("rows", "count"), [(131_072, 8), (4096, 256)])
def test_the_memory_for_recent_batches_is_bounded(rows, count):
    safestep.patch_all()
    data = TensorDataset(torch.arange(10.0**6))
    next(iter(DataLoader(data)))  # imports
    sampler = (torch.randint(len(data), (rows,)) for _ in range(count))
    tracemalloc.start()
    try:
        collections.deque(DataLoader(data, sampler=sampler, batch_size=None), 0)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 1.2 * ledger.MOST_BYTES
