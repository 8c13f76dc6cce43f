"""Small jobs under Trainer and Lightning, on a device that holds only so many tokens."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import safestep
from tests.harness import cpu_shims

VOCABULARY, WIDTH, SHORT, LONG = 24, 8, 6, 30
ROWS, STEPS = 4, 3
PRECISIONS = {"32-true": "fp32", "16-true": "fp16", "bf16-true": "bf16"}


@dataclass(frozen=True)
class Job:
    front: str = "trainer"
    # None runs without safestep.
    option: str | None = "split"
    loss: str = "tokens"
    # The most tokens that fit, and the pass in which more fail. None is no limit.
    # With "activations", that is a forward pass, unless it is one of those that keep none.
    room: int | None = 2 * LONG
    phase: str = "forward"
    # The last rank's micro-batches that have a long sample.
    long: tuple = (1, 2)
    accumulation: int = 2
    layer: str | None = None
    ddp: dict = field(default_factory=dict)
    precision: str = "32-true"
    device: str = "cpu"
    # DeepSpeed's "zero_optimization", and the rest of its config.
    zero: dict | None = None
    config: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    def reference(self):
        return self.but(option=None, room=None)


def exhaust(*_):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 3.00 GiB.")


def limit(module, job):
    def hook(module, inputs, output):
        if job.room is not None and output.shape[0] * output.shape[1] > job.room:
            is_measured = torch._C._len_torch_dispatch_stack() > 0
            if job.phase == "backward":
                output.register_hook(exhaust)
            elif job.phase == "forward" or not is_measured:
                exhaust()

    module.register_forward_hook(hook)


def rank_and_world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batches(job):
    """This rank's. Rows differ in length, so a mean over tokens is no mean over rows."""
    rank, world = rank_and_world()
    generator, made = torch.Generator().manual_seed(rank), []
    for number in range(STEPS * job.accumulation):
        is_long = number in job.long and rank == world - 1
        lengths = torch.tensor([3, SHORT, LONG if is_long else 4, 2])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        ids = torch.randint(3, VOCABULARY, mask.shape, generator=generator) * mask
        labels = ids.masked_fill(~mask, -100)
        if job.loss == "some rows unlabelled":
            labels[:2] = -100
        made.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    return made


class Net(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.table.weight
        self.register_buffer("passes", torch.zeros(()))
        self.norm = nn.BatchNorm1d(WIDTH) if job.layer == "batch norm" else None
        self.unused = nn.Linear(1, 1) if job.ddp.get("find_unused_parameters") else None
        if job.layer == "clipping hook":
            self.table.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        # In the backward pass, the layers after this one have their gradients by then.
        limit(self.first, job)

    def forward(self, input_ids, attention_mask, labels):
        layer, hidden = self.job.layer, self.first(self.table(input_ids)).tanh()
        if layer == "batch norm":
            hidden = self.norm(hidden.transpose(1, 2)).transpose(1, 2)
        elif layer == "centred":
            hidden = hidden - hidden.mean(0)
        elif layer == "dropout":
            hidden = F.dropout(hidden, 0.2) + 0.1 * torch.randn_like(hidden)
        elif layer == "counter":
            self.passes += 1
        elif layer == "collective":
            dist.all_reduce(torch.ones(1))
        elif layer == "other order" and hidden.shape[1] == LONG:
            hidden = self.first(self.second(self.table(input_ids)))
            return {"loss": self.loss_of(hidden, attention_mask, labels)}
        if layer in ("checkpoint", "shared checkpoint"):
            hidden = checkpoint(self.second, hidden, use_reentrant=True)
        if layer == "shared checkpoint":
            hidden = checkpoint(self.second, hidden, use_reentrant=True)
        elif layer != "checkpoint":
            hidden = self.second(hidden)
        return {"loss": self.loss_of(hidden, attention_mask, labels)}

    def loss_of(self, hidden, mask, labels):
        kind, scores = self.job.loss, self.head(hidden).transpose(1, 2)
        each = F.cross_entropy(scores, labels, reduction="none")
        if kind == "contrastive":
            pairs = hidden[:, 0] @ hidden[:, 1].T
            return F.cross_entropy(pairs, torch.arange(len(pairs))) + 0 * each.sum()
        losses = {
            "rows": lambda: (each.sum(1) / mask.sum(1)).mean(),
            "sum": lambda: each.sum() / 20,
            "masked": lambda: 0.5 * (each * mask).sum() / (mask.sum() + 1e-8),
            "classes": lambda: F.cross_entropy(scores, labels, torch.arange(1.0, VOCABULARY + 1)),
            "smoothed": lambda: F.cross_entropy(scores, labels, label_smoothing=0.1),
            "penalty": lambda: F.cross_entropy(scores, labels) + self.first.weight.pow(2).sum() / 9,
            "root": lambda: each.mean().sqrt(),
            "tokens and rows": lambda: F.cross_entropy(scores, labels) + hidden[:, 0].pow(2).mean(),
        }
        return losses.get(kind, lambda: F.cross_entropy(scores, labels))()


def llama(job):
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    limit(model.model.layers[0].mlp, job)
    return model


def deepspeed_config(job):
    cpu_shims.deepspeed_on_cpu()
    config = cpu_shims.deepspeed_config(0, PRECISIONS[job.precision], accumulation=job.accumulation)
    # Several buckets, so that ranks with another order of gradients would add up wrong ones.
    config["zero_optimization"] |= {"reduce_bucket_size": 200} | job.zero
    return config | {"gradient_clipping": 0.0, "steps_per_print": 10**6} | job.config


def under_trainer(job, model):
    import transformers

    options = {}
    if job.zero is not None:
        cpu_shims.accelerate_deepspeed_on_cpu()
        options = {"deepspeed": deepspeed_config(job), "per_device_train_batch_size": 2}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(batches(job), batch_size=None)

        # Old releases take no ready optimizer under DeepSpeed.
        def create_optimizer(self, *_, **__):
            self.optimizer = optimizer
            return optimizer

    arguments = transformers.TrainingArguments(
        "out",
        max_steps=STEPS,
        gradient_accumulation_steps=job.accumulation,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=job.zero is None,
        report_to="none",
        disable_tqdm=True,
        ddp_backend="gloo" if dist.is_initialized() else None,
        ddp_find_unused_parameters=job.ddp.get("find_unused_parameters", False),
        **options,
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5, weight_decay=0.01)
    trainer = Trainer(model, arguments, train_dataset=[0])
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def under_lightning(job, model):
    import lightning.pytorch as pl

    logged = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch, _):
            self.log("before", 1.0, sync_dist=True)
            loss = self.net(**batch)["loss"]
            self.log("loss", loss, sync_dist=True)
            if job.layer == "gather":
                self.all_gather(loss.detach())
            return {"loss": loss, "ids": batch["input_ids"]}

        def on_train_batch_end(self, outputs, batch, _):
            if "ids" in outputs:
                assert torch.equal(outputs["ids"], batch["input_ids"])
                logged.append(float(self.trainer.callback_metrics["loss"]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5, weight_decay=0.01)

    world = rank_and_world()[1]
    strategy = pl.strategies.DDPStrategy(**job.ddp) if world > 1 else "auto"
    if job.zero is not None:
        config = deepspeed_config(job)
        del config["gradient_accumulation_steps"]
        strategy = cpu_shims.lightning_deepspeed_on_cpu(pl)(
            config=config, parallel_devices=[torch.device("cpu", 0)] * world
        )
    pl.Trainer(
        accelerator=job.device,
        devices=world,
        strategy=strategy,
        precision=job.precision,
        max_epochs=1,
        accumulate_grad_batches=job.accumulation,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(batches(job), batch_size=None))
    return logged


@dataclass
class Result:
    weights: dict
    losses: list
    incidents: list

    def of_kind(self, kind):
        return [each for each in self.incidents if each["kind"] == kind]


def train(job):
    if dist.is_initialized():
        dist.barrier()
    before = len(incidents())
    if job.option is not None:
        safestep.patch_all(on_out_of_memory=job.option, log_dir="logs")
    torch.manual_seed(0)
    model = llama(job) if job.layer == "llama" else Net(job)
    try:
        losses = (under_trainer if job.front == "trainer" else under_lightning)(job, model)
    finally:
        safestep.unpatch_all()
    if dist.is_initialized():
        dist.barrier()
    weights = {name: each.tolist() for name, each in model.state_dict().items()}
    return Result(weights, losses, incidents()[before:])


def incidents():
    files = Path("logs").glob("*/incidents.jsonl")
    found = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return sorted(found, key=lambda each: each["time"])


def train_each(jobs):
    return [train(job) for job in jobs]
