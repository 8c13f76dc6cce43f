"""Healthy runs get the start-up line and nothing else, and end with the same weights."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel

import safestep
from tests import tiny_models
from tests.contract.runs import digest, train
from tests.contract.setups import over
from tests.contract.toy import Plan, Setup
from tests.health.support import mlp, on_ranks, rows, trainer_for

STEPS = 66  # past four checkups, and two readings of the loss


def with_trainer(model, name="gpt2", **arguments):
    data = [tiny_models.example(name, n) for n in range(64)]
    arguments = {"learning_rate": 1e-3, "ddp_backend": "gloo", **arguments}
    trainer_for(model, data, max_steps=STEPS, **arguments).train()
    return model


def warm_up_from_0():
    return with_trainer(tiny_models.gpt2(), warmup_steps=10_000, learning_rate=1e-5)


def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return with_trainer(peft.get_peft_model(tiny_models.llama(), config))


def mixture_of_experts():
    torch.manual_seed(0)
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=32, num_local_experts=16, **size, **heads)
    return with_trainer(transformers.MixtralForCausalLM(config), ddp_find_unused_parameters=True)


def layerdrop():
    config = tiny_models.wav2vec2().config
    config.layerdrop, config.num_hidden_layers = 0.5, 3
    model = transformers.Wav2Vec2ForCTC(config)
    model.freeze_feature_encoder()
    return with_trainer(model, "wav2vec2", ddp_find_unused_parameters=True)


def gan():
    torch.manual_seed(0)  # so that all ranks draw the same noise
    models = nn.ModuleList([nn.Linear(2, 2), mlp()])
    generator, critic = map(DistributedDataParallel, models)
    first, second = (torch.optim.Adam(each.parameters(), 0.02) for each in models)
    for step in range(2 * STEPS):
        fake = generator(torch.randn(4, 2))
        second.zero_grad()
        scores = critic(torch.cat([rows(step) + 2, fake.detach()]))
        (softplus(-scores[:4]) + softplus(scores[4:])).mean().backward()
        second.step()
        first.zero_grad()
        softplus(-critic(fake)).mean().backward()
        first.step()
    return models


def weights_after(program, is_guarded):
    if is_guarded:
        safestep.patch_all()
    return list(map(digest, program().parameters()))


def assert_only_the_start_was_told(job, found):
    assert found == {}
    said = [line for line in job.output.splitlines() if "safestep: " in line]
    said = [line for line in said if "does not enforce a new timeout" not in line]  # old gloo
    assert said
    assert [line for line in said if "safestep: guarding " not in line] == []


@pytest.mark.parametrize("program", [warm_up_from_0, lora, mixture_of_experts, layerdrop, gan])
@pytest.mark.slow
def test_a_healthy_program_hears_nothing(program):
    if program is lora:
        pytest.importorskip("peft")
    job, found = on_ranks(weights_after, program, True)
    assert_only_the_start_was_told(job, found)
    if program in (gan, layerdrop):
        assert job.results == on_ranks(weights_after, program, False)[0].results


def fine_tune_distilgpt2(steps, tokens, trained_part):
    """On Python's own manual, with Trainer's defaults."""
    name = "distilbert/distilgpt2"
    safestep.patch_all()
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.requires_grad_(False).get_submodule(trained_part).requires_grad_(True)
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    ids = torch.tensor(encode(" ".join(" ".join(topics.values()).split())[:200_000]))
    data = [{"input_ids": row, "labels": row} for row in ids.split(tokens)[:-1]]
    trainer = trainer_for(model, data, max_steps=steps, per_device_train_batch_size=1)
    return trainer.train().training_loss


@pytest.mark.hub
@pytest.mark.parametrize(
    ("steps", "tokens", "trained_part"),
    [
        (33, 8, "transformer.h.5"),
        pytest.param(100, 16, "transformer.h", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_fine_tuning_distilgpt2_hears_nothing(steps, tokens, trained_part):
    arguments = steps, tokens, trained_part
    job, found = on_ranks(fine_tune_distilgpt2, *arguments, world=1, deadline_s=30 * steps)
    assert_only_the_start_was_told(job, found)
    assert 1 < job.results[0] < 9  # guessing gives 10.8


@over(
    [
        Setup("plain", "fsdp2"),
        Setup("trainer", "fsdp1"),
        Setup("trainer", "zero3"),
        Setup("engine", "zero2", "fp16"),
        Setup("lightning", "ddp"),
        Setup("manual", "ddp"),
    ]
)
def test_checkups_leave_a_healthy_run_bit_identical_and_quiet(setup):
    plan = Plan(tuple(range(1, 34)), accumulation=1, reseed=False)
    stock, guarded = train(setup, plan.but(way_in=None)), train(setup, plan)
    assert guarded.states == stock.states
    assert guarded.random_states == stock.random_states
    assert guarded.log_lines() == []
