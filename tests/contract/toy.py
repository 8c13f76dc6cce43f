"""A tiny model, and data that carries its own faults, for every front end."""

from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import nn

from tests.harness.devices import own_device

# Sizes that two and three ranks divide: old ZeRO-3 pads partitions with uninitialized memory.
ROWS, WIDTH, CLASSES, BATCH = 11, 12, 6, 2
_FAULTS = (
    *(None, "nan_input", "inf_loss", "nan_gradient", "bad_index", "negative_index", "bad_label"),
    *("no_labels", "zero_weight", "spike", "overflow", "out_of_memory", "return_none"),
    *("fresh_zero", "detached_zero"),
)
# The cause that an incident gives for each plain fault.
CAUSES = {
    "nan_input": "loss",
    "inf_loss": "loss",
    "nan_gradient": "gradient",
    "bad_index": "index",
    "negative_index": "index",
    "bad_label": "label",
}


@dataclass(frozen=True)
class Setup:
    front: str
    back: str
    precision: str = "fp32"
    offload: bool = False
    clip: bool = True

    def __str__(self):
        extras = ["offload"] * self.offload + ["unclipped"] * (not self.clip)
        return "-".join([self.front, self.back, self.precision, *extras])

    @property
    def zero_stage(self):
        return int(self.back[4]) if self.back.startswith("zero") else None


@dataclass(frozen=True)
class Plan:
    """What to train on. A window is one optimizer step's data, and its number fixes that data."""

    windows: tuple = (1, 2, 3, 4)
    accumulation: int = 2
    faults: dict = field(default_factory=dict)  # (window, micro-batch, rank): kind
    way_in: str | None = "explicit"  # or "patch_all", "both", or None for the stock stack
    policy: dict = field(default_factory=dict)
    # Seeding dropout by the data makes a run comparable with one that leaves windows out.
    reseed: bool = True
    short_last_window: bool = False
    save_to: str | None = None
    resume_from: str | None = None
    done_windows: int = 0

    def but(self, **changes):
        return replace(self, **changes)

    def reference(self):
        """The stock run that never sees a faulty window."""
        faulty = {window for window, _, _ in self.faults}
        kept = tuple(window for window in self.windows if window not in faulty)
        short = self.short_last_window and self.windows[-1] in kept
        return self.but(windows=kept, faults={}, way_in=None, policy={}, short_last_window=short)

    def batches(self):
        rank = dist.get_rank() if dist.is_initialized() else 0
        keys = [(w, m, rank) for w in self.windows for m in range(1, self.accumulation + 1)]
        keys = keys[:-1] if self.short_last_window else keys
        return [_batch(key, self.faults.get(key), self.reseed) for key in keys]


def _batch(key, fault, reseed):
    seed = key[0] * 1000 + key[1] * 10 + key[2]
    generator = torch.Generator().manual_seed(seed)
    batch = {
        "ids": torch.randint(ROWS, (BATCH, 3), generator=generator),
        "features": torch.randn(BATCH, 3, WIDTH, generator=generator),
        "labels": torch.randint(CLASSES, (BATCH, 3), generator=generator),
        "script": torch.tensor([_FAULTS.index(fault), seed if reseed else -1]),
    }
    if fault == "nan_input":
        batch["features"][1, 0, 0] = torch.nan
    elif fault in ("bad_index", "negative_index"):
        batch["ids"][1, 2] = ROWS + 4 if fault == "bad_index" else -1
    elif fault == "bad_label":
        batch["labels"][0, 1] = CLASSES
    elif fault == "no_labels":
        batch["labels"][:] = -100
    return {name: value.to(own_device()) for name, value in batch.items()}


def fault_of(batch):
    return _FAULTS[batch["script"].tolist()[0]]


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(ROWS, WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH, affine=False)  # DeepSpeed halves parameters only
        self.gate = Gate()
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, ids, features, labels, script):
        fault, seed = fault_of({"script": script}), script.tolist()[1]
        if seed >= 0:
            torch.manual_seed(seed)
        hidden = self.table(ids)
        hidden = self.norm(self.mix(hidden + features.to(hidden.dtype)).flatten(0, 1))
        if fault == "out_of_memory":
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 TiB")
        logits = self.head(self.gate(nn.functional.dropout(hidden, 0.1, self.training), fault))
        loss = nn.functional.cross_entropy(logits.float(), labels.flatten())
        if fault == "fresh_zero":
            return {"loss": torch.zeros((), device=loss.device, requires_grad=True)}
        if fault == "detached_zero":
            return {"loss": loss.detach() * 0}
        if fault == "inf_loss":
            loss = loss + torch.inf
        return {"loss": loss * {"zero_weight": 0, "spike": 200, "overflow": 1e6}.get(fault, 1)}


class Gate(nn.Module):
    """Can give its own weight, and no other, a NaN gradient under a finite loss."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, hidden, fault):
        weight = self.weight
        if fault == "nan_gradient":
            weight = weight + (weight * 0).sqrt()
        return hidden * weight


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
