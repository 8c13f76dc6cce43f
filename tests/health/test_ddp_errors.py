"""DDP's errors get names and a cure, and stay the errors that they are without safestep."""

import re

import pytest
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import safestep
from tests import tiny_models
from tests.harm.entry_points import Loop, sgd
from tests.health.support import fit_with_lightning, on_ranks, rows, trainer_for


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.body, self.pooler, self.head = nn.Linear(2, 2), nn.Linear(2, 3), nn.Linear(2, 1)
        self.reentrant = reentrant

    def forward(self, x):
        hidden = self.body(self.frozen(x))
        if self.reentrant is not None:
            hidden = checkpoint(self.pooler, hidden, use_reentrant=self.reentrant)[:, :2]
        return self.head(hidden)


def train(is_guarded, searches=False, reentrant=None, freezes=None, penalizes=False):
    """Returns the error, if there is one."""
    loop, model = Loop("patch_all" if is_guarded else None), Net(reentrant)
    model.pooler.requires_grad_(freezes != "before")
    model.frozen.requires_grad_(freezes == "after")
    wrapped = DistributedDataParallel(model, find_unused_parameters=searches)
    if freezes == "after":
        model.pooler.requires_grad_(False)
    optimizer = sgd(model)
    try:
        for step in range(3):
            penalty = model.pooler.weight.sum() if penalizes else 0
            loop.step(wrapped(rows(step)).square().mean() + penalty, optimizer)
    except RuntimeError as error:
        # Either of the pooler's parameters may be the first to be marked twice.
        return type(error), re.sub(r"index \d", "", str(error))
    return None


def run(*arguments):
    job, found = on_ranks(train, True, *arguments)
    assert job.results == on_ranks(train, False, *arguments)[0].results
    assert job.output.count("safestep: DDP fails") == len(found) == bool(job.results[0])
    return found


@pytest.mark.parametrize("freezes", [None, "after"])
def test_unused_parameters_are_named(freezes):
    text = run(False, None, freezes)["ddp-unused-parameters"]
    assert "gave no gradient to pooler.weight, pooler.bias.\n" in text
    assert "requires_grad_(False) before DDP wraps" in text
    assert "find_unused_parameters=True in DistributedDataParallel" in text


def test_reentrant_checkpointing_and_the_search_are_named():
    text = run(True, True)["ddp-ready-twice"]
    assert re.search(r"the gradient of pooler\.\w+ as ready twice", text)
    assert "use_reentrant=False" in text
    assert "find_unused_parameters=False in DistributedDataParallel" in text


def test_checkpointing_is_not_blamed_where_there_is_none():
    text = run(True, None, None, True)["ddp-ready-twice"]
    assert "the gradient of pooler.weight as ready twice" in text
    assert "outside the model's forward()" in text
    assert "reentrant" not in text


CURES = {
    "frozen in time": (False, None, "before"),
    "searched for": (True,),
    "not reentrant": (True, False),
    "no search": (False, True),
}


@pytest.mark.parametrize("cure", CURES)
def test_each_cure_works_and_gets_no_word(cure):
    job, found = on_ranks(train, True, *CURES[cure])
    assert (job.results, found) == ([None, None], {})


def fail_in_trainer():
    safestep.patch_all()
    model = tiny_models.llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    options = {"max_steps": 2, "ddp_backend": "gloo", "ddp_find_unused_parameters": True}
    with pytest.raises(RuntimeError, match="Expected to mark a variable ready only once"):
        trainer_for(model, **options).train()


def fail_in_lightning():
    batches = [rows(step) for step in range(4)]
    with pytest.raises(RuntimeError, match="parameters that were not used in producing"):
        fit_with_lightning(Net(), sgd, batches, strategy="ddp", devices=2)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (fail_in_trainer, ["of model.layers.", "ddp_find_unused_parameters=False in Training"]),
        (fail_in_lightning, ["to model.pooler.weight", "DDPStrategy(find_unused_parameters=True)"]),
    ],
)
def test_a_framework_is_told_its_own_setting(program, words):
    (text,) = on_ranks(program)[1].values()
    assert [each for each in words if each not in text] == []
