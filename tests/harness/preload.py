"""Imported once by the fork server, so that ranks start in milliseconds."""

import contextlib
import gc
import importlib
import sys
from unittest import mock

import torch

from safestep.doctor.versions import installed_versions
from tests.harness.cpu_shims import deepspeed_on_cpu, load_to_indexed_cpu
from tests.harness.devices import ON_CUDA, ON_STAND_IN

sys.dont_write_bytecode = False  # as in conftest.py. The server inherits the flag -B

if ON_STAND_IN:
    importlib.import_module("tests.harness.stand_in.kernels")

if ON_CUDA:
    # Its import would start CUDA, which does not survive a fork, only to see what it can compile.
    with contextlib.suppress(ImportError), mock.patch("torch.cuda.is_available", lambda: False):
        importlib.import_module("deepspeed")

# Besides the frameworks: what they would import on first use, in each rank anew.
for module in (
    "pytest",
    "hypothesis.strategies",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.experimental",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.profiler._cupti_monitor",
    "functorch.compile",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "lightning.pytorch",
    "pytorch_lightning",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.zero.stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "safestep.integrations.patching",
    "safestep.watch.session",
    "safestep.integrations.trainer.mixin",
    "safestep.integrations.lightning.fit",
    "safestep.integrations.pytorch",
    "tests.contract.runs",
):
    with contextlib.suppress(ImportError):  # older releases lack some
        importlib.import_module(module)

installed_versions()  # reading the packages' metadata would take a tenth of each job
assert not torch.cuda.is_initialized()
if not ON_CUDA:
    deepspeed_on_cpu()
load_to_indexed_cpu()
gc.freeze()  # a collection in a forked rank would copy every page
