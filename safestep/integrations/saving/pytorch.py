"""The saves of torch.distributed.checkpoint and of safetensors."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from safestep.integrations.saving.calls import argument
from safestep.recovery.saving.save import Writers, saving
from safestep.recovery.saving.warnings import bytes_in
from safestep.runtime import runtime
from safestep.step.stop_requests import StopRequests


def save_state_dict(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Both ``save`` and the thread of ``async_save`` come here."""
    path = getattr(argument(args, kwargs, 1, "storage_writer"), "path", None)
    if not isinstance(path, Path):  # fsspec's writer keeps a string
        return wrapped(*args, **kwargs)
    writers = Writers.THIS_RANK if argument(args, kwargs, 4, "no_dist") else Writers.ANY_RANK
    state = argument(args, kwargs, 0, "state_dict")
    with saving(path, writers, least_bytes=lambda: bytes_in(state)):
        return wrapped(*args, **kwargs)


def write_file(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with runtime[StopRequests].saving():
        return wrapped(*args, **kwargs)
