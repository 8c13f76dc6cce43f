"""Lets the frameworks take, on CPU ranks, the paths that they take on GPUs.

The oldest stack has no stand-in, so these are its only way to DeepSpeed.
"""

import importlib
import inspect
import os

import torch


def deepspeed_on_cpu():
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    # An op for inference only, which takes minutes to compile.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    type(get_accelerator()).is_fp16_supported = lambda self: True
    os.environ.setdefault("LOCAL_SIZE", os.environ.get("WORLD_SIZE", "1"))
    if "launch_handles[-1].wait()" in inspect.getsource(deepspeed.zero.partition_parameters):
        _wait_for_every_gather()


def _wait_for_every_gather():
    # Older releases wait for the last of several gathers only, which NCCL's ordering forgives
    # and gloo's threads do not.
    from deepspeed import comm

    gather = comm.all_gather_into_tensor

    def finished_gather(*args, **kwargs):
        handle = gather(*args, **kwargs)
        if handle is not None:
            handle.wait()
        return handle

    # Reports name the first frame outside the frameworks, and this one is not the user's.
    finished_gather.__code__ = finished_gather.__code__.replace(co_filename=comm.__file__)
    comm.all_gather_into_tensor = finished_gather


def accelerate_deepspeed_on_cpu():
    """Call before TrainingArguments or Accelerator. Accelerate would see one process."""
    from accelerate.state import PartialState
    from accelerate.utils import DistributedType

    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)


def deepspeed_config(stage, precision="fp32", offload=False, accumulation=1, **overrides):
    """A config for tiny models with torch's own optimizers, which need no compiler."""
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": 0, "stage3_param_persistence_threshold": 0}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 4, "hysteresis": 1},
        **overrides,
    }


def lightning_deepspeed_on_cpu(pl):
    """Lightning's DeepSpeed strategy, less its refusal of a CPU."""

    class DeepSpeedOnCpu(pl.strategies.DeepSpeedStrategy):
        setup_environment = pl.strategies.DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()
            importlib.import_module("deepspeed").init_distributed("gloo")

        def setup(self, trainer):
            self._init_config_if_needed()
            super().setup(trainer)

    return DeepSpeedOnCpu


def load_to_indexed_cpu():
    """Old Trainers resume with map_location="cpu:0", which torch does not know."""

    def restore(storage, location):
        return storage if location.startswith("cpu:") else None

    torch.serialization.register_package(99, lambda storage: None, restore)
