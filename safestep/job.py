"""What this process knows about its job: its rank, its command and the run's name."""

from __future__ import annotations

import os
import socket
import sys
import time
import zlib
from collections.abc import Iterable
from typing import Any

from safestep.runtime import runtime

C10D = "torch.distributed.distributed_c10d"

# Slurm, PBS, LSF, Flux, AWS Batch, SageMaker, Vertex AI, Azure ML and Grid Engine.
_JOB_ID_VARIABLES = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "FLUX_JOB_ID",
    "AWS_BATCH_JOB_ID",
    "TRAINING_JOB_NAME",
    "CLOUD_ML_JOB_ID",
    "AZUREML_RUN_ID",
    "JOB_ID",
)


def c10d_world() -> Any:
    """torch's registry of process groups. Never imports torch: ``patch_all()`` may come first."""
    return getattr(sys.modules.get(C10D), "_world", None)


def world_group() -> Any:
    return getattr(getattr(sys.modules.get(C10D), "_world", None), "default_pg", None)


def rank() -> int:
    return 0 if (world := world_group()) is None else world.rank()


def world_size() -> int:
    return 1 if (world := world_group()) is None else world.size()


def backends_of(group: Any) -> list[Any]:
    """One for each device type, without the wrapper of ``TORCH_DISTRIBUTED_DEBUG=DETAIL``."""
    backends = (group._get_backend(device) for device in group._device_types)
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def run_name() -> str:
    """The name of this run's folder under ``log_dir``. Names sort by starting time."""
    if runtime.run_name is None:
        runtime.run_name = new_run_name()
    return runtime.run_name


def set_run_name(name: str) -> None:
    """Adopt the name that the job's ranks agreed on."""
    runtime.run_name = name


def identity() -> dict[str, str | None]:
    """What lets a person recognize this run. No arguments, since they may hold secrets."""
    host = socket.gethostname()
    return {"script": _script(), "command": _command(), "job_id": _job_id(), "host": host}


def _command() -> str:
    """A checksum of the arguments, which tells apart the jobs of one script."""
    shared = [
        word for word in sys.argv[1:] if not word.startswith(("--local_rank", "--local-rank"))
    ]
    return f"{zlib.crc32(ascii(shared).encode()):08x}"


def _script() -> str | None:
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "__main__")
    if module != "__main__":
        return f"-m {module.removesuffix('.__main__')}"
    # Python removes __file__ before the exit handlers run.
    loader = getattr(main, "__loader__", None)
    path = getattr(main, "__file__", None) or getattr(loader, "path", None)
    return path if isinstance(path, str) else None


def _job_id() -> str | None:
    array, task = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    if array and task:
        return f"{array}_{task}"  # as squeue shows it
    return next(filter(None, map(os.environ.get, _JOB_ID_VARIABLES)), None)


def describe_ranks(ranks: Iterable[int], most_spans: int = 8) -> str:
    """Spell ranks as "rank 1" or "ranks 0-2, 5", cut short so that it fits a line."""
    ordered = sorted(set(ranks))
    spans: list[list[int]] = []
    for member in ordered:
        if spans and member == spans[-1][1] + 1:
            spans[-1][1] = member
        else:
            spans.append([member, member])
    text = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in spans[:most_spans])
    left_out = sum(b - a + 1 for a, b in spans[most_spans:])
    more = f" and {left_out} more" if left_out else ""
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {text}{more}"
