"""A custom loss that gathers by label is checked, and every other use of gather is as it was."""

import copy
import pickle

import pytest
import torch
from torch import nn

import safestep
from tests.harm.entry_points import Loop, X, has_moved, sgd, snapshot, values_of
from tests.harness import run_ranks
from tests.samples import programs

GOOD, IGNORED = torch.tensor([[0], [2]]), torch.tensor([[0], [-100]])
SPELLINGS = {
    "method": lambda scores, labels: scores.gather(-1, labels),
    "function": lambda scores, labels: torch.gather(scores, 1, labels),
    "keywords": lambda scores, labels: torch.gather(input=scores, dim=-1, index=labels),
}


def step(loop, wrapped, optimizer, labels, spelling="method"):
    loop.step(-SPELLINGS[spelling](wrapped(X).log_softmax(-1), labels).mean(), optimizer)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_ignored_label_is_named_and_changes_no_weight(entry_point, spelling):
    loop, model = Loop(entry_point), nn.Linear(2, 3)
    prepared = loop.set_up(model, sgd(model))
    step(loop, *prepared, GOOD, spelling)
    before = snapshot(model)
    with pytest.raises(safestep.BadIndexError, match=r"(?s)-100 .* 3 classes.*has no ignore_index"):
        step(loop, *prepared, IGNORED, spelling)
    assert not has_moved(model, before)


def gather_on_two_ranks():
    loop, model = Loop("patch_all", on_bad_index="skip"), nn.Linear(2, 3)
    prepared = loop.set_up(model, sgd(model))
    before = snapshot(model)
    step(loop, *prepared, IGNORED if torch.distributed.get_rank() else GOOD)
    return has_moved(model, before)


def test_all_ranks_skip_for_one_ranks_label():
    assert run_ranks(gather_on_two_ranks) == [False, False]


def test_the_sample_is_named_under_trainer():
    rows = programs.token_rows(8)
    rows[5]["labels"][2] = -100
    trainer = programs.hf_trainer(rows)

    def compute_loss(model, inputs, **_):
        labels = inputs.pop("labels")[:, 1:, None]
        return -model(**inputs).logits[:, :-1].log_softmax(-1).gather(-1, labels).mean()

    trainer.compute_loss = compute_loss
    with pytest.raises(safestep.BadIndexError, match=r"dataset row 5 \(id: 'doc-5'\)"):
        trainer.train()


def test_a_healthy_run_is_as_without_safestep():
    def run(entry_point):
        loop, model = Loop(entry_point), nn.Linear(2, 3)
        prepared = loop.set_up(model, sgd(model))
        for spelling in SPELLINGS:
            step(loop, *prepared, GOOD, spelling)
        return values_of(model)

    assert run(None) == run("patch_all")


def test_a_gather_that_no_step_owns_is_left_to_torch():
    loop, model = Loop("protect"), nn.Linear(2, 3)
    step(loop, *loop.set_up(model, sgd(model)), GOOD)
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.ones(2, 3).gather(-1, IGNORED)


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_library_with_handlers_for_gather_still_gets_its_calls(is_imported_first):
    def library():
        handlers = {torch.gather: "function", torch.Tensor.gather: "method"}

        class Handled(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return handlers[function]

        return X.as_subclass(Handled)

    early, model = library(), nn.Linear(2, 3)
    Loop("protect").set_up(model, sgd(model))
    tensor = early if is_imported_first else library()
    assert (torch.gather(tensor, 1, GOOD), tensor.gather(1, GOOD)) == ("function", "method")


class Picker(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 3)

    def forward(self, x, labels):
        scores = self.linear(x)
        return scores.gather(-1, labels) + torch.gather(scores, 1, labels)


def use_gather_in_every_way(compiles_first):
    if compiles_first:  # dynamo then knows torch's own function, and not ours
        torch.compile(lambda x: x.sin(), backend="eager")(X)
    loop, model = Loop("protect"), Picker()
    expected = model(X, GOOD)
    _, optimizer = loop.set_up(model, sgd(model))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    copies = [compiled, torch.fx.symbolic_trace(model)]
    if hasattr(torch.jit, "script"):  # gone in torch 2.16
        copies += [torch.jit.trace(model, (X, GOOD)), torch.jit.script(model)]
    for each in copies:
        assert torch.equal(each(X, GOOD), expected)
    assert torch.equal(torch.export.export(Picker(), (X, GOOD)).module()(X * 0, GOOD) * 0, GOOD * 0)
    assert torch.vmap(lambda x: x.gather(-1, GOOD))(torch.ones(4, 2, 3)).shape == (4, 2, 1)
    assert pickle.loads(pickle.dumps(torch.gather)) is copy.deepcopy(torch.gather)
    with torch.device("cpu"):  # a mode, which calls the function again
        assert torch.equal(model(X, GOOD), expected)
    unbound = torch.compile(
        lambda x, i: torch.Tensor.gather(x, 1, i), fullgraph=True, backend="eager"
    )
    assert torch.equal(unbound(X, GOOD // 2), X.gather(1, GOOD // 2))
    loop.step(compiled(X, GOOD).sum(), optimizer)
    return torch.equal(model(X, GOOD), expected)


@pytest.mark.parametrize("compiles_first", [False, True])
def test_gather_still_compiles_scripts_traces_and_pickles(compiles_first):
    assert run_ranks(use_gather_in_every_way, compiles_first, world=1, backend=None) == [False]
