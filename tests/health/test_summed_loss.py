"""Losses that Trainer sums over micro-batches. Each verdict is checked against one whole batch."""

import inspect

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import safestep
from tests import tiny_models
from tests.health.support import findings, on_ranks, trainer_for

COUNTS_ITEMS = (
    "num_items_in_batch" in inspect.signature(transformers.Trainer.training_step).parameters
)
PARTS = 4
LOSSES = {
    "mean": lambda scores, labels, items, parts: cross_entropy(scores, labels),
    "mean of its own": lambda scores, labels, items, parts: (
        cross_entropy(scores, labels, reduction="none").sum() / labels.ne(-100).sum()
    ),
    "mean and penalty": lambda scores, labels, items, parts: (
        cross_entropy(scores, labels, reduction="none").mean() + 0.1 * scores.square().mean()
    ),
    "share": lambda scores, labels, items, parts: (
        cross_entropy(scores, labels, reduction="sum") / (items or len(labels))
    ),
    "share as a number": lambda scores, labels, items, parts: (
        cross_entropy(scores, labels) * (len(labels) / int(items or len(labels)))
    ),
    "mean of a mean": lambda scores, labels, items, parts: cross_entropy(scores, labels).mean(),
    "mean of a share": lambda *given: LOSSES["share"](*given).mean(),
    "mean of each GPU's share": lambda *given: torch.stack([LOSSES["share"](*given)] * 2).mean(),
    "divided before the mean": lambda scores, labels, items, parts: (
        cross_entropy(scores, labels, reduction="none") / (parts if items else 1)
    ).mean(),
    "divided by hand": lambda scores, labels, items, parts: (
        cross_entropy(scores, labels) / (parts if items else 1)
    ),
}
SUMMED = ("mean", "mean of its own", "mean and penalty", "mean of a mean")


class OwnLoss(transformers.Trainer):
    loss = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        scores = model(input_ids=inputs["input_ids"]).logits[:, :-1].flatten(0, 1)
        parts = self.args.gradient_accumulation_steps
        return LOSSES[self.loss](
            scores, inputs["labels"][:, 1:].flatten(), num_items_in_batch, parts
        )


def first_loss(loss, parts, is_cured=False, **arguments):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(3, 16, (64, 8), generator=generator)
    model = tiny_models.llama()
    if loss == "model ignores it":
        forward = model.forward
        model.forward = lambda input_ids, labels, **_: forward(input_ids, labels=labels)
    trainer = trainer_for(
        model,
        [{"input_ids": row, "labels": row} for row in rows],
        OwnLoss if loss in LOSSES else None,
        max_steps=2,
        logging_steps=1,
        per_device_train_batch_size=PARTS // parts,
        gradient_accumulation_steps=parts,
        **arguments,
    )
    trainer.loss = loss
    if is_cured:
        trainer.model_accepts_loss_kwargs = False
    trainer.train()
    assert "backward" not in vars(trainer.accelerator)
    return trainer.state.log_history[0]["loss"]


@pytest.mark.parametrize("loss", [*LOSSES, "the model's", "model ignores it"])
def test_it_is_told_exactly_if_the_loss_grows_with_the_micro_batches(loss):
    stock = first_loss(loss, PARTS)
    safestep.patch_all()
    whole, accumulated = first_loss(loss, 1), first_loss(loss, PARTS)
    is_summed = COUNTS_ITEMS and loss in (*SUMMED, "model ignores it")
    assert accumulated == stock == pytest.approx(whole * (PARTS if is_summed else 1), rel=0.01)
    assert list(findings()) == ["summed-loss"] * is_summed
    for text in findings().values():
        assert "4 micro-batches of a step, so the loss and the gradients are 4 times too" in text


def test_the_setting_that_it_names_is_the_cure():
    safestep.patch_all()
    cured = first_loss("mean", PARTS, is_cured=True)
    assert cured == pytest.approx(first_loss("mean", 1), rel=0.01)
    assert findings() == {}


def train_on_ranks(loss):
    safestep.patch_all()
    options = {"ddp_backend": "gloo", "ddp_find_unused_parameters": True}
    # transformers 4 also counts each row's first label, so a share is 7/8 of the cured loss.
    is_cured = loss != "the model's"
    return first_loss(loss, PARTS, **options) / first_loss(loss, 1, is_cured, **options)


@pytest.mark.skipif(not COUNTS_ITEMS, reason="this Trainer always averages")
@pytest.mark.parametrize(("loss", "factor"), [("model ignores it", 8), ("the model's", 1)])
def test_trainers_factor_for_the_ranks_is_counted(loss, factor):
    job, found = on_ranks(train_on_ranks, loss)
    assert job.results[0] == pytest.approx(factor, rel=0.01)
    assert [f"are {factor} times" in text for text in found.values()] == [True] * (factor > 1)
