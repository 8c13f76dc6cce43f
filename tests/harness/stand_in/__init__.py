"""A stand-in for the GPU's driver and NCCL's library. See docs/contributing/testing.md.

All above those two is real: a CUDA build of torch with its ProcessGroupNCCL, and the frameworks.
"""

import os

from tests.harness.stand_in.build import built_library


def variables(folder):
    """The environment of a process that is to see stand-in GPUs. Messages go to `folder`."""
    return {
        "LD_PRELOAD": str(built_library()),
        "STAND_IN_DIR": str(folder),
        "STAND_IN_GPUS": os.environ.get("STAND_IN_GPUS", "8"),
    }
