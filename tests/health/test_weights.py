"""An update that makes the weights non-finite, from finite gradients."""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import safestep
from tests import tiny_models
from tests.contract.runs import read_incidents
from tests.harm.entry_points import NAN, Loop, X, is_finite, sgd, values_of
from tests.harness import cpu_shims
from tests.health.support import (
    findings,
    fit,
    fit_with_lightning,
    mlp,
    on_ranks,
    rank,
    rows,
    trainer_for,
)


class Ruinous(torch.optim.SGD):
    """Its third update leaves a NaN in the first parameter."""

    updates = 0

    def step(self, closure=None):
        loss = super().step(closure)
        self.updates += 1
        if self.updates == 3:
            first = self.param_groups[0]["params"][0].data
            getattr(first, "_local_tensor", first).view(-1)[0] = torch.nan
        return loss


def ruinous(model):
    return Ruinous(model.parameters(), lr=0.1)


def test_the_next_vote_stops_and_blames_the_update(entry_point):
    loop, model = Loop(entry_point), mlp()
    with pytest.raises(safestep.InvalidStepError) as error:
        fit(loop, *loop.set_up(model, ruinous(model)), 6)
    assert "1 of 17 weights are not finite after the update of step 3" in str(error.value)
    assert "first in 0.weight" in str(error.value)
    assert [(i["action"], i["cause"]) for i in read_incidents(".")] == [("raise", "weights")]


class Extrapolating(torch.optim.Optimizer):
    """Like most wrappers, it shares the inner one's groups and never calls its base's __init__."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    def zero_grad(self):
        self.optimizer.zero_grad()

    @torch.no_grad()
    def step(self):
        gradients = {each: each.grad.clone() for each in self.param_groups[0]["params"]}
        self.optimizer.step()
        for parameter, gradient in gradients.items():
            parameter -= 0.01 * gradient


@pytest.mark.parametrize("next_comes", ["a vote", "a save"])
def test_weights_that_a_wrapper_ruins_in_a_skipped_step_are_found(next_comes):
    loop, model = Loop("patch_all"), mlp()
    optimizer = Extrapolating(sgd(model))
    fit(loop, model, optimizer, 2)
    loop.step(model(NAN).sum(), optimizer)
    with pytest.raises(safestep.InvalidStepError, match=r"(?s)step 3, which SGD skipped.*wrapper"):
        fit(loop, model, optimizer, next_comes == "a vote")
        torch.save(model.state_dict(), "last.pt")
    assert not Path("last.pt").exists()


def test_a_wrapper_that_is_given_to_protect_is_skipped_too():
    loop, model = Loop("patch_all"), mlp()
    safestep.protect(model, optimizer := Extrapolating(sgd(model)))
    fit(loop, model, optimizer, 2)
    before = values_of(model)
    loop.step(model(NAN).sum(), optimizer)
    assert values_of(model) == before
    fit(loop, model, optimizer, 2)
    assert is_finite(model) and values_of(model) != before
    assert [each["action"] for each in read_incidents(".")] == ["skip"]


def test_torch_save_keeps_the_good_file_and_saves_other_things(entry_point):
    loop, model = Loop(entry_point), mlp()
    wrapped, optimizer = loop.set_up(model, ruinous(model))
    fit(loop, wrapped, optimizer, 2)
    torch.save({"model": model.state_dict()}, "last.pt")
    good = Path("last.pt").read_bytes()
    fit(loop, wrapped, optimizer, 1)
    for checkpoint in ({"model": model.state_dict()}, model):
        with pytest.raises(safestep.InvalidStepError, match="after the update of step 3"):
            torch.save(checkpoint, "last.pt")
    assert Path("last.pt").read_bytes() == good
    assert list(findings()) == ["non-finite-weights"]
    torch.save({"batch": NAN}, "batch.pt")
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    model.load_state_dict(torch.load("last.pt")["model"])
    fit(loop, wrapped, optimizer, 2)
    torch.save(model.state_dict(), "last.pt")


def test_safetensors_and_save_pretrained_keep_the_good_files():
    loop, model, ids = Loop("patch_all"), tiny_models.llama().train(), torch.arange(8)[None]
    _, optimizer = loop.set_up(model, ruinous(model))
    saves = [
        lambda: save_file(model.state_dict(), "state.safetensors"),
        lambda: save_model(model, "model.safetensors"),
        lambda: model.save_pretrained("out", max_shard_size="4KB"),
    ]
    for step in range(3):
        for save in saves if step == 2 else ():
            save()
        loop.step(model(ids, labels=ids).loss, optimizer)
    good = {path: path.read_bytes() for path in Path().rglob("*.safetensors")}
    assert len(good) > 3
    for save in (*saves, lambda: model.save_pretrained("out")):
        with pytest.raises(safestep.InvalidStepError, match="after the update of step 3"):
            save()
    assert {path: path.read_bytes() for path in Path().rglob("*.safetensors")} == good
    save_file({"batch": NAN}, "batch.safetensors")
    tiny_models.llama().save_pretrained("another")


def test_an_adapter_is_not_saved_either():
    peft = pytest.importorskip("peft")
    loop, ids = Loop("patch_all"), torch.arange(8)[None]
    model = peft.get_peft_model(tiny_models.llama(), peft.LoraConfig(target_modules=["q_proj"]))
    optimizer = Ruinous([each for each in model.parameters() if each.requires_grad], lr=0.1)
    for _ in range(3):
        loop.step(model(ids, labels=ids).loss, optimizer)
    with pytest.raises(safestep.InvalidStepError, match="after the update of step 3"):
        model.save_pretrained("out")
    assert not list(Path().rglob("*.safetensors"))


def test_accelerate_saves_nothing():
    loop, model = Loop("accelerate"), mlp()
    fit(loop, *loop.set_up(model, ruinous(model)), 3)
    with pytest.raises(safestep.InvalidStepError):
        loop.framework.save_state("state")
    with pytest.raises(safestep.InvalidStepError):
        loop.framework.save_model(model, "state")
    assert not Path("state").exists()


def test_silenced_it_saves():
    loop, model = Loop("patch_all", silence=["non-finite-weights"]), mlp()
    fit(loop, *loop.set_up(model, ruinous(model)), 3)
    torch.save(model.state_dict(), "last.pt")
    assert not torch.load("last.pt")["0.weight"].isfinite().all()


def test_a_mask_of_infinities_is_no_ruin(entry_point):
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.mask = nn.Parameter(torch.tensor([0.0, -torch.inf]))

        def forward(self, x):
            return (super().forward(x) + self.mask).logsumexp(-1)

    loop, model = Loop(entry_point), Masked()
    wrapped, optimizer = loop.set_up(model, sgd(model))
    fit(loop, wrapped, optimizer, 9)
    loop.step(wrapped(NAN).sum(), optimizer)
    loop.step(wrapped(X).sum(), optimizer)
    torch.save(model.state_dict(), "last.pt")
    assert [each["action"] for each in read_incidents(".")] == ["skip"]


def test_a_logit_that_is_pruned_beside_other_extreme_weights_is_no_ruin():
    loop, model = Loop("protect"), mlp()
    model.logits = nn.Parameter(torch.zeros(3))
    model.mask = nn.Parameter(torch.tensor([0.0, torch.finfo().min]))
    model.unset = nn.Parameter(torch.full((2,), torch.nan))
    wrapped, optimizer = loop.set_up(model, sgd(model))
    fit(loop, wrapped, optimizer, 3)
    model.logits.data[1] = -torch.inf
    fit(loop, wrapped, optimizer, 6)
    torch.save(model.state_dict(), "last.pt")
    assert findings() == {}


@pytest.mark.parametrize("steps", [3, 9])
def test_trainer_keeps_its_last_good_checkpoint(steps):
    safestep.patch_all()
    model = tiny_models.gpt2()
    trainer = trainer_for(model, max_steps=steps, save_strategy="steps", save_steps=1)
    trainer.args.save_total_limit, trainer.optimizer = 1, ruinous(model)
    with pytest.raises(safestep.InvalidStepError, match="after the update of step 3"):
        trainer.train()
    (kept,) = Path("out").glob("*/model.safetensors")
    assert kept.parent.name == "checkpoint-2"
    assert all(each.isfinite().all() for each in load_file(kept).values())


def test_float16_under_adam_is_foretold_and_does_not_end_well():
    safestep.patch_all()
    with pytest.raises(safestep.InvalidStepError, match="eps=1e-08 rounds to 0"):
        trainer_for(tiny_models.llama().half(), max_steps=1).train()
    assert list(findings()) == ["float16-adam", "non-finite-weights"]


@pytest.mark.parametrize("saves", [True, False])
def test_lightning_neither_saves_nor_ends_well(saves):
    with pytest.raises(safestep.InvalidStepError, match="after the update of step 3"):
        fit_with_lightning(mlp(), ruinous, [X] * 3, enable_checkpointing=saves)
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("fails_after", "error", "is_saved"),
    [(2, KeyError, True), (3, KeyError, False), (None, safestep.InvalidStepError, False)],
)
def test_lightning_saves_on_an_exception_unless_the_weights_are_ruined(
    fails_after, error, is_saved, caplog
):
    import lightning.pytorch as pl

    class Failing(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == fails_after:
                raise KeyError

    safestep.patch_all()
    saver = pl.callbacks.OnExceptionCheckpoint(".")
    with pytest.raises(error):
        fit_with_lightning(mlp(), ruinous, [X] * 5, callbacks=[Failing(), saver])
    assert Path(saver.ckpt_path).exists() == is_saved
    assert ("saves no checkpoint on this exception" in caplog.text) != is_saved
    assert "on_exception" not in vars(saver)


def ruin_one_shard(stage):
    import deepspeed

    loop, model = Loop("patch_all"), mlp()
    optimizer = ruinous(model)
    optimizer.updates = 0 if rank() else -100
    config = cpu_shims.deepspeed_config(stage)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    with pytest.raises(safestep.InvalidStepError) as error:
        for step in range(6):
            engine.backward(loop.check(engine(rows(step)).square().mean()))
            engine.step()
    return str(error.value)


@pytest.mark.parametrize("stage", [2, 3])
def test_all_ranks_stop_for_one_ranks_shard(stage):
    first, second = on_ranks(ruin_one_shard, stage)[0].results
    assert first == second
    assert "not finite after the update of step 3" in first
    assert ("in rank 1's shard" in first) == (stage == 3)


KEPT = []


def end_on_a_ruinous_update():
    loop, model = Loop("patch_all"), mlp()
    KEPT.extend(loop.set_up(model, ruinous(model)))
    fit(loop, *KEPT, 3)
    return is_finite(model)


def test_a_plain_loop_hears_of_it_at_exit():
    job, found = on_ranks(end_on_a_ruinous_update)
    assert job.results == [False, False]
    assert "after the update of step 3" in found["non-finite-weights"]
