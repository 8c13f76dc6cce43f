"""What the lines of a stack mean: which are the user's, and what a framework does at the others.

Every function name of torch or of a framework that the watchdog looks for is here. This module
does not import torch, since the sidecar uses it.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from safestep.watch import snapshot

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SAFESTEP = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Frameworks may be installed from a checkout, and the user's own package from a wheel.
_INSTALLED = re.compile(r"/(site|dist)-packages/|/src/(transformers|accelerate|lightning)/")
_PLUMBING = re.compile(
    r"^<frozen|/torch/(_\w+|autograd|cuda|distributed|nn|optim|overrides|utils)\b"
    r"|/deepspeed/(runtime|comm|utils)/|/wrapt/|/typing_extensions.py"
)
# These pass on a collective that their caller asked for.
_CARRIER_FILES = re.compile(
    r"^<frozen|/wrapt/|/typing_extensions.py|/torch/(_\w+|autograd|overrides|utils)\b|/torch/nn/modules/module.py"
    r"|/torch/distributed/(distributed_c10d|c10d_logger|_functional_collectives|nn/functional)"
    r"|/deepspeed/(comm|utils)/|/accelerate/(state|optimizer|utils/(operations|deepspeed)).py"
    r"|/(lightning\w*|pytorch_lightning)/(\w+/)?(strategies|utilities|plugins)/"
)
_CARRIER_FUNCTIONS = re.compile(
    r"(all_|distributed_)?(gather|reduce|broadcast|concat)(_for_metrics)?|barrier"
    r"|backward|wait_for_everyone|pad_across_processes|wrapp(er|ed\w*)|<(genexpr|\w+comp)>"
)
_PACKAGES = {
    "torch": "torch",
    "deepspeed": "DeepSpeed",
    "transformers": "Transformers",
    "accelerate": "Accelerate",
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "lightning_fabric": "Lightning",
}


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} in {self.function}"


def in_safestep(file: str) -> bool:
    # The demo's scenes stand for a user's script.
    return file.startswith(_SAFESTEP) and not file.startswith(_SAFESTEP + "cli/demos/")


def user_line(stack: Sequence[Line]) -> str:
    """The innermost line of the user's code or, failing that, of anything but the plumbing."""
    candidates = [line for line in stack if not is_plumbing(line.file)]
    own = [line for line in candidates if is_script(line.file)]
    for line in (own or candidates or stack)[:1]:
        return _short(line)
    return ""


def is_our_collective(line: Line) -> bool:
    return line.file.startswith(_SAFESTEP + "comm/")


def is_script(file: str) -> bool:
    """Whether it is the user's own code, as far as its place on the disk tells."""
    return not is_plumbing(file) and (file.startswith(_SAFESTEP) or not _installed(file))


def framework_line(stack: Sequence[Line], or_plumbing: bool = False) -> str:
    """The innermost line that says what a library, called by the user's code, is doing."""
    telling = [line for line in below_script(stack) if not only_carries(line)]
    # Of torch's and DeepSpeed's frames, the one that was called from outside says the most.
    outermost = telling[-1:] if or_plumbing else []
    for line in [each for each in telling if not is_plumbing(each.file)] + outermost:
        return f"{package_of(line.file)}: {_short(line)}"
    return ""


def below_script(stack: Sequence[Line]) -> list[Line]:
    """The frames of the libraries that the user's innermost line has called."""
    return list(itertools.takewhile(lambda line: not is_script(line.file), stack))


def only_carries(line: Line) -> bool:
    """Whether a library's frame says nothing about the purpose of a collective below it."""
    return (
        in_safestep(line.file)
        or in_standard_library(line.file)
        or bool(_CARRIER_FILES.search(line.file) or _CARRIER_FUNCTIONS.fullmatch(line.function))
    )


def package_of(file: str) -> str:
    package = re.split(r"/(?:site-packages|dist-packages|src)/", file)[-1].partition("/")[0]
    known = (name for folder, name in _PACKAGES.items() if f"/{folder}/" in file)
    return _PACKAGES.get(package, package.removesuffix(".py")) or next(known, "a library")


def _short(line: Line) -> str:
    return str(line._replace(file=os.path.basename(line.file)))


def without_bootstrap(stack: Sequence[Line]) -> list[Line]:
    """Drop the outermost frames, of runpy or multiprocessing, that only start the script."""
    kept = list(stack)
    while len(kept) > 1 and (is_plumbing(kept[-1].file) or kept[-1].file == "<string>"):
        kept.pop()
    return kept if not is_plumbing(kept[-1].file) else list(stack)


def _installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


def is_plumbing(file: str) -> bool:
    return in_safestep(file) or in_standard_library(file) or bool(_PLUMBING.search(file))


def in_standard_library(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and not _installed(file)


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
    "Trainer": [("transformers/trainer.py", "train")],
    "generate": [("transformers/generation/utils.py", "generate")],
}

# (kind, wrapper, description): the frames that issue such a collective. The innermost decides.
COLLECTIVES = {
    (snapshot.GRADIENTS, "DDP", "DDP's gradient bucket"): [
        ("ddp_comm_hooks/default_hooks.py", "_allreduce_fut"),
        ("ddp_comm_hooks/default_hooks.py", "fp16_compress_hook"),
        ("ddp_comm_hooks/default_hooks.py", "bf16_compress_hook"),
        ("ddp_comm_hooks/powerSGD_hook.py", "powerSGD_hook"),
    ],
    (snapshot.BUFFERS, "DDP", "DDP's broadcast of buffers"): [(_DDP, "_sync_buffers")],
    (snapshot.FORWARD, "DDP", "DDP's set-up of a forward pass"): [(_DDP, "_pre_forward")],
    (snapshot.LIBRARY, "DDP", "DDP's constructor"): [(_DDP, "__init__")],
    (snapshot.FORWARD, "", "SyncBatchNorm's statistics"): [("nn/modules/_functions.py", "forward")],
    (snapshot.BACKWARD, "", "SyncBatchNorm's gradients"): [
        ("nn/modules/_functions.py", "backward")
    ],
    (snapshot.FORWARD, "ZeRO", "ZeRO-3's forward gather"): [
        ("zero/parameter_offload.py", "pre_sub_module_forward_function")
    ],
    (snapshot.BACKWARD, "ZeRO", "ZeRO-3's backward gather"): [
        ("zero/parameter_offload.py", "pre_sub_module_backward_function")
    ],
    (snapshot.FORWARD, "ZeRO", "ZeRO-3's check of the order of modules"): [
        ("zero/partitioned_param_coordinator.py", "reset_step")
    ],
    (snapshot.LIBRARY, "ZeRO", "ZeRO-3's gather"): [("zero/partition_parameters.py", "__enter__")],
    (snapshot.LIBRARY, "ZeRO", "ZeRO-3's partitioning of a new module"): [
        ("zero/partition_parameters.py", "_post_init_method")
    ],
    (snapshot.GRADIENTS, "ZeRO", "DeepSpeed's reduction of gradients"): [
        *_ZERO_REDUCTIONS,
        ("deepspeed/runtime/engine.py", "buffered_allreduce_fallback"),
    ],
    (snapshot.STEP, "ZeRO", "DeepSpeed's optimizer step"): [
        ("deepspeed/runtime/engine.py", "step")
    ],
    (snapshot.FORWARD, "FSDP", "FSDP's forward gather"): [
        ("fsdp/_runtime_utils.py", "_pre_forward"),
        ("/_fsdp_param_group.py", "pre_forward"),
    ],
    (snapshot.BACKWARD, "FSDP", "FSDP's backward gather"): [
        ("fsdp/_runtime_utils.py", "_pre_backward_hook"),
        ("/_fsdp_param_group.py", "pre_backward"),
    ],
    (snapshot.GRADIENTS, "FSDP", "FSDP's reduction of gradients"): [
        ("fsdp/_runtime_utils.py", "_reduce_grad"),
        ("/_fsdp_param_group.py", "post_backward"),
    ],
    (snapshot.METRICS, "", "Lightning's reduction of a logged value"): [
        ("logger_connector/result.py", "compute"),
        ("logger_connector/result.py", "update"),
    ],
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
    AUTOGRAD_ENGINE,
    ("torch/nn/parallel/distributed.py", "_distributed_broadcast_coalesced"),
    ("torch/distributed/utils.py", "_verify_param_shape_across_processes"),
    ("torch/distributed/utils.py", "_sync_params_and_buffers"),
]
WORKER_LOOP = ("torch/utils/data/_utils/worker.py", "_worker_loop")
DEVICE_SYNC = ("torch/cuda/__init__.py", "synchronize")
# torchelastic's @record, which points faulthandler at stderr.
ELASTIC_RECORD = ("elastic/multiprocessing/errors/__init__.py", "wrapper")
# In frames of these files, `self` is a model.
MODEL_HOLDERS = ("torch/nn/modules/module.py", "deepspeed/runtime/engine.py")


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
