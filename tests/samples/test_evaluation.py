"""Rows that spoil an evaluation are named once, and a healthy one says nothing."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

import safestep
from tests.harm.entry_points import Loop, sgd
from tests.samples import programs
from tests.samples.programs import Clips, incidents


def held_out(*empty):
    rows = programs.token_rows(8)
    for row in empty:
        rows[row]["labels"] = [-100] * 6
    return rows


def evaluate_twice(rows, batch_size):
    trainer = programs.hf_trainer(rows, rows, per_device_eval_batch_size=batch_size)
    trainer.evaluate()
    trainer.evaluate()
    return incidents()


def test_trainer_names_each_row_with_a_nan_loss_once():
    (incident,) = evaluate_twice(held_out(4, 5), batch_size=1)
    assert (incident["kind"], incident["cause"]) == ("evaluation", "evaluation-loss")
    assert "not finite on rank 0, in 2 of 8 batches" in incident["message"]
    for row in (4, 5):
        assert f"is dataset row {row} (id: 'doc-{row}')" in incident["message"]


@pytest.mark.parametrize("filters", [True, False])
def test_the_message_says_what_became_of_trainers_own_loss(filters):
    options = {"per_device_eval_batch_size": 1, "logging_nan_inf_filter": filters}
    loss = programs.hf_trainer(held_out(), held_out(4), **options).evaluate()["eval_loss"]
    (incident,) = incidents()
    assert ("Trainer left those batches out" in incident["message"]) == math.isfinite(loss)
    assert ("cannot pick the best checkpoint" in incident["message"]) == math.isnan(loss)


def test_a_row_without_labels_is_named_though_the_loss_is_finite():
    (incident,) = evaluate_twice(held_out(6), batch_size=4)
    assert incident["cause"] == "evaluation-labels"
    assert "Row 2 of that batch is dataset row 6" in incident["message"]


def test_a_healthy_evaluation_says_nothing():
    assert evaluate_twice(held_out(), batch_size=4) == []


def test_it_can_be_silenced():
    safestep.patch_all(silence="evaluation-loss")
    assert evaluate_twice(held_out(4), batch_size=1) == []


@pytest.mark.parametrize("bad", [(), (3, 21)])
def test_lightning_names_the_rows_of_a_logged_loss(bad):
    trainer = programs.lightning_trainer(callbacks=[safestep.SafeStepCallback()], max_epochs=2)
    loaders = DataLoader(Clips(bad=()), 16), DataLoader(Clips(bad=bad), 4)
    trainer.fit(programs.lightning_module(), *loaders)
    batches = [batch for incident in incidents() for batch in incident["batches"]]
    assert tuple(batch["samples"][0]["dataset_row"] for batch in batches) == bad


class Scorer(programs.Listener):
    def forward(self, audio):
        return {"loss": super().forward(audio)}


def test_a_hand_written_loop_names_the_first_bad_row(entry_point):
    loop, model = Loop(entry_point), Scorer()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    loop.step(wrapped(torch.ones(1, 4))["loss"], optimizer)
    wrapped.eval()
    with torch.no_grad():
        for batch in DataLoader(Clips(bad=(21, 30)), 4):
            wrapped(batch["audio"])
    (incident,) = incidents()
    assert (
        "audio was not finite in row 1. Row 1 of that batch is dataset row 21"
        in incident["message"]
    )


def test_without_a_loader_the_row_is_said_to_be_unknown():
    loop, model = Loop("protect"), Scorer()
    loop.set_up(model, sgd(model))
    with torch.no_grad():
        model.eval()(torch.full((1, 4), torch.nan))
    assert "in row 0. The dataset row is not known" in incidents()[0]["message"]
