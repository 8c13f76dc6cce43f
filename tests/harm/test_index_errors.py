"""A bad index raises where it does in stock, or soon after. No clamped result goes unreported."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import safestep
from safestep.integrations.patching import patch_everything
from tests.harm.entry_points import Loop, sgd, values_of
from tests.harness import run_ranks

# Each with the error that torch raises for an index of 5 or more.
LOOKUPS = {
    "embedding": (lambda weight, ids: F.embedding(ids, weight), IndexError),
    "embedding_bag": (lambda weight, ids: F.embedding_bag(ids[None], weight), RuntimeError),
    "cross_entropy": (lambda weight, ids: F.cross_entropy(weight[:2], ids), IndexError),
    "gather": (lambda weight, ids: weight[:2].gather(1, ids[:, None]), RuntimeError),
}


class FallsBackOnRowZero(nn.Embedding):
    def __init__(self, lookup):
        super().__init__(5, 5)
        self.lookup, self.errors = lookup, []

    def forward(self, ids):
        look_up, error_type = LOOKUPS[self.lookup]
        try:
            return look_up(self.weight, ids)
        except error_type as error:
            self.errors.append(str(error))
            return look_up(self.weight, torch.where(ids < 5, ids, 0))


def train_with_unknown_ids(entry_point, lookup):
    loop, model = Loop(entry_point), FallsBackOnRowZero(lookup)
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for step in range(8):
        loop.step(wrapped(torch.tensor([1, step])).square().sum(), optimizer)
    return values_of(model), model.errors


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_model_catches_its_own_error_which_has_both_explanations(entry_point, lookup):
    stock_weights, stock_errors = train_with_unknown_ids(None, lookup)
    weights, errors = train_with_unknown_ids(entry_point, lookup)
    assert weights == stock_weights
    assert len(errors) == 3
    for index, (error, stock_error) in enumerate(zip(errors, stock_errors, strict=True), 5):
        assert f"{index} is out of range for" in error
        assert f"step {index + 1}" in error
        assert stock_error in error


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_an_unchanged_script_gets_torchs_kind_of_error_and_no_other(lookup):
    patch_everything(safestep.Policy(), asked=False)
    (look_up, error_type), model = LOOKUPS[lookup], nn.Embedding(5, 5)
    model.forward = lambda ids: look_up(model.weight, ids)
    optimizer = sgd(model)
    model(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    with pytest.raises(error_type, match="9 is out of range for") as error:
        model(torch.tensor([1, 9]))
    assert isinstance(error.value, IndexError) != isinstance(error.value, RuntimeError)


def test_a_model_catches_its_own_error_in_trainers_evaluation():
    from transformers import TrainingArguments

    class Model(FallsBackOnRowZero):
        def forward(self, ids, labels):
            return {"loss": super().forward(ids).sum()}

    arguments = TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True)
    model, rows = Model("embedding"), [{"ids": 9, "labels": 0}]
    metrics = safestep.SafeTrainer(model, arguments, eval_dataset=rows).evaluate()
    assert metrics["eval_loss"] == pytest.approx(model.weight[0].sum().item())


def predict_after_training(entry_point, calls_in_a_step):
    """Returns the predictions that were made before the error."""
    loop, model = Loop(entry_point), nn.Embedding(5, 1)
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for _ in range(2):
        loop.step(sum(wrapped(torch.tensor([1])) for _ in range(calls_in_a_step)).sum(), optimizer)
    predictions = []
    with pytest.raises(IndexError, match="index 500 is out of range"):
        for index in (500, 1, 2):
            predictions.append(model(torch.tensor([index])).item())
    if dist.is_initialized():
        dist.barrier()
    return len(predictions)


def test_in_one_process_a_prediction_in_training_mode_raises_at_once(entry_point):
    assert predict_after_training(entry_point, 1) == 0


@pytest.mark.parametrize("calls_in_a_step", [1, 2])
def test_on_several_ranks_it_raises_once_the_calls_outnumber_those_of_a_step(calls_in_a_step):
    assert run_ranks(predict_after_training, "patch_all", calls_in_a_step) == [calls_in_a_step] * 2
