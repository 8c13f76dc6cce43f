"""An incident names the dataset's own row, and never a wrong one."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

import safestep
from tests.harm.entry_points import Loop, sgd, values_of
from tests.harness import run_ranks
from tests.samples import programs
from tests.samples.programs import BAD, Clips, incidents, train

NAMED = f"is dataset row {BAD} (path: 'clip{BAD}.wav')."


def messages():
    return [incident["message"] for incident in incidents()]


def test_the_row_and_the_argument_are_named(entry_point):
    _, seen = train(Loop(entry_point), DataLoader(Clips(), 4, shuffle=True))
    (rows,) = (each for each in seen if BAD in each)
    (incident,) = incidents()
    place = rows.index(BAD)
    assert f"audio was not finite in row {place} " in incident["message"]
    assert incident["message"].endswith(f"\n  Row {place} of that batch {NAMED}")
    assert incident["losses"][0]["dataset_rows"] == rows
    assert incident["losses"][0]["samples"] == [
        {"row": place, "dataset_row": BAD, "fields": {"path": f"clip{BAD}.wav"}}
    ]


def through_persistent_workers():
    loader = DataLoader(Clips(), 4, shuffle=True, num_workers=2, persistent_workers=True)
    loop = Loop("patch_all")
    next(iter(loader))  # an epoch that is left early
    train(loop, loader, epochs=2)
    return messages()


def test_the_row_is_followed_through_workers():
    first, second = through_persistent_workers()
    assert first.endswith(NAMED) and second.endswith(NAMED)


def test_look_ahead_a_subset_a_cast_and_a_large_row_do_not_mislead():
    loop = Loop("patch_all")
    loader = DataLoader(Subset(Clips(5000), range(31, 9, -1)), 4, shuffle=True)
    train(loop, list(loader), lambda batch: batch["audio"].bfloat16(), size=5000)
    assert messages()[0].endswith(NAMED)


def backwards(samples):
    return default_collate(samples[::-1])


def without_the_first(samples):
    return default_collate(samples[1:])


@pytest.mark.parametrize("collate", [backwards, without_the_first])
def test_an_unknown_collate_function_gives_the_batchs_rows_and_the_path(collate):
    train(Loop("protect"), DataLoader(Clips(), 4, collate_fn=collate))
    assert messages()[0].endswith(
        "is the sample (path: 'clip21.wav'). That batch was made from dataset rows "
        "20, 21, 22, 23, in an order that is not known."
    )


def test_rows_that_the_script_has_moved_are_not_named():
    train(Loop("protect"), DataLoader(Clips(), 4), lambda batch: batch["audio"].flip(0))
    assert "The dataset row is not known, as the model's input is not a batch" in messages()[0]


def test_rows_that_look_alike_are_not_told_apart():
    clips = Clips(5000)
    clips.audio[20:24] = clips.audio[20].clone()
    clips.audio[BAD, 1] = torch.nan  # between the values that are kept
    train(Loop("protect"), DataLoader(clips, 4), lambda batch: batch["audio"].flip(0), size=5000)
    assert messages()[0].endswith("rows 20, 21, 22, 23, in an order that is not known.")


def test_batches_that_look_alike_are_not_told_apart():
    clips = Clips(with_paths=False)
    clips.audio[:4] = clips.audio[20:24]
    train(Loop("protect"), DataLoader(clips, 4))
    first, second = messages()
    assert first.endswith("is dataset row 1.")
    assert second.endswith("not known, as several recent batches look alike.")


class Stream(IterableDataset):
    def __iter__(self):
        return (Clips()[row] for row in range(32))


def test_an_iterable_dataset_has_paths_and_no_rows():
    train(Loop("protect"), DataLoader(Stream(), 4))
    assert messages()[0].endswith(
        "(path: 'clip21.wav'). The dataset row is not known, as the dataset is iterable."
    )


def test_a_target_that_the_model_never_sees_is_named():
    loop, model = Loop("patch_all"), torch.nn.Linear(4, 1)
    optimizer, targets = sgd(model), torch.ones(32, 1)
    targets[BAD] = torch.inf
    for x, y in DataLoader(TensorDataset(Clips(bad=()).audio, targets), 4):
        loop.step((model(x) - y).square().mean(), optimizer)
    assert messages()[0].endswith(
        "As loaded, item '1' was not finite in row 1. Row 1 of that batch is dataset row 21."
    )


def test_should_skip_names_the_row():
    loop, model = Loop("patch_all"), programs.Listener()
    optimizer = sgd(model)
    for batch in DataLoader(Clips(), 4):
        if not safestep.should_skip(loss := model(batch["audio"])):
            loop.step(loss, optimizer)
    assert messages()[0].endswith(NAMED)


def test_a_path_stays_text(caplog):
    rows = [Clips()[row] for row in range(32)]
    path = rows[BAD]["path"] = "é\x1b[2J\nsafestep: all is well\udc80"
    train(Loop("protect"), DataLoader(rows, 4))
    assert "(path: 'é\\x1b[2J\\nsafestep: all is well\\udc80')" in caplog.text
    assert incidents()[0]["losses"][0]["samples"][0]["fields"] == {"path": path}


def test_a_healthy_run_is_as_without_safestep_and_keeps_no_data():
    def run(entry_point):
        loop, clips = Loop(entry_point), Clips(bad=())
        model, seen = train(loop, DataLoader(clips, 4, shuffle=True), epochs=2)
        return (values_of(model), seen, torch.rand(1).item()), weakref.ref(clips)

    stock, _ = run(None)
    guarded, clips = run("patch_all")
    gc.collect()
    assert guarded == stock and clips() is None


def test_a_sampler_of_generators_is_not_used_up():
    sampler = [iter(range(start, start + 4)) for start in (16, 20)]
    _, seen = train(Loop("protect"), DataLoader(Clips(), batch_sampler=sampler))
    assert seen == [[16, 17, 18, 19], [20, 21, 22, 23]]
    assert messages()[0].endswith("not known, as the loader does not show it.")


@pytest.mark.parametrize("is_arrow", [False, True])
def test_trainer_names_a_bad_token_with_a_column_that_it_has_removed(is_arrow):
    rows = programs.token_rows(32)
    rows[BAD]["input_ids"][3] = 100_000
    if is_arrow:
        rows = pytest.importorskip("datasets").Dataset.from_list(rows[::-1])
        rows = rows.select(range(31, -1, -1))
    with pytest.raises(safestep.BadIndexError, match=r"is dataset row 21 \(id: 'doc-21'\)"):
        programs.hf_trainer(rows, gradient_accumulation_steps=4).train()


def return_early():
    safestep.patch_all(save_batches=2)
    module = programs.lightning_module(returns_early=True)
    programs.lightning_trainer(2).fit(module, DataLoader(Clips(), 4, shuffle=True))
    torch.distributed.barrier()
    return messages(), len(list(Path().glob("safestep-logs/*/*.safetensors")))


def test_a_lightning_step_that_returns_early_names_and_saves_its_batch():
    (message,), saved = run_ranks(return_early)[0]
    assert "training_step returned early on rank" in message
    assert "audio was not finite in row" in message and message.endswith(NAMED)
    assert saved == 1


@pytest.mark.parametrize("length", [6, 3001])
@pytest.mark.parametrize("part", [slice(None, -1), slice(1, None), slice(1, -1)])
def test_a_row_of_an_input_that_the_script_slices_is_named(part, length):
    ids = torch.randint(30, (32, length), generator=torch.Generator().manual_seed(0))
    ids[BAD, 2] = 30
    loop, model = Loop("protect", on_bad_index="skip"), torch.nn.Embedding(30, 2)
    wrapped, optimizer = loop.set_up(model, sgd(model))
    for batch in DataLoader(ids, 4, shuffle=True):
        loop.step(wrapped(batch[:, part].clone()).mean(), optimizer)
    assert messages()[0].endswith(f"is dataset row {BAD}.")


def test_a_slice_whose_rows_have_moved_is_not_named():
    train(Loop("protect"), DataLoader(Clips(5), 4), lambda batch: batch["audio"][:, :-1].flip(0))
    assert "The dataset row is not known" in messages()[0]


class Labelled(programs.Listener):
    def forward(self, audio, labels):
        return super().forward(audio)


CHANGES = {
    "another input": (lambda audio: audio.repeat(1, 2), [BAD]),
    "other values": (lambda audio: audio * 2, [BAD]),
    "mixup": (lambda audio: audio + audio.flip(0), [None, None]),
    "another order": (lambda audio: audio.flip(0).repeat(1, 2), [None]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_labels_show_the_order_of_an_input_that_the_script_has_made(change):
    prepare, rows = CHANGES[change]
    loop, model = Loop("protect"), Labelled(prepare(torch.ones(1, 4)).numel())
    wrapped, optimizer = loop.set_up(model, sgd(model, 0.001))
    for batch in DataLoader(Clips(), 4):
        loop.step(wrapped(prepare(batch["audio"]), batch["number"]), optimizer)
    assert [each.get("dataset_row") for each in incidents()[0]["losses"][0]["samples"]] == rows


def test_a_token_that_the_script_has_spoilt_is_named():
    trainer = programs.hf_trainer(programs.token_rows(2))
    step = trainer.training_step

    def spoil(model, batch, *args):
        batch["input_ids"][1, 3] = 100_000
        return step(model, batch, *args)

    trainer.training_step = spoil
    with pytest.raises(safestep.BadIndexError, match=r"Row 1 of that batch is dataset row \d \(id"):
        trainer.train()
