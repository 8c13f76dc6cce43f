"""What goes around a script's own ``torch.save``, or its save with safetensors."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any

from safestep.diagnostics import quietly
from safestep.health.monitor import check_saved_weights
from safestep.patches import Patch, disable_dynamo, replacement
from safestep.recovery.saving.latest import is_local
from safestep.recovery.saving.save import Writers, saving
from safestep.recovery.saving.warnings import bytes_in, warn_of_placeholders
from safestep.runtime import runtime
from safestep.step.stop_requests import StopRequests


def saving_file(saved: Any, file: Any, has_weights: bool) -> contextlib.AbstractContextManager[Any]:
    """Only a file that holds a guarded model's weights counts as a checkpoint."""
    with quietly():
        warn_of_placeholders(saved, lambda: _name_of(file))
    if not has_weights or not is_local(file):
        return runtime[StopRequests].saving()
    return saving(file, Writers.THIS_RANK, begin=False, least_bytes=lambda: bytes_in(saved))


def _name_of(file: Any) -> str:
    for frame, _ in traceback.walk_stack(None):
        # The function of safetensors that is patched does not get the name.
        if frame.f_globals.get("__name__") == "safetensors.torch" and "filename" in frame.f_locals:
            return str(frame.f_locals["filename"])
    return str(file) if is_local(file) else "a stream"


def _exported(patch: Patch, owner: Any, original: Any) -> Any:
    function = replacement(patch, owner, original)
    function.__module__ = patch.module  # where pickle finds it, as for a saving process
    return function


@disable_dynamo
def _save(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    saved, file = args[0] if args else kwargs.get("obj"), args[1] if args[1:] else kwargs.get("f")
    with saving_file(saved, file, has_weights=check_saved_weights(saved)):
        return wrapped(*args, **kwargs)


def _save_pretrained(wrapped: Any, model: Any, args: Any, kwargs: Any) -> Any:
    check_saved_weights(model)
    return wrapped(*args, **kwargs)


_REASON = "Non-finite weights must not replace a checkpoint."
_PATCHES = [
    Patch("torch", "save", _save, _REASON, build=_exported),
    # Before it deletes the shards of an earlier save.
    Patch(
        "transformers.modeling_utils",
        "PreTrainedModel.save_pretrained",
        _save_pretrained,
        _REASON,
        optional=True,
    ),
    # Its public functions are imported by name. They all call one of these, by release.
    *(
        Patch("safetensors.torch", name, _save, _REASON, optional=True)
        for name in ("_flatten", "_flatten_as_ptr")
    ),
]


def guard_own_saves() -> None:
    for each in _PATCHES:
        each.apply()
