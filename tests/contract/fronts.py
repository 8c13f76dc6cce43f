"""Trains the toy through each front end, the way its users would."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

import safestep
from tests.contract.toy import BATCH, Toy, fault_of, optimizer_and_scheduler
from tests.harness import cpu_shims
from tests.harness.devices import BACKEND, DEVICE, ON_CUDA, lightning_layout, own_device

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CLIP = 0.5


@dataclass
class Parts:
    """What a front end leaves for inspection. Filled early, as training may raise."""

    model: object = None
    optimizer: object = None
    scheduler: object = None
    scaler: object = None
    logs: list = field(default_factory=list)
    loop_steps: int = 0

    def steps(self):
        """Replaced by the framework's own step counter, where it has one."""
        return self.loop_steps


def explicit_policy(plan):
    return safestep.Policy(**plan.policy) if plan.way_in in ("explicit", "both") else None


def make_scaler(setup):
    if setup.precision == "fp16" and setup.zero_stage is None:
        return torch.amp.GradScaler(DEVICE, init_scale=16.0, growth_interval=3)
    return None


def autocast(setup):
    is_mixed = setup.precision != "fp32"
    return torch.autocast(DEVICE, DTYPES[setup.precision]) if is_mixed else contextlib.nullcontext()


def deepspeed_config(setup, plan):
    config = cpu_shims.deepspeed_config(
        setup.zero_stage, setup.precision, setup.offload, plan.accumulation
    )
    if setup.back == "zero1+fp32grads":  # selects BF16_Optimizer
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config | {"gradient_clipping": CLIP if setup.clip else 0.0, "steps_per_print": 10**6}


def shard(model, back):
    if back == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.table)
        fully_shard(model.head)
        return fully_shard(model)
    if back == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=own_device(), use_orig_params=True)
    return torch.nn.parallel.DistributedDataParallel(model) if back == "ddp" else model


def plain(setup, plan, parts):
    parts.model = Toy().to(own_device())
    model = shard(parts.model, setup.back)
    parts.optimizer, parts.scheduler = optimizer, scheduler = optimizer_and_scheduler(model)
    parts.scaler = scaler = make_scaler(setup)
    guard = None
    if plan.way_in and setup.front == "plain":
        guard = safestep.protect(model, optimizer, scheduler, policy=explicit_policy(plan))
    parts.loop_steps = plan.done_windows
    if plan.resume_from and guard and Path(plan.resume_from, "guard.pt").exists():
        guard.load_state_dict(torch.load(Path(plan.resume_from, "guard.pt")))
    batches = plan.batches()[plan.done_windows * plan.accumulation :]
    for index, batch in enumerate(batches, 1):
        is_last = index % plan.accumulation == 0 or index == len(batches)
        with model.no_sync() if setup.back == "ddp" and not is_last else contextlib.nullcontext():
            with autocast(setup):
                loss = model(**batch)["loss"] / plan.accumulation
            loss = guard.check(loss) if guard else loss
            (scaler.scale(loss) if scaler else loss).backward()
        if not is_last:
            continue
        if setup.clip and scaler:
            scaler.unscale_(optimizer)
        if setup.clip and setup.back == "fsdp1":
            model.clip_grad_norm_(CLIP)
        elif setup.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        parts.loop_steps += 1
    if plan.save_to and guard and (not dist.is_initialized() or dist.get_rank() == 0):
        torch.save(guard.state_dict(), Path(plan.save_to, "guard.pt"))


def fabric(setup, plan, parts):
    from lightning.fabric import Fabric, plugins, strategies

    options = {"precision": "bf16-mixed" if setup.precision == "bf16" else "32-true"}
    if scaler := make_scaler(setup):
        parts.scaler = scaler
        options = {"plugins": [plugins.MixedPrecision("16-mixed", DEVICE, scaler)]}
    if setup.back == "ddp":
        options["strategy"] = strategies.DDPStrategy(process_group_backend=BACKEND)
    elif setup.back == "fsdp2":
        options["strategy"] = strategies.ModelParallelStrategy(
            lambda model, _: shard(model, "fsdp2"), dist.get_world_size(), 1, False, BACKEND
        )
    made = Fabric(**lightning_layout(), **options)
    made.launch()
    parts.model = Toy()
    model = made.setup_module(parts.model)
    parts.optimizer, parts.scheduler = optimizer_and_scheduler(model)
    optimizer = made.setup_optimizers(parts.optimizer)
    for index, batch in enumerate(plan.batches(), 1):
        is_last = index % plan.accumulation == 0
        with made.no_backward_sync(model, enabled=not is_last):
            made.backward(model(**batch)["loss"] / plan.accumulation)
        if is_last:
            if setup.clip:
                made.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
            optimizer.step()
            parts.scheduler.step()
            optimizer.zero_grad()
            parts.loop_steps += 1


def engine(setup, plan, parts):
    import deepspeed

    parts.model = Toy()
    optimizer, parts.scheduler = optimizer_and_scheduler(parts.model)
    model, parts.optimizer, *_ = deepspeed.initialize(
        model=parts.model,
        optimizer=optimizer,
        lr_scheduler=parts.scheduler,
        config=deepspeed_config(setup, plan),
    )
    if policy := explicit_policy(plan):
        assert safestep.wrap_engine(model, policy=policy) is model
    parts.steps = lambda: model.global_steps
    if plan.resume_from:
        assert model.load_checkpoint(plan.resume_from)[1]["mine"] == 7
    for batch in plan.batches()[plan.done_windows * plan.accumulation :]:
        model.backward(model(**batch)["loss"])
        model.step()
    if plan.save_to:
        model.save_checkpoint(plan.save_to, client_state={"mine": 7})


def prepare_accelerate(setup):
    """Returns whether Accelerate must be told to use the CPU."""
    if setup.back == "single":
        for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"):
            del os.environ[name]
    if ON_CUDA:
        return False
    if setup.back.startswith("zero"):
        cpu_shims.accelerate_deepspeed_on_cpu()
    return setup.back in ("single", "ddp")


def give_scaler(accelerator, setup, parts):
    """Accelerate makes a scaler on GPUs only."""
    if scaler := make_scaler(setup):
        accelerator.scaler, accelerator.native_amp = scaler, True
        accelerator.state._mixed_precision = "fp16"
        parts.scaler = scaler


def accelerate(setup, plan, parts):
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    options = {"cpu": prepare_accelerate(setup)}
    if setup.zero_stage is not None:
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=deepspeed_config(setup, plan))
    elif setup.back == "fsdp2":
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(fsdp_version=2)
    elif setup.back == "fsdp1":
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=1, use_orig_params=True
        )
    elif setup.precision == "bf16":
        options["mixed_precision"] = "bf16"
    accelerator = Accelerator(gradient_accumulation_steps=plan.accumulation, **options)
    give_scaler(accelerator, setup, parts)
    parts.model = Toy()
    optimizer, parts.scheduler = optimizer_and_scheduler(parts.model)
    model, optimizer, scheduler = accelerator.prepare(parts.model, optimizer, parts.scheduler)
    parts.optimizer, parts.loop_steps = optimizer.optimizer, plan.done_windows
    if plan.resume_from:
        accelerator.load_state(plan.resume_from)
    for batch in plan.batches()[plan.done_windows * plan.accumulation :]:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if setup.clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            parts.loop_steps += 1
            parts.logs.append({"was_skipped": bool(accelerator.optimizer_step_was_skipped)})
    if plan.save_to:
        accelerator.save_state(plan.save_to)


def loader_of(plan):
    return torch.utils.data.DataLoader(plan.batches(), collate_fn=lambda batches: batches[0])


def make_trainer(setup, plan, parts, loader=None, callbacks=None, **overrides):
    import transformers

    class Stock(transformers.Trainer):
        def get_train_dataloader(self):
            return loader_of(plan) if loader is None else loader

        def create_scheduler(self, num_training_steps, optimizer=None):
            optimizer = optimizer or self.optimizer
            while hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            self.lr_scheduler = self.lr_scheduler or torch.optim.lr_scheduler.LambdaLR(
                optimizer, lambda step: 0.9**step
            )
            return self.lr_scheduler

    class Guarded(safestep.SafeTrainerMixin, Stock):
        pass

    options = {
        "output_dir": plan.save_to or "out",
        "use_cpu": prepare_accelerate(setup),
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": plan.accumulation,
        "max_steps": len(plan.windows),
        "max_grad_norm": CLIP if setup.clip else 0.0,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "save_strategy": "steps" if plan.save_to else "no",
        "save_steps": len(plan.windows),
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if setup.zero_stage is not None:
        options["deepspeed"] = deepspeed_config(setup, plan)
    elif setup.precision == "bf16":
        options["bf16"] = True
    if setup.back.startswith("fsdp"):
        options |= {
            "fsdp": True,
            "fsdp_config": {"version": int(setup.back[-1]), "sync_module_states": False},
        }
    arguments = transformers.TrainingArguments(**options | overrides)
    parts.model = Toy()
    policy = explicit_policy(plan)
    kind, extra = (Guarded, {"policy": policy}) if policy else (Stock, {})
    made = kind(parts.model, arguments, train_dataset=[0], callbacks=callbacks, **extra)
    give_scaler(made.accelerator, setup, parts)
    parts.steps = lambda: made.state.global_step
    return made


def trainer(setup, plan, parts):
    made = make_trainer(setup, plan, parts)
    checkpoint = plan.resume_from and f"{plan.resume_from}/checkpoint-{plan.done_windows}"
    try:
        output = made.train(resume_from_checkpoint=checkpoint)
        assert output.training_loss == made.state.log_history[-1]["train_loss"]
    finally:
        parts.optimizer = made.optimizer.optimizer
        parts.scheduler = getattr(made.lr_scheduler, "scheduler", made.lr_scheduler)
        kept = ("loss", "train_loss", "safestep/skipped_steps", "safestep/dropped_micro_batches")
        parts.logs = [{k: entry[k] for k in kept if k in entry} for entry in made.state.log_history]


def lightning_strategy(pl, setup, plan):
    if setup.back == "single":
        return "auto"
    options = {"process_group_backend": BACKEND}
    if setup.back == "ddp":
        return pl.strategies.DDPStrategy(**options)
    if setup.back == "fsdp2":
        return pl.strategies.ModelParallelStrategy(dist.get_world_size(), 1, False, BACKEND)
    if setup.back == "fsdp1":
        return pl.strategies.FSDPStrategy(auto_wrap_policy={torch.nn.Linear})
    config = deepspeed_config(setup, plan)
    del config["gradient_accumulation_steps"]
    if ON_CUDA:
        return pl.strategies.DeepSpeedStrategy(config=config)
    options["parallel_devices"] = [torch.device("cpu", 0)] * dist.get_world_size()
    return cpu_shims.lightning_deepspeed_on_cpu(pl)(config=config, **options)


def make_lightning(setup, plan, parts, callbacks=(), **overrides):
    if setup.front == "pytorch_lightning":
        import pytorch_lightning as pl
    else:
        import lightning.pytorch as pl
    is_manual = setup.front == "manual"

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.toy = Toy()
            self.automatic_optimization = not is_manual

        def training_step(self, batch, batch_idx):
            loss = self.toy(**batch)["loss"]
            if fault_of(batch) == "return_none":
                return None
            if not is_manual:
                return loss
            self.manual_backward(loss)
            if setup.zero_stage is not None or (batch_idx + 1) % plan.accumulation == 0:
                self.optimizers().step()
            if (batch_idx + 1) % plan.accumulation == 0:
                self.lr_schedulers().step()
                if setup.zero_stage is None:
                    self.optimizers().zero_grad()
            return None

        def configure_model(self):
            if setup.back == "fsdp2":
                shard(self.toy, setup.back)

        def configure_optimizers(self):
            optimizer, parts.scheduler = optimizer_and_scheduler(self.trainer.model)
            return [optimizer], [{"scheduler": parts.scheduler, "interval": "step"}]

        def on_train_start(self):
            parts.optimizer = self.trainer.optimizers[0]

    class Recorder(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            parts.logs.append(metrics)

    options = {"precision": "bf16-mixed" if setup.precision == "bf16" else "32-true"}
    if scaler := make_scaler(setup):
        parts.scaler = scaler
        options = {"plugins": [pl.plugins.MixedPrecision("16-mixed", DEVICE, scaler)]}
    if not is_manual:
        options["accumulate_grad_batches"] = plan.accumulation
        options["gradient_clip_val"] = CLIP if setup.clip else None
    if policy := explicit_policy(plan):
        callbacks = [*callbacks, safestep.SafeStepCallback(policy)]
    options |= {
        **lightning_layout(),
        "strategy": lightning_strategy(pl, setup, plan),
        "max_epochs": 2 if plan.resume_from else 1,
        "callbacks": list(callbacks),
        "logger": Recorder(),
        "use_distributed_sampler": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    made = pl.Trainer(**options | overrides)
    parts.model = Module()
    parts.steps = lambda: made.global_step
    return made


def lightning(setup, plan, parts):
    made = make_lightning(setup, plan, parts)
    loader = loader_of(plan.but(windows=plan.windows[plan.done_windows :]))
    made.fit(parts.model, loader, ckpt_path=plan.resume_from and f"{plan.resume_from}/last.ckpt")
    if plan.save_to:
        made.save_checkpoint(f"{plan.save_to}/last.ckpt")


# These have no call of safestep's in them. patch_all() is all that guards them.
UNCHANGED = ("unchanged", "fabric", "accelerate")
FRONTS = {
    "plain": plain,
    "unchanged": plain,
    "fabric": fabric,
    "engine": engine,
    "accelerate": accelerate,
    "trainer": trainer,
    "lightning": lightning,
    "pytorch_lightning": lightning,
    "manual": lightning,
}
