"""Imported once by the demo's fork server, and by nothing else."""

import contextlib
import importlib
import os

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")

for module in (
    "torch._dynamo",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "lightning.pytorch",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(module)
