"""Guards, optimizers, threads, workers and other models never see each other's evidence."""

import copy
import re
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import safestep
from tests.contract.runs import read_incidents
from tests.harm.entry_points import NAN, Loop, X, has_moved, is_finite, sgd, snapshot, updates_of


def test_one_models_bad_index_skips_its_own_step_and_no_other(entry_point):
    loop = Loop(entry_point, on_bad_index="skip")
    pairs = [loop.set_up(model, sgd(model)) for model in (nn.Embedding(5, 2), nn.Embedding(5, 2))]
    before = [snapshot(model) for model, _ in pairs]
    losses = [
        model(torch.tensor([id])).sum() for (model, _), id in zip(pairs, (1, 99), strict=True)
    ]
    for number, (loss, (_, optimizer)) in enumerate(zip(losses, pairs, strict=True)):
        loop.step(loss, optimizer, number)
    assert [has_moved(pair[0], old) for pair, old in zip(pairs, before, strict=True)] == [
        True,
        False,
    ]


def test_a_label_belongs_to_the_model_that_made_the_scores(entry_point):
    loop = Loop(entry_point, on_bad_index="skip")
    pairs = [loop.set_up(model, sgd(model)) for model in (nn.Linear(2, 3), nn.Linear(2, 3))]
    before = [snapshot(model) for model, _ in pairs]
    scores = [model(X) for model, _ in pairs]
    for number, label in enumerate((7, 1)):
        loss = functional.cross_entropy(scores[number], torch.tensor([0, label]))
        loop.step(loss, pairs[number][1], number)
    assert [has_moved(pair[0], old) for pair, old in zip(pairs, before, strict=True)] == [
        False,
        True,
    ]


def test_a_spike_is_seen_beside_another_guards_clipping(entry_point):
    loop = Loop(entry_point, spike_factor=10)
    pairs = [loop.set_up(m, sgd(m, 1e-6)) for m in (nn.Linear(2, 1), nn.Linear(2, 1))]
    for step in range(25):
        for number, (model, _) in enumerate(pairs):
            loop.backward(model(X).sum() * (1e4 if (step, number) == (24, 1) else 1), number)
        for model, _ in pairs:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for _, optimizer in pairs:
            optimizer.step()
            optimizer.zero_grad()
    (incident,) = read_incidents(".")
    assert (incident["cause"], incident["optimizer"]) == ("spike", "number 2, SGD over Linear")


def test_one_optimizer_over_two_guarded_models_votes_once():
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = sgd(nn.ModuleList([first, second]))
    guard, _ = safestep.protect(first, optimizer), safestep.protect(second, optimizer)
    moved = []
    for batch in (NAN, X, X):
        before = snapshot(first)
        guard.check(second(first(batch)).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        moved.append(has_moved(first, before))
    assert moved == [False, True, True]
    assert (guard.state_dict()["steps"], guard.state_dict()["skipped"]) == (3, 1)


def test_a_fault_in_one_optimizers_open_window_waits_for_that_optimizer(entry_point):
    loop, parts = Loop(entry_point), nn.ModuleDict({"g": nn.Linear(2, 1), "d": nn.Linear(2, 1)})
    _, slow, fast = loop.set_up(parts, sgd(parts["g"]), sgd(parts["d"]))
    before = {name: snapshot(part) for name, part in parts.items()}
    loop.backward(parts["g"](X).sum() + torch.inf)
    loop.step(parts["d"](X).sum(), fast)
    loop.step(parts["g"](X).sum(), slow)
    assert (has_moved(parts["d"], before["d"]), has_moved(parts["g"], before["g"])) == (True, False)
    assert re.fullmatch(
        r"number 1, SGD over (ModuleDict.g|Linear)", read_incidents(".")[0]["optimizer"]
    )


def test_a_healthy_generator_does_not_hide_its_critics_run_of_skips(entry_point):
    loop = Loop(entry_point, max_skip_rate=1, max_consecutive_skips=3)
    (maker, maker_optimizer), (critic, critic_optimizer) = (
        loop.set_up(model, torch.optim.Adam(model.parameters()))
        for model in (nn.Linear(2, 2), nn.Linear(2, 1))
    )
    with pytest.raises(safestep.SkipBudgetError, match=r"4 steps in a row .* number 2, Adam"):
        for real in [X, NAN, X] + [NAN] * 9:
            fake = maker(X)
            critic_optimizer.zero_grad()
            loop.step(critic(fake.detach()).mean() - critic(real).mean(), critic_optimizer, 1)
            loop.step(-critic(fake).mean(), maker_optimizer, 0)
    assert (updates_of(maker_optimizer), updates_of(critic_optimizer)) == (6, 2)


def test_a_frozen_critics_statistics_do_not_keep_the_generators_nan(entry_point):
    loop, maker, critic = Loop(entry_point), nn.Linear(2, 2), nn.BatchNorm1d(2)
    (maker, optimizer), (critic, _kept) = (loop.set_up(m, sgd(m)) for m in (maker, critic))
    critic.requires_grad_(False)
    loop.step(critic(maker(NAN)).sum(), optimizer, 0)
    assert is_finite(maker) and is_finite(critic)


def test_each_optimizer_has_its_own_spike_history(entry_point):
    loop, parts = Loop(entry_point, spike_factor=10), nn.ModuleList(nn.Linear(2, 1) for _ in "dg")
    _, *optimizers = loop.set_up(parts, *(torch.optim.Adam(p.parameters()) for p in parts))
    for step in range(60):
        which = int(step % 6 == 5)
        loop.step(parts[which](X).sum() * (30 if which else 1), optimizers[which])
    assert list(map(updates_of, optimizers)) == [50, 10]


def test_several_optimizers_counters_are_saved_apart():
    def guarded():
        parts = nn.ModuleList(nn.Linear(2, 1) for _ in range(2))
        optimizers = list(map(sgd, parts))
        return parts, optimizers, safestep.protect(parts, optimizers)

    parts, optimizers, guard = guarded()
    for which, batch in [(0, X), (1, NAN), (1, NAN)]:
        guard.check(parts[which](batch).sum()).backward()
        optimizers[which].step()
    state = guard.state_dict()
    assert (state["skipped"], [each["in_a_row"] for each in state["optimizers"]]) == (2, [0, 2])
    *_kept, resumed = guarded()
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state


def test_a_teachers_forward_pass_does_not_end_the_check_of_labels(entry_point):
    loop, model = Loop(entry_point, on_bad_index="skip"), nn.Linear(2, 3)
    model, optimizer = loop.set_up(model, sgd(model))
    scores, before = model(X), snapshot(model)
    with torch.no_grad():
        model(X), nn.Linear(2, 3)(X)
    loop.step(functional.cross_entropy(scores, torch.tensor([0, 7])), optimizer)
    assert not has_moved(model, before)
    assert read_incidents(".")[0]["cause"] == "label"


@pytest.mark.parametrize("has_backward", [False, True])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_other_models_still_raise_within_an_open_window(entry_point, grad_mode, has_backward):
    loop, model = Loop(entry_point, on_bad_index="skip"), nn.Embedding(5, 3)
    wrapped, _kept = loop.set_up(model, sgd(model))
    average, good = copy.deepcopy(model), torch.tensor([0, 1])
    loss = wrapped(good).sum()
    if has_backward:
        loop.backward(loss)
    with grad_mode():
        with pytest.raises(IndexError, match="index out of range in self"):
            average(good * 99)
        with pytest.raises(IndexError, match="Target 7 is out of bounds"):
            functional.cross_entropy(average(good), good * 7)


def test_another_threads_error_stays_its_own(entry_point):
    loop, model, errors = Loop(entry_point), nn.Embedding(5, 2), []
    wrapped, optimizer = loop.set_up(model, sgd(model))

    def evaluate():
        for table in (model, nn.Embedding(5, 2)):
            with torch.no_grad(), pytest.raises(IndexError) as error:
                table(torch.tensor([99]))
            errors.append(error.type)

    loss, before = wrapped(torch.tensor([1])).sum(), snapshot(model)
    (thread := threading.Thread(target=evaluate)).start()
    thread.join()
    loop.step(loss, optimizer)
    assert errors == [safestep.BadIndexError, IndexError]
    assert has_moved(model, before)


def test_two_threads_train_in_lockstep_and_only_one_has_a_fault():
    safestep.patch_all()
    meet, moved = threading.Barrier(2, timeout=60), {}

    def trial(name, batch):
        model = nn.Linear(2, 1)
        optimizer, before = sgd(model), snapshot(model)
        loss = model(batch).sum()
        for action in (loss.backward, optimizer.step):
            meet.wait()
            action()
        moved[name] = has_moved(model, before)

    threads = [threading.Thread(target=trial, args=each) for each in (("good", X), ("bad", NAN))]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert moved == {"good": True, "bad": False}


@pytest.mark.parametrize("whose_table", ["the dataset's", "the model's"])
def test_a_worker_that_is_forked_within_a_window_raises_its_own_bad_index(entry_point, whose_table):
    loop, model = Loop(entry_point, on_bad_index="skip"), nn.Embedding(5, 2)
    table = model if whose_table == "the model's" else nn.Embedding(5, 2)
    wrapped, _kept = loop.set_up(model, sgd(model))
    loop.backward(wrapped(torch.tensor([1])).sum())
    loader = torch.utils.data.DataLoader(
        [99],
        collate_fn=lambda ids: table(torch.tensor(ids)).detach(),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    batches = iter(loader)
    with pytest.raises(IndexError, match="out of range"):
        next(batches)
    batches._shutdown_workers()  # torch's error holds it in a cycle, whose collection waits 5 s
