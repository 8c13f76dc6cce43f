"""One training loop for each front end. Each calls `step_ended()` after every optimizer step."""

import ctypes
import itertools
import os

import torch
import torch.distributed as dist
import transformers

import safestep
from benchmarks.hand_written import hand_written_guard
from tests.harness import cpu_shims
from tests.harness.devices import lightning_layout

SHAPES = {"small": (4, 128), "distilgpt2": (1, 128)}


def build(name):
    torch.manual_seed(0)
    if name == "distilgpt2":
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    config = transformers.GPT2Config(
        vocab_size=1024,
        bos_token_id=0,
        eos_token_id=0,
        n_positions=128,
        n_embd=192,
        n_layer=4,
        n_head=4,
        use_cache=False,
    )
    return transformers.GPT2LMHeadModel(config)


def loader(name, steps):
    ids = torch.randint(1024, SHAPES[name])
    batches = [{"input_ids": ids, "labels": ids}] * steps
    return torch.utils.data.DataLoader(batches, batch_size=None)


def gradients_of(model):
    return (parameter.grad for parameter in model.parameters())


def pytorch(variant, name, steps, device, step_ended):
    model = torch.nn.parallel.DistributedDataParallel(build(name).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for batch in loader(name, steps):
        loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
        loss.backward()
        if variant == "hand-written":
            hand_written_guard(loss, gradients_of(model), device)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_ended()


def accelerate(variant, name, steps, device, step_ended):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=device == "cpu"), build(name)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-5))
    for batch in loader(name, steps):
        loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
        accelerator.backward(loss)
        if variant == "hand-written":
            hand_written_guard(loss, gradients_of(model), device)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_ended()


def trainer(variant, name, steps, device, step_ended):
    class Turns(transformers.TrainerCallback):
        # Counts as Trainer's own, so that the stopwatch adds no roll call for shared requests.
        __module__ = "transformers.benchmark"

        def on_step_end(self, *_, **__):
            step_ended()

    class Timed(transformers.Trainer):
        def get_train_dataloader(self):
            return loader(name, steps)

        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            if variant == "hand-written":
                hand_written_guard(loss, gradients_of(model), device)
            return loss

    arguments = transformers.TrainingArguments(
        "out", use_cpu=device == "cpu", max_steps=steps, save_strategy="no", report_to=[]
    )
    Timed(build(name), arguments, train_dataset=[0], callbacks=[Turns()]).train()


def lightning(variant, name, steps, device, step_ended):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build(name)

        def training_step(self, batch, batch_idx):
            self.loss = self.model(**batch).loss
            return self.loss

        def on_after_backward(self):
            if variant == "hand-written":
                hand_written_guard(self.loss, gradients_of(self), device)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx:
                step_ended()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=5e-5)

    pl.Trainer(
        **lightning_layout(),
        strategy="ddp",
        max_epochs=1,
        gradient_clip_val=1.0,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), loader(name, steps + 1))


def zero(stage):
    def run(variant, name, steps, device, step_ended):
        import deepspeed

        model = build(name)
        config = cpu_shims.deepspeed_config(stage, gradient_clipping=1.0)
        config["zero_optimization"] = {
            "stage": stage,
            "reduce_bucket_size": 5_000_000,
            "allgather_bucket_size": 5_000_000,
        }
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        for batch in loader(name, steps):
            loss = engine(**{key: value.to(engine.device) for key, value in batch.items()}).loss
            engine.backward(loss)
            if variant == "hand-written":
                partition = itertools.chain(*engine.optimizer.averaged_gradients.values())
                hand_written_guard(loss, partition, device)
            engine.step()
            step_ended()

    return run


WORKLOADS = {
    "pytorch": pytorch,
    "accelerate": accelerate,
    "trainer": trainer,
    "lightning": lightning,
    "zero2": zero(2),
    "zero3": zero(3),
}


def case_name(front, model):
    names = {"pytorch": "PyTorch", "zero2": "DeepSpeed, ZeRO-2", "zero3": "DeepSpeed, ZeRO-3"}
    return names.get(front, front.capitalize()) + ("" if model == "small" else f", {model}")


def keep_freed_memory():
    """As CUDA's allocator does. Otherwise the luck of glibc's heap layout gives one process
    thousands of page faults a step, and another none."""
    trim_threshold, most_mappings = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(most_mappings, 0)


def start(variant, device):
    keep_freed_memory()
    if variant == "safestep":
        safestep.patch_all()
    if variant == "DETAIL":
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        # In torch 2.13 this one-off call ends in a segmentation fault on such a gloo group.
        dist.Logger.set_construction_data_and_log = lambda *_: None
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
