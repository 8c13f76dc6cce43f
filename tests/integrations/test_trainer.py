"""Real transformers models under Trainer and its subclasses."""

import inspect
import json

import numpy
import pytest
import torch
import torch.distributed as dist
import transformers

import safestep
from tests import tiny_models
from tests.contract.runs import digest, train
from tests.contract.setups import older
from tests.contract.toy import Plan, Setup
from tests.harness import run_job, run_ranks

SETTINGS = {
    "output_dir": "out",
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def make(model, rows, kind=None, tokenizer=None, **overrides):
    has_new_name = "processing_class" in inspect.signature(transformers.Trainer).parameters
    return (kind or safestep.SafeTrainer)(
        model=model,
        args=transformers.TrainingArguments(**SETTINGS | overrides),
        train_dataset=rows,
        data_collator=transformers.default_data_collator,
        **{"processing_class" if has_new_name else "tokenizer": tokenizer},
    )


def rows_for(name, count=24):
    return [tiny_models.example(name, index) for index in range(count)]


def weights(model):
    return {name: digest(value) for name, value in model.state_dict().items()}


def train_model(name, guarded):
    model = getattr(tiny_models, name)()
    trainer = make(model, rows_for(name), None if guarded else transformers.Trainer)
    trainer.train()
    moments = [digest(state["exp_avg_sq"]) for state in trainer.optimizer.state.values()]
    logs = [(entry.get("loss"), entry.get("grad_norm")) for entry in trainer.state.log_history]
    return weights(model), moments, logs, digest(torch.get_rng_state()), numpy.random.rand()


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bart", "whisper", "wav2vec2"])
def test_a_healthy_run_is_bit_identical_to_stock(name):
    assert run_ranks(train_model, name, True) == run_ranks(train_model, name, False)


def test_the_logged_loss_leaves_skipped_steps_out():
    setup, plan = Setup("trainer", "ddp"), Plan(faults={(2, 1, 1): "nan_input"})
    first, second, third, final = train(setup, plan.reference()).logs
    count = {"safestep/skipped_steps": 1}
    logs = train(setup, plan).logs
    assert logs[:-1] == [first, count, second | count, third | count]
    assert logs[-1] == pytest.approx(final | count)


def train_with_bad_token(guarded):
    rows = rows_for("t5", 8)
    rows[5]["input_ids"][7] = 34
    kind = None if guarded else transformers.Trainer
    make(tiny_models.t5(), rows, kind, tiny_models.tokenizer(36)).train()


def test_stock_names_neither_the_table_nor_the_id():
    messages = {str(error) for error in run_job(train_with_bad_token, False).errors}
    assert "index out of range in self" in messages


def test_a_bad_token_is_traced_to_the_tokenizer():
    first, second = run_job(train_with_bad_token, True).errors
    assert type(first) is safestep.BadIndexError
    assert str(first) == str(second)
    assert "index 34 is out of range for" in str(first)
    assert "The tokenizer has 36 tokens: call model.resize_token_embeddings" in str(first)


def train_classifier(label, smoothing):
    model = tiny_models.bert(transformers.BertForSequenceClassification, num_labels=3)
    rows = [{"input_ids": row["input_ids"], "labels": 1} for row in rows_for("bert", 8)]
    rows[2]["labels"] = label
    return make(model, rows, label_smoothing_factor=smoothing).train().global_step


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_class_labels_are_checked_and_minus_100_is_fine(smoothing):
    assert run_ranks(train_classifier, -100, smoothing) == [3, 3]
    for error in run_job(train_classifier, 3, smoothing).errors:
        assert "label 3 is out of range for the model's output, which has 3 classes" in str(error)


def evaluate_with_bad_token(method):
    rows = rows_for("gpt2", 8)
    rows[3]["input_ids"][0] = 99
    getattr(make(tiny_models.gpt2(), rows), method)(rows)


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_a_bad_index_in_evaluation_raises_on_all_ranks(method):
    errors = run_job(evaluate_with_bad_token, method).errors
    assert [type(error) for error in errors] == [safestep.BadIndexError] * 2
    assert "rank 1, in evaluation, at [1, 0] of the input" in str(errors[0])


def train_without_labels():
    rows = rows_for("llama", 8)
    for row in rows:
        row["labels"][:] = -100
    model = tiny_models.llama()
    before = weights(model)
    with pytest.raises(safestep.SkipBudgetError, match="all 3 steps were skipped"):
        make(model, rows, weight_decay=0.5).train()
    return weights(model) == before


def test_a_step_with_no_supervised_token_is_its_own_cause():
    job = run_job(train_without_labels)
    assert job.results == [True, True], job.output
    assert job.output.count("no token was supervised: every label was -100") == 3


def train_subclass(overridden):
    def spoiled(trainer, loss):
        return loss + torch.inf if trainer.state.global_step == 1 and dist.get_rank() else loss

    def compute_loss(self, model, inputs, *args, **kwargs):
        return spoiled(self, model(**inputs).loss)

    def training_step(self, model, inputs, *args):
        loss = spoiled(self, model(**inputs).loss)
        loss.backward()
        return loss.detach()

    kind = type("Mine", (transformers.Trainer,), {overridden: locals()[overridden]})
    trainer = make(tiny_models.gpt2(), rows_for("gpt2"), kind)
    before = set(vars(trainer))
    safestep.patch_all()
    trainer.train()
    trainer.train()
    assert not (set(vars(trainer)) - before) & {"training_step", "log", "compute_loss"}
    safestep.unpatch_all()
    trainer.train()


@pytest.mark.parametrize("overridden", ["compute_loss", "training_step"])
def test_patch_all_covers_subclasses_until_unpatch_all(overridden):
    job = run_job(train_subclass, overridden)
    assert job.exit_codes == [0, 0], job.output
    assert job.output.count("skipped step 2 on all 2 ranks: the loss was infinite on rank 1") == 2


def train_with(settings, spoil):
    rows = rows_for("llama")
    rows[5]["input_ids"][7] = 99 if spoil else 3
    kind = None if spoil is not None else transformers.Trainer
    model = tiny_models.llama()
    make(model, rows, kind, **settings).train()
    return weights(model)


@pytest.mark.skipif(older("transformers", "5"), reason="slow, and the lookups are the same")
@pytest.mark.parametrize(
    "settings", [{"torch_compile_backend": "aot_eager"}, {"neftune_noise_alpha": 5.0}], ids=str
)
@pytest.mark.slow
def test_trainers_own_model_wrappers(settings):
    assert run_ranks(train_with, settings, False) == run_ranks(train_with, settings, None)
    for error in run_job(train_with, settings, True).errors:
        assert "index 99 is out of range for model.embed_tokens" in str(error)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="must come first"):
        type("Wrong", (transformers.Trainer, safestep.SafeTrainerMixin), {})


def resume_from_damaged_counters(text):
    make(tiny_models.gpt2(), rows_for("gpt2"), save_strategy="steps", save_steps=2).train()
    with open("out/checkpoint-2/safestep_state.json", "w") as file:
        file.write(text)
    return make(tiny_models.gpt2(), rows_for("gpt2")).train("out/checkpoint-2").global_step


@pytest.mark.parametrize("text", ['{"version": 1, "st', "[]", json.dumps({"version": 99})])
def test_unreadable_counters_cost_a_warning_and_not_the_run(text):
    job = run_job(resume_from_damaged_counters, text, world=1)
    assert job.results == [3], job.output
    assert "They start afresh" in job.output


def train_with_trl(name, spoil):
    import datasets
    import peft
    import trl

    if spoil is not None:
        safestep.patch_all()
    model, texts = tiny_models.llama(), [f"w{n} w{n + 1} w{n + 2}" for n in range(3, 27)]
    model.save_pretrained("base")  # rank 0 writes
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    columns = {"text": texts}
    if name == "DPO":
        columns = {"prompt": texts, "chosen": [" w5 w6"] * 24, "rejected": [" w9 w4"] * 24}
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(**SETTINGS, bf16=False),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tiny_models.tokenizer(),
        peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"], r=2),
    )

    def poison(module, args, output):
        is_due = spoil and trainer.state.global_step == 1 and dist.get_rank() == 1
        return output * torch.nan if is_due else output

    model.model.norm.register_forward_hook(poison)
    trainer.train()
    return weights(model), all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.skipif(older("transformers", "5"), reason="TRL is tested on the current stack")
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_trl_trainers_with_lora(name):
    assert run_ranks(train_with_trl, name, False) == run_ranks(train_with_trl, name, None)
    job = run_job(train_with_trl, name, True)
    assert [finite for _, finite in job.results] == [True, True], job.output
    assert job.output.count("skipped step 2 on all 2 ranks: the loss was NaN on rank 1") == 1
