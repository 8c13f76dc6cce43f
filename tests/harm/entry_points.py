"""Sets one hand-written loop up through each entry point, or without safestep."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import safestep

ENTRY_POINTS = ("protect", "patch_all", "fabric", "accelerate")
X = torch.tensor([[1.0, 2.0], [3.0, 5.0]])
NAN = X * torch.nan


class Loop:
    """`Loop(None)` is the same program without safestep."""

    def __init__(self, entry_point, **options):
        self.entry_point, self.options = entry_point, options
        self.guards, self.framework = [], None
        if entry_point not in (None, "protect"):
            safestep.patch_all(**options)
        if entry_point == "fabric":
            from lightning.fabric import Fabric

            world = dist.get_world_size() if dist.is_initialized() else 1
            strategy = "ddp" if world > 1 else "auto"
            self.framework = Fabric(accelerator="cpu", strategy=strategy, devices=world)
            self.framework.launch()
        elif entry_point == "accelerate":
            from accelerate import Accelerator

            self.framework = Accelerator(cpu=True)
        torch.manual_seed(0)

    def set_up(self, model, *optimizers, schedulers=()):
        """Returns the model, under DDP if there are ranks, and the optimizers to use."""
        if self.entry_point == "fabric":
            return self.framework.setup(model, *optimizers)
        if self.entry_point == "accelerate":
            return self.framework.prepare(model, *optimizers)
        if dist.is_initialized():
            model = nn.parallel.DistributedDataParallel(model)
        if self.entry_point == "protect":
            policy = safestep.Policy(**self.options)
            guard = safestep.protect(model, list(optimizers), list(schedulers), policy=policy)
            self.guards.append(guard)
        return model, *optimizers

    def check(self, loss, guard=-1):
        return self.guards[guard].check(loss) if self.guards else loss

    def backward(self, loss, guard=-1):
        (self.framework.backward if self.framework else torch.Tensor.backward)(
            self.check(loss, guard)
        )

    def step(self, loss, optimizer, guard=-1):
        self.backward(loss, guard)
        optimizer.step()
        optimizer.zero_grad()


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def has_moved(model, before):
    return any(not torch.equal(value, before[name]) for name, value in model.state_dict().items())


def is_finite(model):
    return all(bool(value.isfinite().all()) for value in model.state_dict().values())


def updates_of(optimizer):
    return int(next(iter(optimizer.state.values()))["step"])


def values_of(model):
    return [value.tolist() for value in model.state_dict().values()]
