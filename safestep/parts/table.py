"""Every part, and the names that it needs and that a framework's next release may drop.

tests/parts/test_inventory.py fails for a private name that the package uses and that is not
here. Also list the public methods that a part wraps on an object of a private class, and give the
parameters of a function whose wrapper does not pass on whatever it gets.
"""

from __future__ import annotations

from safestep.job import C10D
from safestep.parts.part import Part

LIGHTNING_NAMESPACES = ("lightning.pytorch", "pytorch_lightning")


def _of(owner: str, *members: str) -> tuple[str, ...]:
    """``owner`` is ``module:`` or ``module:Class.``."""
    return tuple(owner + member for member in members)


_GROUP = f"{C10D}:ProcessGroup."
_COUNT = "torch._C._distributed_c10d:Backend._get_sequence_number_for_group"
_MODULE = "torch.nn.modules.module:Module."
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel."
_LOADERS = "torch.utils.data.dataloader:"
_ITERATOR = f"{_LOADERS}_BaseDataLoaderIter."
_WORKERS = f"{_LOADERS}_MultiProcessingDataLoaderIter."
_ACCELERATOR = "accelerate.accelerator:Accelerator."
_TRAINER = "transformers.trainer:Trainer."
_MODELING = "transformers.modeling_utils:"
_RECOVER = {"recover": False}

# What safestep's modules need as they are imported, and what all parts ask of a process group.
BASE = Part(
    "all of safestep",
    names=(
        *_of("torch:", "_disable_dynamo", "_C._TorchDispatchModeKey"),
        *_of(_LOADERS, "_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter"),
        "torch.utils._python_dispatch:TorchDispatchMode",
        f"{C10D}:_world",
        f"{C10D}:_get_default_store or {_GROUP}get_group_store",
        *_of(_GROUP, "_get_backend", "_device_types"),
    ),
)

TIMEOUTS = Part(
    "passing the job's timeout on to new process groups",
    homes=("comm.timeouts",),
    names=_of(f"{C10D}:", "_get_default_timeout", "_new_process_group_helper"),
    requires=(BASE,),
    options={"timeout": None},
)

WATCHDOG = Part(
    "the watchdog",
    homes=("watch",),
    names=(
        *_of(f"{C10D}:", "_update_default_pg", "_new_process_group_helper", "_get_default_group"),
        "torch.distributed.c10d_logger:_get_msg_dict",
        _COUNT,
    ),
    requires=(BASE,),
    options={"stall_limit": None},
    is_extra=True,
)

SAMPLES = Part(
    "following the samples of data loaders",
    homes=("samples",),
    names=(
        *_of(
            _ITERATOR, "_next_index()", "_auto_collation", "_dataset", "_collate_fn", "_num_workers"
        ),
        *_of(_WORKERS, "_send_idx", "_task_info"),
        "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch",
        "torch._utils:ExceptionWrapper.reraise",
        "torch:_C._functorch.is_functorch_wrapped_tensor",
    ),
    requires=(BASE,),
    options={"on_bad_sample": "raise"},
    is_extra=True,
)

# A rank that starts without safestep would never vote.
CHILDREN = Part(
    "the guard of ranks that the script starts", homes=("integrations.patching", "cli.launchers")
)

STEPS = Part(
    "the guard of training steps",
    homes=("", "recovery.saving.torch_save"),
    names=(
        *_of("torch:", "_foreach_norm", "_foreach_copy_", "Tensor._version", "Tensor._values"),
        *_of(
            "torch:_C.",
            *("_current_graph_task_id", "_are_functorch_transforms_active", "_is_tracing"),
            *("_len_torch_dispatch_stack", "_get_dispatch_mode", "_FunctionBase._sequence_nr"),
            *("_group_tensors_by_device_and_dtype", "_autograd._get_sequence_nr"),
            "_functorch.is_functorch_wrapped_tensor",
        ),
        _COUNT,
        *_of(_MODULE, "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
        *_of(_DDP, "_join_config", "_comm_hooks", "_pre_forward", "_post_forward"),
        *_of(_DDP, "_has_rebuilt_buckets", "_module_parameters"),
        *_of("torch:_C._functions.MulBackward0.", "_saved_self", "_saved_other"),
        "torch.optim.optimizer:Optimizer._optimizer_step_pre_hooks",
        "torch.optim.optimizer:_global_optimizer_pre_hooks",
        "torch.distributed.algorithms.join:Join._joinables",
        *_of(
            "torch.amp.grad_scaler:GradScaler.",
            *("_scale", "_per_optimizer_states", "_check_inf_per_device(optimizer)"),
        ),
        "torch._dynamo.eval_frame:skip_code",
        "torch._dynamo.eval_frame:DisableContext._torchdynamo_disable",
        "torch._dynamo.eval_frame:OptimizedModule._orig_mod",
    ),
    requires=(BASE, CHILDREN),
    options={"on_invalid": "skip", "spike_factor": None, **_RECOVER},
)

PIPELINES = Part(
    "the vote among a pipeline's stages",
    homes=("backends.pipelining",),
    names=_of(
        "torch.distributed.pipelining.schedules:PipelineSchedule",
        *("Single._has_backward", "Single._stage", "Multi._stages"),
    ),
    requires=(STEPS,),
    options=STEPS.options,
)

OUT_OF_MEMORY = Part(
    "going on after an out-of-memory error",
    homes=("integrations.out_of_memory", "integrations.splitting"),
    names=(
        "torch.nn.modules.batchnorm:_BatchNorm",
        "torch._ops:OpOverload._schema",
        *_of("torch:Tensor.", "_backward_hooks", "_post_accumulate_grad_hooks", "_is_view"),
    ),
    requires=(STEPS,),
    options={"on_out_of_memory": "raise"},
)

INDICES = Part(
    "the check of indices and labels",
    homes=("indices",),
    names=(
        *_of("torch.jit._builtins:", "_find_builtin", "_register_builtin"),
        "torch:_guards.CompileContext.try_get",
        *_of("torch:", "embedding", "embedding_bag", "embedding_renorm_"),
        *_of("torch:_C._nn.", "cross_entropy_loss", "nll_loss_nd"),
    ),
    requires=(STEPS,),
    options={"on_bad_index": "raise"},
)

LOADER_WORKERS = Part(
    "keeping loader workers alive through a signal",
    homes=("recovery.stopping.loader_workers",),
    names=(
        *_of(_WORKERS, "__init__(loader)", "_workers", "_worker_pids_set"),
        "torch.utils.data._utils.signal_handling:_remove_worker_pids",
    ),
    requires=(BASE,),
    options=_RECOVER,
    is_extra=True,
)

# Extra, since the first use may be a save after hours of training.
SAVES = Part(
    "marking complete checkpoints",
    homes=("integrations.saving", "recovery.saving"),
    requires=(BASE,),
    is_extra=True,
)


def _saves(whose: str, framework: str, *names: str) -> Part:
    return Part(f"marking {whose} checkpoints", SAVES.homes, names, (SAVES,), framework, {}, True)


DCP_SAVES = _saves(
    "torch.distributed.checkpoint's",
    "torch.distributed.checkpoint",
    "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
)

RECOVERY = Part(
    "recover",
    homes=("recovery",),
    names=(
        *_of(_ITERATOR, "_num_yielded", "_num_workers", "_sampler_iter"),
        f"{_MODULE}_register_state_dict_hook",
    ),
    requires=(STEPS, SAVES, LOADER_WORKERS),
    options=_RECOVER,
)

ACCELERATE = Part(
    "the guard of steps under Accelerate",
    homes=("integrations.accelerate",),
    names=(
        *_of(_ACCELERATOR, "_models", "_optimizers", "_schedulers", "_dataloaders"),
        *_of(_ACCELERATOR, "save_state", "save_model", "log"),
        "accelerate.optimizer:AcceleratedOptimizer._is_overflow",
    ),
    requires=(STEPS,),
    framework="accelerate",
    options=STEPS.options,
)

ACCELERATE_SAVES = _saves(
    "Accelerate's", "accelerate", *_of(_ACCELERATOR, "_models", "_optimizers")
)

TRAINER = Part(
    "the guard of Trainer's steps",
    homes=("integrations.trainer",),
    names=_of(
        _TRAINER,
        *("_load_optimizer_and_scheduler(checkpoint, ...)", "_prepare_inputs(inputs)"),
        *(
            "_save_optimizer_and_scheduler(output_dir, ...)",
            "_maybe_log_save_evaluate(tr_loss, ...)",
        ),
        *("_globalstep_last_logged", "_evaluate", "evaluation_loop"),
    ),
    requires=(ACCELERATE,),
    framework="transformers",
    options=STEPS.options,
)

TRAINER_SAVES = _saves(
    "Trainer's",
    "transformers",
    *_of(_TRAINER, "_save_checkpoint", "_get_output_dir(trial)", "_push_from_checkpoint"),
    f"transformers.trainer_utils:rotate_checkpoints or {_TRAINER}_rotate_checkpoints",
    f"transformers.trainer_utils:sort_checkpoints or {_TRAINER}_sorted_checkpoints",
)

TRAINER_RECOVERY = Part(
    "recover under Trainer",
    homes=tuple(f"integrations.trainer.{each}" for each in ("loop", "data")),
    names=_of(
        _TRAINER,
        *("_trial", "_save_rng_state(output_dir)", "_load_rng_state(checkpoint)"),
        *("_save_checkpoint(model, trial, ...)", "_evaluate(trial, ignore_keys_for_eval, ...)"),
    ),
    requires=(TRAINER, TRAINER_SAVES, RECOVERY),
    framework="transformers",
    options=_RECOVER,
)

_WARN = {"on_divergence": "warn"}

TRAINER_ROLLBACK = Part(
    "on_divergence under Trainer",
    homes=("integrations.trainer.rollback",),
    names=(
        *_of(_TRAINER, "_inner_training_loop", "_wrap_model", "_created_lr_scheduler"),
        f"{_TRAINER}_load_from_checkpoint(resume_from_checkpoint, ...)",
        "transformers.trainer:deepspeed_init",
    ),
    requires=(TRAINER_RECOVERY,),
    framework="transformers",
    options=_WARN,
)

DEEPSPEED = Part(
    "the guard of DeepSpeed's steps",
    homes=("integrations.deepspeed", "backends.deepspeed_engine", "backends.deepspeed_gradients"),
    names=(
        *_of("deepspeed.runtime.engine:DeepSpeedEngine.", "_take_model_step", "_config"),
        "deepspeed.runtime.config:DeepSpeedConfig._param_dict",
        "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer._update_scale(has_overflow)",
        *_of(
            "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.",
            *("_update_scale(has_overflow)", "_get_norm_groups"),
        ),
    ),
    requires=(STEPS,),
    framework="deepspeed",
    options=STEPS.options,
)

ZERO3_LOADING = Part(
    "loading models with weight norm under ZeRO-3",
    homes=("integrations.deepspeed.zero3_loading",),
    names=(
        f"{_MODULE}_load_state_dict_pre_hooks",
        "torch.nn.init:_calculate_fan_in_and_fan_out",
        f"{_MODELING}PreTrainedModel._initialize_weights",
        f"{_MODELING}_load_state_dict_into_zero3_model(model_to_load, state_dict, ...)"
        f" or {_MODELING}_load_state_dict_into_model(model_to_load, state_dict, ...)",
    ),
    requires=(BASE,),
    framework="transformers",
    is_extra=True,
)


class LightningParts:
    """One namespace's. The other may be installed in another release."""

    def __init__(self, namespace: str) -> None:
        package = namespace.partition(".")[0]
        fabric = "lightning.fabric" if package == "lightning" else "lightning_fabric"
        trainer = f"{namespace}.trainer.trainer:Trainer."
        fit_loop = f"{namespace}.loops.fit_loop:_FitLoop."
        epoch_loop = f"{namespace}.loops.training_epoch_loop:_TrainingEpochLoop."
        val_loop = f"{namespace}.loops.evaluation_loop:_EvaluationLoop."
        connectors = f"{namespace}.trainer.connectors"
        checkpoints = f"{connectors}.checkpoint_connector:_CheckpointConnector."
        self.steps = Part(
            f"the guard of steps under {namespace}",
            homes=("integrations.lightning",),
            names=(
                f"{namespace}.core.module:LightningModule._param_requires_grad_state",
                *_of(fit_loop, "_data_fetcher", "on_advance_end"),
                *_of(epoch_loop, "_batches_that_stepped", "advance", "manual_optimization"),
                f"{namespace}.loops.optimization.manual:_ManualOptimization.optim_step_progress",
                f"{val_loop}run",
            ),
            requires=(STEPS,),
            framework=package,
            options=STEPS.options,
        )
        self.stops = Part(
            f"acting on a signal at one step on all ranks under {namespace}",
            homes=("integrations.lightning.signals", "integrations.lightning.boundaries"),
            names=(
                *_of(trainer, "_signal_connector", "_accelerator_connector"),
                *_of(
                    f"{connectors}.signal_connector:_SignalConnector.",
                    *("_sigterm_notifier_fn(signum, _)", "_slurm_sigusr_handler_fn(signum, _)"),
                    *("register_signal_handlers()", "received_sigterm"),
                ),
                *_of(fit_loop, "on_advance_end()", "on_run_end()"),
                *_of(val_loop, "run()", "on_run_start()", "on_run_end()"),
                f"{epoch_loop}on_advance_end",
            ),
            requires=(self.steps,),
            framework=package,
            options=_RECOVER,
        )
        self.saves = _saves(
            f"{namespace}'s",
            package,
            f"{checkpoints}_parse_ckpt_path(state_fn, ckpt_path, ...)",
            f"{namespace}.callbacks.model_checkpoint:ModelCheckpoint._remove_checkpoint",
        )
        self.recovery = Part(
            f"recover under {namespace}",
            homes=tuple(
                f"integrations.lightning.{each}"
                for each in ("loop", "boundaries", "data", "identity")
            ),
            names=(
                *_of(trainer, "_checkpoint_connector", "_logger_connector"),
                *_of(checkpoints, "_restore_modules_and_callbacks", "dump_checkpoint"),
                f"{connectors}.logger_connector.logger_connector:_LoggerConnector._callback_metrics",
                *_of(fit_loop, "_restarting", "_last_train_dl_reload_epoch", "_combined_loader"),
                f"{fit_loop}_data_source",
                *_of(fit_loop, "_load_combined_loader_states()", "on_advance_start()", "advance"),
                *_of(epoch_loop, "_num_ready_batches_reached", "update_lr_schedulers"),
                *_of(epoch_loop, "on_run_start(data_fetcher)", "reset()"),
                f"{fabric}.strategies.launchers.subprocess_script:"
                "_ChildProcessObserver._terminate_all",
            ),
            requires=(self.stops, self.saves, RECOVERY),
            framework=package,
            options=_RECOVER,
        )
        self.rollback = Part(
            f'on_divergence="rollback" under {namespace}',
            homes=("integrations.lightning.rollback",),
            names=(
                *_of(checkpoints, "restore", "_ckpt_path"),
                *_of(fit_loop, "run()", "on_run_start()"),
                *_of(epoch_loop, "_should_accumulate", "automatic_optimization"),
                *_of(
                    f"{namespace}.callbacks.model_checkpoint:ModelCheckpoint.",
                    *("_every_n_train_steps", "_train_time_interval", "_last_global_step_saved"),
                ),
            ),
            requires=(self.recovery,),
            framework=package,
            options=_WARN,
        )


LIGHTNING = {namespace: LightningParts(namespace) for namespace in LIGHTNING_NAMESPACES}

PARTS = tuple(
    value
    for table in (globals().copy(), *map(vars, LIGHTNING.values()))
    for value in table.values()
    if isinstance(value, Part)
)


def part_of(home: str, patched_module: str) -> Part | None:
    """The part that a patch belongs to, given the module of safestep that has its wrapper."""
    package, _, home = home.partition(".")
    if package != "safestep" or home == "comm.part_agreement":  # the agreement is never off
        return None
    fitting = (
        (part, (len(prefix), len(part.framework)))
        for part in PARTS
        for prefix in part.homes
        if home.startswith(prefix) and patched_module.startswith(part.framework)
    )
    return max(fitting, key=lambda pair: pair[1])[0]
