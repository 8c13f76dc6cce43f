"""What the frames of torch and of the frameworks mean. Their private names are used only here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

# Activity: (part of the file's path, function). tests/watch checks that each exists.
ACTIVITIES = {
    "backward": [("torch/autograd/__init__.py", "backward")],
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
    "metrics": [("logger_connector/result.py", "compute")],
}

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
    ("torch/autograd/graph.py", "_engine_run_backward"),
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
