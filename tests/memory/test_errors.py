"""What an out-of-memory error says, and what is saved after an error in an evaluation."""

import re
import resource
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import safestep
from safestep.runtime import runtime
from tests.harness import run_job, run_ranks
from tests.memory.jobs import LONG, VOCABULARY, Job, exhaust, incidents, llama, train
from tests.watch.support import needs_recorder


def error_of(function, *args):
    with pytest.raises(RuntimeError) as caught:
        function(*args)
    return type(caught.value), str(caught.value)


def errors_of_frameworks():
    jobs = [Job(front, "raise", phase=phase) for front, phase in FRAMEWORKS]
    return [error_of(train, job) for job in jobs]


FRAMEWORKS = [("trainer", "forward"), ("lightning", "backward"), ("lightning", "forward")]


def test_under_a_framework_the_error_names_the_pass_the_batch_and_the_option():
    (errors,) = run_ranks(errors_of_frameworks, world=1, backend=None)
    for (_, phase), (kind, text) in zip(FRAMEWORKS, errors, strict=True):
        assert kind is torch.cuda.OutOfMemoryError
        assert text.startswith("CUDA out of memory. Tried to allocate 3.00 GiB.\n")
        assert text.count("safestep:") == 1
        assert f"on rank 0, in the {phase} pass of step 1: input_ids had the shape (4, 30)" in text
        assert f"row 2 was the longest, at {LONG}" in text
        assert 'on_out_of_memory="split"' in text


class Failing(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        if x.shape[1] > 8 and self.place in ("forward", "evaluation"):
            torch.empty(2**60, dtype=torch.uint8)  # the CPU's allocator refuses at once
        if x.shape[1] > 8 and self.place == "backward":
            output.register_hook(exhaust)
        return output


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("forward", "in the forward pass of step 1: x had the shape (3, 20, 2), and row 1 was"),
        ("backward", "Row 1 of that batch is dataset row 1."),
        ("backward", "on_out_of_memory cannot help here, as only Trainer and Lightning"),
        ("optimizer", "in the optimizer's part of step 1."),
        ("evaluation", "in an evaluation: x had the shape (3, 20, 2)"),
    ],
)
def test_in_a_hand_written_loop_the_error_says_where(place, expected):
    model = Failing(2, 1)
    model.place, optimizer = place, torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(exhaust)
    safestep.protect(model, optimizer)
    rows = [torch.rand(20, 2) * (torch.arange(20) < length)[:, None] for length in (5, 20, 7)]

    def step():
        for batch in torch.utils.data.DataLoader(rows, batch_size=3):
            with torch.set_grad_enabled(place != "evaluation"):
                model(batch).sum().backward()
            optimizer.step()

    assert expected in error_of(step)[1]


@pytest.mark.usefixtures("in_this_process")
def test_other_errors_stay_as_they_are():
    model = nn.Linear(2, 1)
    stock = error_of(model, torch.ones(3))
    safestep.protect(model, torch.optim.SGD(model.parameters(), 0.1))
    assert error_of(model, torch.ones(3)) == stock


def loop_that_catches_it_on_one_rank():
    safestep.patch_all()
    runtime.timing.stall_s = runtime.timing.confirm_s = 0.5
    inner = Failing(2, 1)
    inner.place = "forward"
    model = nn.parallel.DistributedDataParallel(inner)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 6):
        try:
            model(torch.rand(2, 9 if (step, dist.get_rank()) == (3, 1) else 4, 2)).sum().backward()
        except RuntimeError as error:
            if "DefaultCPUAllocator" not in str(error):
                raise
            continue
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()


@needs_recorder
def test_an_error_that_one_rank_has_caught_is_named_in_the_verdict():
    job = run_job(loop_that_catches_it_on_one_rank)
    assert not job.timed_out
    said = " ".join(job.output.split())
    assert "On rank 1, memory ran out in the forward pass of step 3, and the script caught" in said


def trainer_with_metrics(compute_metrics, rows=8, **options):
    import transformers

    ids = torch.randint(3, VOCABULARY, (8, 16), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": each, "labels": each} for each in ids]
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=4,
        eval_strategy="steps" if compute_metrics and rows == 8 else "no",
        eval_steps=3,
        save_steps=3,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    return transformers.Trainer(
        llama(Job(room=None)),
        arguments,
        train_dataset=data,
        eval_dataset=data * (rows // 8),
        compute_metrics=compute_metrics,
        **options,
    )


def train_with_evaluation(fails, recover):
    safestep.patch_all(recover=recover, log_dir="logs")
    trainer = trainer_with_metrics(exhaust if fails else lambda _: {"right": 1.0})
    trainer.train()
    return [each.tolist() for each in trainer.model.parameters()]


@pytest.mark.slow
def test_with_recover_an_error_in_trainers_evaluation_saves_the_step_before_it(tmp_path):
    failed = run_job(train_with_evaluation, True, True, cwd=tmp_path)
    assert all(failed.exit_codes)
    assert "in an evaluation after step 3" in failed.output
    assert "preprocess_logits_for_metrics" in failed.output
    assert re.search(r"rank \d saved step 3, the last that was completed", failed.output)
    resumed = run_job(train_with_evaluation, False, True, cwd=tmp_path)
    assert "checkpoint-3" in resumed.output
    assert resumed.results == run_ranks(train_with_evaluation, False, False)


def fit_with_failing_validation():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch, _):
            return self.layer(batch).sum()

        def validation_step(self, batch, _):
            exhaust()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    safestep.patch_all(recover=True, log_dir="logs")
    loader = torch.utils.data.DataLoader(torch.rand(6, 2), batch_size=2)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, logger=False)
    text = error_of(trainer.fit, Module(), loader, loader)[1]
    saved = [torch.load(each, weights_only=False) for each in Path().rglob("*.ckpt")]
    return text, [each["global_step"] for each in saved]


def test_with_recover_an_error_in_lightnings_validation_saves_the_step_before_it():
    ((text, steps),) = run_ranks(fit_with_failing_validation, world=1, backend=None)
    assert "in an evaluation after step 3: input had the shape (2, 2)" in text
    assert steps == [3]


def warnings_of_logits():
    safestep.patch_all(log_dir="logs")
    many = {"compute_metrics": lambda _: {}, "rows": 800_000}
    trainers = [
        trainer_with_metrics(lambda _: {}),
        trainer_with_metrics(None, rows=800_000),
        trainer_with_metrics(**many, preprocess_logits_for_metrics=lambda x, _: x.argmax(-1)),
        trainer_with_metrics(**many),
    ]
    limit = psutil.Process().memory_info().data + 2**30
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    told = []
    for trainer in trainers:
        trainer.train()
        told.append([each for each in incidents() if each["cause"] == "kept-logits"])
    return told


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is read on Linux")
def test_logits_that_will_not_fit_are_told_of_before_the_first_step():
    ((*healthy, (told,)),) = run_ranks(warnings_of_logits, world=1, backend=None)
    assert healthy == [[], [], []]
    assert told["bytes"] == 800_000 * 16 * VOCABULARY * 4
    assert "800,000 rows x 16 tokens x 24 scores" in told["message"]
    assert "preprocess_logits_for_metrics" in told["message"]
