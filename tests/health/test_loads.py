"""A load_state_dict(strict=False) that matches no key, and the loads that only look like it."""

import pytest
import torch
from torch import nn

from tests.harm.entry_points import Loop, sgd
from tests.health.support import findings, fit, mlp, on_ranks, rank


def prefixed(prefix, model=None):
    return {prefix + key: value for key, value in (model or mlp()).state_dict().items()}


def nested():
    return nn.ModuleDict({"model": mlp()})


def after_loading(load, make=mlp, **options):
    loop, model = Loop("patch_all", **options), make()
    load(model)
    loop.set_up(model, optimizer := sgd(model))
    fit(loop, model["model"] if make is nested else model, optimizer, 1)
    return findings()


@pytest.mark.parametrize(
    ("make", "state", "fix"),
    [
        (mlp, prefixed("_orig_mod."), "Remove the prefix '_orig_mod.', and 4 keys match"),
        (mlp, prefixed("module._orig_mod."), "Remove the prefix 'module._orig_mod.', and 4"),
        (nested, prefixed(""), "Add the prefix 'model.', and 4 keys match"),
        (nested, prefixed("module."), "Replace the prefix 'module.' with 'model.', and 4"),
        (mlp, {"model": prefixed(""), "step": 7}, "and not a dict that holds it"),
    ],
)
def test_a_load_that_matches_no_key_is_told_with_its_prefix(make, state, fix):
    results = []
    found = after_loading(lambda m: results.append(m.load_state_dict(state, strict=False)), make)
    assert f"matched none of the {len(state)} keys" in found["unloaded-weights"]
    assert f"The state dict has {next(iter(state))!r}" in found["unloaded-weights"]
    assert fix in found["unloaded-weights"]
    assert results[0].unexpected_keys == list(state)


def test_pretrained_weights_do_not_hide_a_resume_that_loads_nothing():
    def load(model):
        model.load_state_dict(prefixed(""))
        model.load_state_dict(state_dict=prefixed("module."), strict=False)

    assert "Remove the prefix 'module.'" in after_loading(load)["unloaded-weights"]


def only_the_backbone(model):
    model.load_state_dict({"0.bias": torch.zeros(4), "fc.bias": torch.zeros(1)}, strict=False)


def again_without_the_prefix(model):
    assert model.load_state_dict(prefixed("module."), strict=False).unexpected_keys
    model.load_state_dict(prefixed(""), strict=False)


def again_into_the_inner_model(model):
    wrapper = nn.DataParallel(model)
    wrapper.load_state_dict(prefixed(""), strict=False)
    wrapper.module.load_state_dict(prefixed(""))
    model.kept = [wrapper]


def shard_by_shard(model):
    for shard in (prefixed("fc.", nn.Linear(4, 9)), prefixed(""), prefixed("fc.", nn.Linear(4, 9))):
        model.load_state_dict(shard, strict=False)


def with_another_stages_shard(model):
    model.kept = [stage := nested()]
    for shard in (prefixed("model."), prefixed("later.")):
        stage.load_state_dict(shard, strict=False)


def nothing(model):
    model.load_state_dict({}, strict=False)
    model[1].load_state_dict(prefixed(""), strict=False)  # it has no weights


def strictly(model):
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(prefixed("module."))


@pytest.mark.parametrize(
    "load",
    [
        only_the_backbone,
        again_without_the_prefix,
        again_into_the_inner_model,
        shard_by_shard,
        with_another_stages_shard,
        nothing,
        strictly,
    ],
)
def test_a_healthy_load_is_left_alone(load):
    assert after_loading(load) == {}


def test_it_can_be_silenced():
    def load(model):
        model.load_state_dict(prefixed("module."), strict=False)

    assert after_loading(load, silence=["unloaded-weights"]) == {}


def load_a_teacher_on_one_rank():
    loop, model, teacher = Loop("patch_all"), mlp(), mlp().requires_grad_(False)
    teacher.load_state_dict(prefixed("module." * rank()), strict=False)
    fit(loop, *loop.set_up(model, sgd(model)), 17)


def test_another_ranks_load_is_told_once():
    job, found = on_ranks(load_a_teacher_on_one_rank)
    assert list(found) == ["unloaded-weights"]
    assert job.output.count("matched none") == 1
