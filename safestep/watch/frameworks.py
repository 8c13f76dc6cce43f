"""What the frames of torch and of the frameworks mean. All their function names are here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from safestep.watch.hangs.evidence import model as kinds
from safestep.watch.source import Line

AUTOGRAD_ENGINE = ("torch/autograd/graph.py", "_engine_run_backward")
_DDP = "torch/nn/parallel/distributed.py"
_ZERO_1_2, _ZERO_3 = "zero/stage_1_and_2.py", "zero/stage3.py"
_ZERO_REDUCTIONS = [(_ZERO_1_2, "reduce_ipg_grads"), (_ZERO_3, "__reduce_and_partition_ipg_grads")]

# Activity: (part of the file's path, function). tests/watch checks that each exists.
ACTIVITIES = {
    "backward": [("torch/autograd/__init__.py", "backward")],
    "reduction": _ZERO_REDUCTIONS,
    "end of backward": [
        (_ZERO_1_2, "reduce_gradients"),
        (_ZERO_1_2, "independent_gradient_partition_epilogue"),
        (_ZERO_3, "independent_gradient_partition_epilogue"),
    ],
    "data loader": [("torch/utils/data/dataloader.py", "__next__")],
    "save": [
        ("deepspeed/runtime/engine.py", "save_checkpoint"),
        ("deepspeed/runtime/engine.py", "save_16bit_model"),
        ("deepspeed/runtime/engine.py", "_zero3_consolidated_16bit_state_dict"),
        ("transformers/trainer.py", "save_model"),
        ("pytorch/trainer/trainer.py", "save_checkpoint"),
        ("pytorch_lightning/trainer/trainer.py", "save_checkpoint"),
        ("torch/nn/modules/module.py", "state_dict"),
    ],
    "load": [("transformers/modeling_utils.py", "from_pretrained")],
    "main process first": [
        ("transformers/training_args.py", "main_process_first"),
        ("accelerate/state.py", "_goes_first"),
    ],
    "ModelCheckpoint": [
        ("callbacks/model_checkpoint.py", "_save_topk_checkpoint"),
        ("callbacks/model_checkpoint.py", "_save_last_checkpoint"),
    ],
    "generate": [("transformers/generation/utils.py", "generate")],
}

# (kind, wrapper, description): the frames that issue such a collective. The innermost decides.
COLLECTIVES = {
    (kinds.GRADIENTS, "DDP", "DDP's gradient bucket"): [
        ("ddp_comm_hooks/default_hooks.py", "_allreduce_fut"),
        ("ddp_comm_hooks/default_hooks.py", "fp16_compress_hook"),
        ("ddp_comm_hooks/default_hooks.py", "bf16_compress_hook"),
        ("ddp_comm_hooks/powerSGD_hook.py", "powerSGD_hook"),
    ],
    (kinds.BUFFERS, "DDP", "DDP's broadcast of buffers"): [(_DDP, "_sync_buffers")],
    (kinds.FORWARD, "DDP", "DDP's set-up of a forward pass"): [(_DDP, "_pre_forward")],
    (kinds.LIBRARY, "DDP", "DDP's constructor"): [(_DDP, "__init__")],
    (kinds.FORWARD, "", "SyncBatchNorm's statistics"): [("nn/modules/_functions.py", "forward")],
    (kinds.BACKWARD, "", "SyncBatchNorm's gradients"): [("nn/modules/_functions.py", "backward")],
    (kinds.FORWARD, "ZeRO", "ZeRO-3's forward gather"): [
        ("zero/parameter_offload.py", "pre_sub_module_forward_function")
    ],
    (kinds.BACKWARD, "ZeRO", "ZeRO-3's backward gather"): [
        ("zero/parameter_offload.py", "pre_sub_module_backward_function")
    ],
    (kinds.FORWARD, "ZeRO", "ZeRO-3's check of the order of modules"): [
        ("zero/partitioned_param_coordinator.py", "reset_step")
    ],
    (kinds.LIBRARY, "ZeRO", "ZeRO-3's gather"): [("zero/partition_parameters.py", "__enter__")],
    (kinds.LIBRARY, "ZeRO", "ZeRO-3's partitioning of a new module"): [
        ("zero/partition_parameters.py", "_post_init_method")
    ],
    (kinds.GRADIENTS, "ZeRO", "DeepSpeed's reduction of gradients"): [
        *_ZERO_REDUCTIONS,
        ("deepspeed/runtime/engine.py", "buffered_allreduce_fallback"),
    ],
    (kinds.STEP, "ZeRO", "DeepSpeed's optimizer step"): [("deepspeed/runtime/engine.py", "step")],
    (kinds.FORWARD, "FSDP", "FSDP's forward gather"): [
        ("fsdp/_runtime_utils.py", "_pre_forward"),
        ("/_fsdp_param_group.py", "pre_forward"),
    ],
    (kinds.BACKWARD, "FSDP", "FSDP's backward gather"): [
        ("fsdp/_runtime_utils.py", "_pre_backward_hook"),
        ("/_fsdp_param_group.py", "pre_backward"),
    ],
    (kinds.GRADIENTS, "FSDP", "FSDP's reduction of gradients"): [
        ("fsdp/_runtime_utils.py", "_reduce_grad"),
        ("/_fsdp_param_group.py", "post_backward"),
    ],
    (kinds.METRICS, "", "Lightning's reduction of a logged value"): [
        ("logger_connector/result.py", "compute"),
        ("logger_connector/result.py", "update"),
    ],
}

# (part of the file's path, function, the local that is read)
LIGHTNING_RUNS = [
    ("lightning/pytorch/trainer/call.py", "_call_and_handle_interrupt", "trainer"),
    ("pytorch_lightning/trainer/call.py", "_call_and_handle_interrupt", "trainer"),
]
TRAINER_RUN = ("transformers/trainer.py", "train", "self")
DECODING_LOOPS = [
    ("transformers/generation/utils.py", "_sample", "synced_gpus"),
    ("transformers/generation/utils.py", "_beam_search", "synced_gpus"),
]
# Trainer's save on SIGTERM, which runs some seconds after its handler. Not in older releases.
JIT_CHECKPOINT = ("transformers/trainer_jit_checkpoint.py", "execute_jit_checkpoint")

# (part of the file's path, function, the local that holds what is being gathered)
GATHERS = [
    ("zero/parameter_offload.py", "pre_sub_module_forward_function", "sub_module"),
    ("zero/parameter_offload.py", "pre_sub_module_backward_function", "sub_module"),
    ("zero/partition_parameters.py", "__enter__", "self"),
    ("zero/partition_parameters.py", "_post_init_method", "module"),
    ("fsdp/_runtime_utils.py", "_pre_forward", "module"),
    ("fsdp/_runtime_utils.py", "_pre_backward_hook", "module"),
    ("/_fsdp_param_group.py", "unshard", "self"),
    ("/_fsdp_param_group.py", "wait_for_unshard", "self"),
]

# C++ behind these frames waits for the collectives that it issues.
NATIVE_WAITS = [
    AUTOGRAD_ENGINE,
    ("torch/nn/parallel/distributed.py", "_distributed_broadcast_coalesced"),
    ("torch/distributed/utils.py", "_verify_param_shape_across_processes"),
    ("torch/distributed/utils.py", "_sync_params_and_buffers"),
]
DEVICE_SYNC = ("torch/cuda/__init__.py", "synchronize")
# Calls its argument, and says nothing about it.
PASS_THROUGH = ("deepspeed/utils/nvtx.py", "wrapped_fn")
# torchelastic's @record, which points faulthandler at stderr.
ELASTIC_RECORD = ("elastic/multiprocessing/errors/__init__.py", "wrapper")

_MODEL_HOLDERS = ("torch/nn/modules/module.py", "deepspeed/runtime/engine.py")


def is_frame(frame: FrameType, path: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_code.co_filename.endswith(path)


def is_line(line: Line, path: str, function: str) -> bool:
    return line.function == function and line.file.endswith(path)


def activities(frames: Sequence[FrameType]) -> tuple[str, ...]:
    return tuple(
        activity
        for activity, places in ACTIVITIES.items()
        if any(is_frame(frame, *place) for frame in frames for place in places)
    )


def gathering(frames: Sequence[FrameType]) -> str:
    """Name the module or parameter that ZeRO-3 or FSDP is gathering. Innermost frame first."""
    for frame in frames:
        for path, function, local in GATHERS:
            if is_frame(frame, path, function) and (
                name := _name_of(frame.f_locals.get(local), frames)
            ):
                return name
    return ""


def _name_of(subject: Any, frames: Sequence[FrameType]) -> str:
    if hasattr(subject, "_module_fqn"):  # FSDP2's parameter group
        return subject._module_fqn or "the root module"
    if isinstance(subject, torch.nn.Module):
        for model in _models(frames):
            for name, module in model.named_modules():
                if module is subject and name:
                    return name.removeprefix("module.").replace("_fsdp_wrapped_module.", "")
        return type(subject).__name__
    for parameter in getattr(subject, "params", ())[:1]:  # DeepSpeed's GatheredParameters
        for model in _models(frames):
            for name, candidate in model.named_parameters():
                if candidate is parameter:
                    return name.removeprefix("module.")
        return f"a parameter of shape {list(parameter.ds_shape)}"
    return ""


def _models(frames: Sequence[FrameType]) -> Iterator[torch.nn.Module]:
    for frame in reversed(frames):
        if frame.f_code.co_filename.endswith(_MODEL_HOLDERS):
            holder = frame.f_locals.get("self")
            if isinstance(holder, torch.nn.Module):
                yield holder
