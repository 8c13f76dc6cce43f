"""Whatever pickles or copies in stock still does, and the copy needs no safestep."""

import copy
import io
import pickle
import pickletools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import safestep
from tests import tiny_models
from tests.harm.entry_points import NAN, X
from tests.harness import cpu_shims, run_ranks
from tests.samples import programs


def by_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def modules_named_in(saved):
    """As a pickle names them. The path of a checkout may have our name in it too."""
    words = (argument for _, argument, _ in pickletools.genops(saved) if type(argument) is str)
    return {word for word in words if word.partition(".")[0] == "safestep"}


def outcomes_of(value):
    """For each way of copying: "fails", or which of our modules the copy needs."""
    import cloudpickle

    def by(module):
        pickle.loads(saved := module.dumps(value))
        return modules_named_in(saved)

    def as_the_original(twin):
        # A proxy of ours may come back as the object that it stands for.
        is_ours = type(value).__module__.startswith("safestep.")
        return set() if is_ours or type(twin).__name__ == type(value).__name__ else {"another type"}

    ways = {
        "pickle": lambda: by(pickle),
        "cloudpickle": lambda: by(cloudpickle),
        "deepcopy": lambda: as_the_original(copy.deepcopy(value)),
        "torch.save": lambda: as_the_original(by_torch_save(value)),
    }
    outcomes = {}
    for way, attempt in ways.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "backward hook .* will not be serialized")
            try:
                outcomes[way] = sorted(attempt())
            except Exception as error:
                outcomes[way] = f"fails: {error!r:.200}"
    return outcomes


def plain_loop(look):
    net = nn.Linear(2, 1)
    model = nn.parallel.DistributedDataParallel(net)
    bare, scheduled = (torch.optim.Adam([each]) for each in net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(scheduled, 1)
    scaler = torch.amp.GradScaler("cpu")
    loader = DataLoader(torch.stack([X, NAN, X]), None)
    for number, batch in enumerate(iterator := iter(loader)):
        scaler.scale(model(batch).sum()).backward()
        for optimizer in (bare, scheduled):
            scaler.step(optimizer)
        look(f"before update {number}", scaler=scaler)
        scaler.update()
        scheduler.step()
        model.zero_grad()
        look(f"after update {number}", scaler=scaler, net=net, ddp=model, bare=bare)
    look("after", scheduled=scheduled, scheduler=scheduler, state=scheduler.state_dict())
    look("after", embedding=torch.embedding, bag=torch.embedding_bag, gather=torch.gather)
    look("after", loader=loader, iterator=iterator, dataset=loader.dataset)


def accelerate_loop(look):
    from accelerate import Accelerator

    accelerator, net = Accelerator(cpu=True), nn.Linear(2, 1)
    optimizer = torch.optim.Adam(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = accelerator.prepare(DataLoader(torch.cat([X, NAN]), 2))
    look("with a loader", accelerator=accelerator)
    model, optimizer, scheduler = accelerator.prepare(net, optimizer, scheduler)
    for batch in loader:
        accelerator.backward(model(batch).sum())
        optimizer.step()
    look("after", accelerator=accelerator, optimizer=optimizer, scheduler=scheduler, loader=loader)
    for twin in (copy.deepcopy(accelerator), pickle.loads(pickle.dumps(accelerator))):
        twin.save_state("state")
        twin.load_state("state")


def fabric_loop(look):
    from lightning.fabric import Fabric

    fabric, net = Fabric(accelerator="cpu", devices=1), nn.Linear(2, 1)
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    fabric.backward(model(NAN).sum())
    optimizer.step()
    look("after", fabric=fabric, model=model, optimizer=optimizer)


class Hooks:
    """A callback of either framework. Its class, unlike an instance, is pickled by name."""

    look = None

    def on_step_end(self, *_, **__):
        Hooks.look()

    on_train_batch_end = on_step_end

    def __getattr__(self, name):
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None


def trainer_run(look):
    import transformers

    options = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        "out", max_steps=1, label_smoothing_factor=0.1, **options
    )
    rows = programs.token_rows(8)
    trainer = transformers.Trainer(tiny_models.gpt2(), arguments, None, rows, callbacks=[Hooks()])

    def look_at_all(when="during"):
        parts = ("model", "optimizer", "lr_scheduler", "accelerator", "callback_handler")
        parts += ("label_smoother", "args", "state", "control")
        look(when, trainer=trainer, **{name: getattr(trainer, name) for name in parts})

    Hooks.look = look_at_all
    trainer.train()
    look_at_all("after")


def lightning_run(look):
    import lightning.pytorch as pl

    # At the top level of a module, where pickle finds them.
    module = programs.lightning_module()
    for kind in (type(module), callback := type("Looker", (pl.Callback,), {})):
        kind.__module__, kind.__qualname__ = __name__, kind.__name__
        globals()[kind.__name__] = kind
    callback.on_train_batch_end = Hooks.on_train_batch_end
    trainer = programs.lightning_trainer(max_steps=1, callbacks=[callback()])

    def look_at_all(when="during"):
        look(when, trainer=trainer, module=module, callbacks=trainer.callbacks)
        look(when, strategy=trainer.strategy, optimizers=trainer.optimizers)

    Hooks.look = look_at_all
    trainer.fit(module, DataLoader(programs.Clips(), 4))
    look_at_all("after")


def deepspeed_loop(look):
    from tests.integrations.test_deepspeed import initialize

    net = nn.Linear(2, 1)
    engine = initialize(net, cpu_shims.deepspeed_config(1))
    for number, batch in enumerate((X, X, NAN)):
        engine.backward(engine(batch).sum())
        engine.step()
        look(number, engine=engine, net=net, optimizer=engine.optimizer, weight=net.weight)
    look("after", inner=engine.basic_optimizer, state=engine.optimizer.state_dict())


def copy_everything(program, options):
    found = {}

    def look(when, **objects):
        for name, value in objects.items():
            found.update({(when, name, way): how for way, how in outcomes_of(value).items()})

    if options is not None:
        safestep.patch_all(**options)
    program(look)
    assert dist.is_initialized() == (program in WITH_A_GROUP)
    return found


WITH_A_GROUP = (plain_loop, deepspeed_loop)


@pytest.mark.parametrize(
    "program", [*WITH_A_GROUP, accelerate_loop, fabric_loop, trainer_run, lightning_run]
)
def test_whatever_copies_in_stock_still_does_and_needs_no_safestep(program):
    pytest.importorskip("cloudpickle")
    backend = "gloo" if program in WITH_A_GROUP else None
    alone = {} if backend else {"WORLD_SIZE": "1", "LOCAL_RANK": "-1"}
    stock, guarded = (
        run_ranks(copy_everything, program, options, world=1, backend=backend, env=alone)[0]
        for options in (None, {"recover": True, "on_bad_sample": "skip"})
    )
    works = [key for key, outcome in stock.items() if outcome == []]
    assert works and {key: guarded[key] for key in works if guarded[key]} == {}
