"""What goes around a script's own ``torch.save``, or its save with safetensors."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any

from safestep.diagnostics import quietly
from safestep.recovery.checkpoints.latest import is_local
from safestep.recovery.saving.save import Writers, saving
from safestep.recovery.saving.tensors import bytes_in, warn_of_placeholders
from safestep.step.stop_requests import requests


def saving_file(saved: Any, file: Any, has_weights: bool) -> contextlib.AbstractContextManager[Any]:
    """Only a file that holds a guarded model's weights counts as a checkpoint."""
    with quietly():
        warn_of_placeholders(saved, lambda: _name_of(file))
    if not has_weights or not is_local(file):
        return requests.saving()
    return saving(file, Writers.THIS_RANK, begin=False, least_bytes=lambda: bytes_in(saved))


def _name_of(file: Any) -> str:
    for frame, _ in traceback.walk_stack(None):
        # The function of safetensors that is patched does not get the name.
        if frame.f_globals.get("__name__") == "safetensors.torch" and "filename" in frame.f_locals:
            return str(frame.f_locals["filename"])
    return str(file) if is_local(file) else "a stream"
