"""Under on_bad_sample="skip", a row that is not finite costs one step, and no good row is lost."""

import json
import math
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset, default_collate

import safestep
from safestep.samples.flaws import flaws_of
from tests.harm.entry_points import Loop, is_finite, sgd, values_of
from tests.harness import run_ranks
from tests.samples import programs
from tests.samples.programs import BAD, Clips, incidents, train


def skipping(entry_point="patch_all", **options):
    return Loop(entry_point, on_bad_sample="skip", **options)


def steps_lost():
    return sum(each["kind"] == "step" for each in incidents())


def rows_left_out():
    return sorted({each["dataset_row"] for each in incidents() if each["kind"] == "sample"})


def rows_in(batches):
    return {row for batch in batches for row in batch}


def all_but(*rows):
    return set(range(32)) - set(rows)


def test_a_row_costs_one_step_and_a_neighbour_then_stands_in(entry_point, caplog):
    model, seen = train(skipping(entry_point), DataLoader(Clips(), 4), epochs=3)
    assert [seen[5], seen[13], seen[21]] == [[20, 21, 22, 23], *[[20, 20, 22, 23]] * 2]
    assert steps_lost() == 1 and is_finite(model)
    (incident,) = incidents()[1:]
    assert (incident["dataset_row"], incident["non_finite"]) == (BAD, ["audio is NaN"])
    assert "skipped dataset row 21 on rank 0, as it has cost a step" in caplog.text


def test_without_the_option_it_costs_a_step_in_each_epoch_and_the_error_names_the_option():
    with pytest.raises(safestep.SkipBudgetError, match='With on_bad_sample="skip", a sample'):
        train(Loop("protect", max_skip_rate=0.02), DataLoader(Clips(), 4), epochs=3)
    assert steps_lost() == 3 and rows_left_out() == []


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_persistent_workers_learn_of_it(start):
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    loader = DataLoader(Subset(Clips(bad=(3, BAD)), range(31, -1, -1)), 4, **workers)
    _, seen = train(skipping(), loader, epochs=2)
    assert len(seen) == 16 and rows_in(seen[8:]) == all_but(3, BAD)
    assert steps_lost() == 2 and rows_left_out() == [3, BAD]


def test_a_row_whose_micro_batch_was_dropped_is_left_out():
    loop, model, seen = skipping(on_invalid="drop"), programs.Listener(), []
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.001))
    for _ in range(2):
        for batch in DataLoader(Clips(), 4):
            loop.backward(wrapped(batch["audio"]))
            seen.append(batch["number"].tolist())
        optimizer.step()
        optimizer.zero_grad()
    assert [each["action"] for each in incidents()] == ["drop", "skip"]
    assert rows_in(seen[8:]) == all_but(BAD)


def test_a_bad_row_does_not_stand_in_for_another():
    _, seen = train(skipping(), DataLoader(Clips(bad=(0, 20, 21), unreadable=(22,)), 1), epochs=2)
    assert len(seen) == 64 and rows_in(seen[32:]) == all_but(0, 20, 21, 22)
    assert steps_lost() == 3


def backwards(samples):
    return default_collate(samples[::-1])


def mixed(samples):
    batch = default_collate(samples)
    return batch | {"audio": (batch["audio"] + batch["audio"].flip(0)) / 2}


def emptying(samples):
    return default_collate([{key: each.pop(key) for key in list(each)} for each in samples])


@pytest.mark.parametrize("collate", [backwards, mixed, emptying])
def test_a_collate_function_that_moves_or_mixes_rows_costs_no_good_row(collate):
    _, seen = train(skipping(), DataLoader(Clips(), 4, collate_fn=collate), epochs=2)
    assert rows_in(seen[8:]) == all_but(BAD) and steps_lost() == 1
    named = [each.get("dataset_row") for each in incidents()[0]["losses"][0]["samples"]]
    assert named == ([None, None] if collate is mixed else [BAD])


def test_a_row_is_found_though_the_script_changes_every_value():
    _, seen = train(skipping(), DataLoader(Clips(), 4), lambda b: b["audio"] * 2 - 1, epochs=2)
    assert rows_in(seen[8:]) == all_but(BAD) and steps_lost() == 1


def test_a_nan_that_the_script_makes_costs_no_row():
    def spoil(batch):
        return batch["audio"].masked_fill(batch["number"][:, None] == BAD, torch.nan)

    _, seen = train(skipping(), DataLoader(Clips(bad=()), 4), spoil, epochs=2)
    assert rows_in(seen[8:]) == all_but() and steps_lost() == 2


def test_the_same_row_of_another_dataset_or_once_mended_is_kept():
    loop, clips = skipping(), Clips()
    train(loop, DataLoader(clips, 4))
    assert rows_in(train(loop, DataLoader(Clips(bad=()), 4))[1]) == all_but()
    clips.audio[BAD] = 1.0
    assert rows_in(train(loop, DataLoader(clips, 4))[1]) == all_but()


def test_a_prediction_without_gradients_gets_its_own_row():
    loader = DataLoader(Clips(), 4)
    train(skipping(), loader)
    with torch.no_grad():
        assert rows_in(batch["number"].tolist() for batch in loader) == all_but()


def regress(loop, inputs, targets, loss_of, epochs=2):
    model, seen = torch.nn.Linear(4, 1), []
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.01))
    for _ in range(epochs):
        for x, y, rows in DataLoader(TensorDataset(inputs, targets, torch.arange(32)), 4):
            loop.step(loss_of(wrapped(x)[:, 0], y), optimizer)
            seen.append(rows.tolist())
    return values_of(model), seen, torch.rand(1).item()


def some_missing():
    return torch.tensor([1.0, torch.nan] * 16)


def where_known(scores, targets):
    return (scores - targets)[~targets.isnan()].square().mean()


def test_missing_labels_that_the_loss_leaves_out_train_as_without_safestep():
    data = Clips(bad=()).audio, some_missing(), where_known
    assert regress(Loop(None), *data) == regress(skipping(), *data) and incidents() == []


@pytest.mark.parametrize("bad", [0, 20])
def test_missing_labels_beside_a_bad_row_are_kept(bad):
    _, seen, _ = regress(skipping(), Clips(bad=(bad,)).audio, some_missing(), where_known)
    assert rows_in(seen[8:]) == all_but(bad) and steps_lost() == 1


def test_a_target_that_spoils_only_the_gradient_is_left_out():
    def masked_too_late(scores, targets):
        return torch.where(targets.isnan(), 0, (scores - targets).square()).mean()

    targets = torch.ones(32).index_fill(0, torch.tensor(BAD), torch.nan)
    _, seen, _ = regress(skipping(), Clips(bad=()).audio, targets, masked_too_late)
    assert rows_in(seen[8:]) == all_but(BAD)
    assert [each["cause"] for each in incidents()] == ["gradient", "bad-sample"]


class Noisy(Clips):
    def __getitem__(self, row):
        return super().__getitem__(row) | {"noise": [random.random() for _ in range(row)][:0]}


def test_leaving_a_row_out_does_not_shift_the_random_streams():
    def draws(loop):
        random.seed(0)
        train(loop, DataLoader(Noisy(), 4), epochs=2)
        return random.random()

    assert draws(Loop(None)) == draws(skipping()) and rows_left_out() == [BAD]


def test_the_bound_on_lost_samples_holds():
    loader = DataLoader(Clips(bad=range(20, 23)), 4)
    with pytest.raises(safestep.SkipBudgetError, match=r"too many samples were left out .*NaN"):
        train(skipping(max_skip_rate=0.02), loader, epochs=5)


@pytest.mark.parametrize(
    ("sample", "flaws"),
    [
        ({"x": torch.ones(2), "text": "nan", "ids": [1, None], "empty": torch.ones(0)}, []),
        ({"x": torch.full((9,), 6e4, dtype=torch.float16)}, []),
        ({"score": math.nan, "mask": [0, -math.inf]}, ["mask is minus infinity", "score is NaN"]),
        ({"a": {"frames": [[1.0], [math.nan]]}}, ["a.frames is NaN"]),
        ((np.array([1, np.inf]), np.float32("nan")), ["item 0 is infinite", "item 1 is NaN"]),
        (torch.tensor(torch.nan).bfloat16(), ["the sample is NaN"]),
    ],
)
def test_the_flaws_of_a_sample(sample, flaws):
    assert flaws_of(sample) == flaws


def train_on_ranks(entry_point):
    data = Clips(bad=(3, BAD))
    sampler = DistributedSampler(data)

    class Reshuffled(DataLoader):
        def __iter__(self):
            sampler.set_epoch(sampler.epoch + 1)
            return super().__iter__()

    model, seen = train(skipping(entry_point), Reshuffled(data, 4, sampler=sampler), epochs=6)
    torch.distributed.barrier()
    return values_of(model), [len(each) for each in seen], steps_lost(), rows_in(seen[4:])


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
def test_every_rank_leaves_out_a_row_that_one_has_met(entry_point):
    first, second = run_ranks(train_on_ranks, entry_point)
    assert first[:3] == second[:3] and first[1] == [4] * 24 and first[2] <= 2
    assert first[3] | second[3] == all_but(3, BAD)


def resume_on_the_first_rank(state):
    loop, model = skipping("protect"), programs.Listener()
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.001))
    if torch.distributed.get_rank() == 0:
        loop.guards[0].load_state_dict(state)
    for batch in DataLoader(Clips(), 4):
        loop.step(wrapped(batch["audio"]), optimizer)
    return loop.guards[0].state_dict()["skipped"]


def test_the_guards_state_carries_the_rows_to_all_ranks():
    loop = skipping("protect")
    train(loop, DataLoader(Clips(), 4))
    state = json.loads(json.dumps(loop.guards[0].state_dict()))
    assert state["bad_rows"] == [{"dataset": "Clips", "row": BAD, "flaws": ["audio is NaN"]}]
    state["bad_rows"] += [None, {"row": 1}, {"dataset": "Clips", "row": [], "flaws": [1]}]
    assert run_ranks(resume_on_the_first_rank, state) == [1, 1]


class Scorer(programs.Listener):
    def forward(self, audio, score):
        return {"loss": (self.linear(audio)[:, 0] - score).square().mean()}


def test_trainer_loses_no_step_after_a_resume():
    import transformers

    rows = [{"audio": each.tolist(), "score": 1.0} for each in Clips(bad=()).audio]
    for row in range(0, 32, 3):  # more bad micro-batches in a step than an incident describes
        rows[row]["score"] = math.nan
    data = pytest.importorskip("datasets").Dataset.from_list(rows)

    def run(epochs, **resume):
        safestep.patch_all(on_bad_sample="skip")
        batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8}
        arguments = transformers.TrainingArguments(
            "out", use_cpu=True, report_to=[], num_train_epochs=epochs, save_steps=1, **batches
        )
        trainer = transformers.Trainer(Scorer(), arguments, train_dataset=data)
        assert trainer.train(**resume).global_step == epochs and is_finite(trainer.model)
        safestep.unpatch_all()

    run(1)
    run(3, resume_from_checkpoint=True)
    assert steps_lost() == 1 and rows_left_out() == list(range(0, 32, 3))


def test_lightning_loses_no_step_after_a_resume():
    import lightning.pytorch as pl

    class Saving(pl.Callback):
        def on_train_end(self, trainer, _):
            trainer.save_checkpoint("last.ckpt")

    def run(epochs, **resume):
        safestep.patch_all(on_bad_sample="skip")
        trainer = programs.lightning_trainer(max_epochs=epochs, callbacks=[Saving()])
        loader = DataLoader(Clips(bad=(1,)), 4, num_workers=1)
        trainer.fit(programs.lightning_module(), loader, **resume)
        safestep.unpatch_all()

    run(1)
    run(3, ckpt_path="last.ckpt")
    assert steps_lost() == 1 and rows_left_out() == [1]


def return_early():
    safestep.patch_all(on_bad_sample="skip")
    module = programs.lightning_module(returns_early=True)
    programs.lightning_trainer(2, max_epochs=4).fit(module, DataLoader(Clips(), 4, shuffle=True))
    torch.distributed.barrier()
    return values_of(module), steps_lost(), rows_left_out()


def test_a_lightning_step_that_returns_early_loses_one_step():
    first, second = run_ranks(return_early)
    assert first == second and first[1:] == (1, [BAD])
