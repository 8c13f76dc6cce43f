"""A sample whose loading raises is named, and on_bad_sample="skip" goes on past it."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

import safestep
from tests.harm.entry_points import Loop, values_of
from tests.harness import run_job, run_ranks
from tests.samples import programs
from tests.samples.programs import Clips, incidents, train


def clips(*unreadable):
    return Clips(bad=(), unreadable=unreadable)


def skipping(entry_point="patch_all", **options):
    return Loop(entry_point, on_bad_sample="skip", **options)


def rows_named():
    return [incident.get("dataset_row") for incident in incidents()]


def test_a_neighbour_stands_in_and_the_sample_is_named_once(entry_point, caplog):
    _, seen = train(skipping(entry_point), DataLoader(clips(21), 4), epochs=2)
    assert len(seen) == 16 and seen[5] == seen[13] == [20, 20, 22, 23]
    assert rows_named() == [21]
    assert "skipped dataset row 21 on rank 0, as loading it raised OSError: image" in caplog.text


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_whole_batch_is_replaced_by_rows_that_the_sampler_chose(start):
    workers = {"num_workers": 1, "multiprocessing_context": start} if start else {}
    loader = DataLoader(Subset(clips(10, 13), range(10, 15)), 1, **workers)
    _, seen = train(skipping(), loader)
    assert seen == [[11], [11], [12], [12], [14]]
    assert rows_named() == [10, 13]


def test_a_later_incident_knows_of_the_stand_in():
    train(skipping(), DataLoader(Clips(bad=(20,), unreadable=(21,)), 4))
    assert incidents()[1]["losses"][0]["dataset_rows"] == [20, 20, 22, 23]


def test_a_healthy_run_is_as_without_safestep():
    def run(loop):
        model, seen = train(loop, DataLoader(clips(), 4, shuffle=True), epochs=2)
        return values_of(model), seen, torch.rand(1).item()

    assert run(Loop(None)) == run(skipping()) and incidents() == []


def test_an_error_of_the_collate_function_is_raised():
    with pytest.raises(ZeroDivisionError):
        train(skipping(), DataLoader(clips(), 4, collate_fn=lambda _: 1 / 0))


class Flaky(Clips):
    def __getitem__(self, row):
        try:
            return super().__getitem__(row)
        finally:
            self.unreadable = ()


def test_a_passing_error_loses_no_sample_and_is_told():
    _, seen = train(skipping(), DataLoader(Flaky(bad=(), unreadable=(0,)), 4))
    assert seen[0] == [0, 1, 2, 3]
    assert "loaded a batch again" in incidents()[0]["message"]


@pytest.mark.parametrize("batch_size", [1, 16])
def test_a_dataset_that_cannot_be_read_at_all_ends_the_run(batch_size):
    with pytest.raises(safestep.SkipBudgetError, match="image file is truncated"):
        train(skipping(), DataLoader(clips(*range(32)), batch_size))


def test_predictions_get_no_stand_in():
    safestep.patch_all(on_bad_sample="skip")
    module = programs.lightning_module()
    module.predict_step = lambda batch: batch["number"]
    with pytest.raises(OSError, match="truncated"):
        programs.lightning_trainer().predict(module, DataLoader(clips(21), 4))


def test_trainer_trains_past_it_and_does_not_predict_past_it():
    class Rows(list):
        def __getitem__(self, row):
            return super().__getitem__(row) if row != 5 else 1 / 0

    safestep.patch_all(on_bad_sample="skip")
    trainer = programs.hf_trainer(Rows(programs.token_rows(8)))
    assert trainer.train().global_step == 4 and rows_named() == [5]
    with pytest.raises(ZeroDivisionError):
        trainer.predict(trainer.train_dataset)


def fit():
    callback = safestep.SafeStepCallback(safestep.Policy(on_bad_sample="skip"))
    trainer = programs.lightning_trainer(2, callbacks=[callback], max_epochs=2)
    module = programs.lightning_module()
    trainer.fit(module, DataLoader(clips(21), 2))
    torch.distributed.barrier()
    return trainer.global_step, values_of(module), set(rows_named())


def test_lightnings_ranks_stay_in_step():
    first, second = run_ranks(fit)
    assert first == second and (first[0], first[2]) == (16, {21})


def lose_rank_ones_data():
    data = clips(*range(9, 32, 2))
    sampler = DistributedSampler(data, shuffle=False)
    try:
        train(skipping(max_consecutive_skips=2), DataLoader(data, 2, sampler=sampler))
    except safestep.SkipBudgetError as error:
        return str(error)


def test_the_budget_stops_all_ranks_at_one_step():
    first, second = run_job(lose_rank_ones_data).results
    assert first == second
    assert "stopped at step 5: too many samples could not be loaded (3 batches in a row" in first


def failing(kind):
    if kind == "arrow":
        rows = pytest.importorskip("datasets").Dataset.from_dict({"id": list(range(32))})
        return rows.with_transform(lambda batch: {"x": [clips(23)[n] for n in batch["id"]]})
    return Subset(clips(23), range(2, 32)) if kind == "subset" else clips(23)


def error_of(loader):
    batches = iter(loader)
    with pytest.raises(OSError, match="truncated") as caught:
        list(batches)
    list(batches)  # or else torch waits for the worker when the iterator is collected
    lines = str(caught.value).splitlines()
    return caught.type, lines[0], lines[-1], vars(caught.value), torch.rand(1).item()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["plain", "subset", "arrow"])
def test_by_default_the_sample_is_named_and_the_error_is_stocks(kind, workers, caplog):
    def run(entry_point):
        Loop(entry_point)
        context = {"multiprocessing_context": "fork"} if workers else {}
        return error_of(DataLoader(failing(kind), 4, num_workers=workers, **context))

    assert run(None) == run("patch_all") and rows_named() == [23]
    assert "loading dataset row 23 " in caplog.text and "on rank 0 raised OSError (" in caplog.text
    assert 'on_bad_sample="skip" (SAFESTEP_ON_BAD_SAMPLE=skip) would leave it out' in caplog.text


@pytest.mark.slow
def test_of_a_spawned_worker_the_batch_is_named(caplog):
    safestep.patch_all()
    error_of(DataLoader(clips(1), 4, num_workers=1, multiprocessing_context="spawn"))
    assert "the batch of dataset rows 0, 1, 2, 3 raised OSError on rank 0. on_bad" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_of_the_collate_function_is_blamed_on_no_sample(workers, caplog):
    safestep.patch_all()
    batches = iter(DataLoader(clips(), 32, collate_fn=lambda _: 1 / 0, num_workers=workers))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == []
    assert incidents() == [] and "safestep" not in caplog.text


def test_naming_a_sample_does_not_load_it_again():
    safestep.patch_all()
    error_of(DataLoader(Flaky(bad=(), unreadable=(0,)), 4))
    assert rows_named() == [0]


def test_a_script_that_catches_the_errors_gets_stocks_batches_and_few_warnings():
    def run(entry_point):
        Loop(entry_point)
        batches, rows = iter(DataLoader(clips(*range(1, 32, 2)))), []
        for _ in range(32):
            with contextlib.suppress(OSError):
                rows += next(batches)["number"].tolist()
        return rows

    assert run(None) == run("patch_all") == list(range(0, 32, 2))
    assert rows_named() == list(range(1, 17, 2))
