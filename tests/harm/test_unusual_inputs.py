"""Batches, indices and parameters of rarer kinds."""

import collections
import dataclasses
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from tests.contract.runs import read_incidents
from tests.harm.entry_points import NAN, Loop, X, has_moved, sgd, snapshot, values_of
from tests.harness import launch, run_ranks


@dataclasses.dataclass
class Unfinished:
    cache: torch.Tensor = dataclasses.field(init=False)


class Unreadable(dict):
    def items(self):
        raise OSError

    __contains__ = __getitem__ = get = items


def looped():
    values = []
    values.append(values)
    return values


EXTRAS = {
    "an unset field": Unfinished,
    "a mapping that raises": Unreadable,
    "a defaultdict": lambda: collections.defaultdict(list),
    "a list in itself": looped,
    "meta and empty tensors": lambda: [torch.ones(2, device="meta"), torch.ones(0, 2)],
    "sparse and complex tensors": lambda: [X.to_sparse(), X * 1j, torch.tensor(1.0)],
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_looking_into_a_batch_never_raises_or_changes_it(entry_point, extra):
    class Model(nn.Linear):
        def forward(self, batch):
            return super().forward(inputs.pop()).sum()

    inputs, batch = [X, NAN, X], EXTRAS[extra]()
    loop, model = Loop(entry_point, save_batches=1), Model(2, 1)
    _kept, optimizer = loop.set_up(model, sgd(model))
    before = snapshot(model)
    for _ in range(2):
        loop.backward(model(batch))
    loop.step(model(batch), optimizer)
    assert not has_moved(model, before)
    assert not isinstance(batch, dict) or len(batch) == 0


def with_empty_batches(entry_point, options):
    """Poisson sampling, as for differential privacy, makes them. Their mean loss is NaN."""
    loop, model = Loop(entry_point, **options), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, torch.optim.Adam(model.parameters()))
    rank = dist.get_rank() if dist.is_initialized() else 0
    for step in range(40):
        loop.step(model(X[: (step + rank) % 3]).square().mean(), optimizer)
    return values_of(model), read_incidents(".")


@pytest.mark.parametrize("options", [{}, {"on_invalid": "drop"}, {"on_invalid": "raise"}])
def test_an_empty_batch_is_no_fault(entry_point, options):
    assert with_empty_batches(None, {}) == with_empty_batches(entry_point, options)


def test_nor_is_it_on_one_of_two_ranks():
    stock, guarded = (run_ranks(with_empty_batches, each, {}) for each in (None, "patch_all"))
    assert guarded == stock


@pytest.mark.parametrize("ignored", [-100, -1])
def test_labels_that_only_the_loss_sees_and_ignores_count_only_in_a_row(entry_point, ignored):
    loop, model = Loop(entry_point, max_skip_rate=0.02, max_consecutive_skips=3), nn.Linear(2, 2)
    model, optimizer = loop.set_up(model, sgd(model))

    def train(*steps):
        for batch, label in steps:
            labels = torch.full([2], label)
            loss = nn.functional.cross_entropy(model(batch), labels, ignore_index=ignored)
            loop.step(loss, optimizer)

    train(*[(X, 0), (X, ignored)] * 6)
    with pytest.raises(safestep.SkipBudgetError, match="max_skip_rate"):
        train(*[(X, 0), (NAN, ignored)] * 3)
    assert len(read_incidents(".")) == 9


def test_an_empty_batch_hides_no_other_fault(entry_point):
    loop, model = Loop(entry_point), nn.Linear(2, 1)
    model, optimizer = loop.set_up(model, sgd(model))
    before = snapshot(model)
    loop.step(model(X[:0]).mean() * model.weight.sum(), optimizer)
    loop.backward(model(X[:0]).mean())
    loop.step(model(X).mean() + torch.nan, optimizer)
    assert not has_moved(model, before)
    assert [each["cause"] for each in read_incidents(".")] == ["gradient", "loss"]


def test_indices_of_a_tensor_subclass_are_checked(entry_point):
    class Tagged(torch.Tensor):
        pass

    loop, model = Loop(entry_point), nn.Embedding(5, 2)
    model, optimizer = loop.set_up(model, sgd(model))
    loop.step((output := model(torch.tensor([1]).as_subclass(Tagged))).sum(), optimizer)
    assert type(output) is Tagged
    with pytest.raises(safestep.BadIndexError, match="index 99 is out of range"):
        loop.step(model(torch.tensor([99]).as_subclass(Tagged)).sum(), optimizer)


def test_a_meta_copy_may_run_within_a_step(entry_point):
    loop, model, ids = Loop(entry_point), nn.Embedding(5, 2), torch.tensor([1])
    model, optimizer = loop.set_up(model, sgd(model))
    before = snapshot(model)
    loop.backward(model(ids).sum())
    nn.Embedding(5, 2, device="meta")(ids.to("meta")).sum().backward()
    optimizer.step()
    assert has_moved(model, before)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_a_compressed_sparse_parameter(entry_point):
    loop, model = Loop(entry_point), nn.ParameterList([torch.eye(2).to_sparse_csr()])
    _, optimizer = loop.set_up(model, torch.optim.SGD(model.parameters(), lr=1.0, foreach=False))
    for batch in (NAN, X):
        loop.step(torch.sparse.mm(model[0], batch).sum(), optimizer)
    assert model[0].values().tolist() == [-2, -7]


def test_per_sample_gradients_that_are_set_by_hand(entry_point):
    def loss_of(parameters, row):
        return torch.func.functional_call(model, parameters, (row[None],)).sum()

    loop, model = Loop(entry_point), nn.Linear(2, 1)
    _kept, optimizer = loop.set_up(model, sgd(model))
    moved = []
    for batch in (NAN, X):
        before, per_sample = (
            snapshot(model),
            torch.func.vmap(torch.func.grad_and_value(loss_of), (None, 0)),
        )
        gradients, losses = per_sample(dict(model.named_parameters()), batch)
        loop.check(losses)
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name].mean(0).detach()
        optimizer.step()
        moved.append(has_moved(model, before))
    assert moved == [False, True]


def catch_an_index_error():
    class Model(nn.Embedding):
        def forward(self, ids):
            try:
                return super().forward(ids)
            except IndexError:
                return super().forward(ids * 0)

    loop, model, unknown = Loop("protect"), Model(5, 2), torch.tensor([12])
    wrapped, optimizer = loop.set_up(model, sgd(model))
    assert torch.equal(model.eval()(unknown)[0], model.weight[0])
    with pytest.raises(safestep.BadIndexError, match=r"`except IndexError`.*replace them before"):
        loop.step(wrapped.train()(unknown).sum(), optimizer)


def test_on_several_ranks_a_model_that_catches_its_own_index_error_is_told_the_way_out():
    run_ranks(catch_an_index_error)


FIT = """
import sys, torch, safestep
safestep.patch_all()
callback = safestep.SafeStepCallback()
import {used} as pl

class Module(pl.LightningModule):
    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

module = Module()
module.layer = torch.nn.Linear(2, 1)
trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[callback])
trainer.fit(module, torch.utils.data.DataLoader(torch.full((1, 2), torch.nan)))
print("imported the other:", "{other}" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("used", "other"),
    [("lightning.pytorch", "pytorch_lightning"), ("pytorch_lightning", "lightning")],
)
def test_only_the_lightning_namespace_that_the_script_uses_is_imported(used, other, tmp_path):
    output = launch([sys.executable, "-c", FIT.format(used=used, other=other)], tmp_path).stdout
    assert "safestep: skipped step 1" in output
    assert "imported the other: False" in output
