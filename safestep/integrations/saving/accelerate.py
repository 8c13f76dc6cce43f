"""Accelerate's ``save_state`` and ``load_state``."""

from __future__ import annotations

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

from safestep import job
from safestep.checkpoints.flaws import flaw_of
from safestep.checkpoints.listing import highest_first
from safestep.comm.store import polls
from safestep.diagnostics import quietly
from safestep.events import Event, emit
from safestep.integrations.saving.calls import argument
from safestep.patches import wrap_method
from safestep.recovery.saving.hosts import own_host, veto_of
from safestep.recovery.saving.latest import choose, is_local, warn_if_incomplete
from safestep.recovery.saving.save import Writers, has_ruined_weights, saving, to_spare
from safestep.recovery.saving.warnings import bytes_in, shortfall, size_of
from safestep.runtime import runtime
from safestep.text import printable

_NUMBERED = re.compile(r"checkpoint_\d+")
_SHARDED = ("DEEPSPEED", "FSDP", "MEGATRON_LM")


def save_state(wrapped: Any, accelerator: Any, args: Any, kwargs: Any) -> Any:
    is_numbered = accelerator.project_configuration.automatic_checkpoint_naming
    path = accelerator.project_dir if is_numbered else argument(args, kwargs, 0, "output_dir")
    if not is_local(path):
        return wrapped(*args, **kwargs)
    if accelerator.num_processes == 1:
        writers = Writers.THIS_RANK
    elif is_numbered or accelerator.distributed_type in _SHARDED:
        writers = Writers.EVERY_RANK
    else:  # many scripts call it on the main process alone
        writers = Writers.UNKNOWN

    def least_bytes() -> int:
        states = [getattr(each, "state", None) for each in accelerator._optimizers]
        return bytes_in([accelerator._models, states])

    if not is_numbered:
        with saving(path, writers, least_bytes=least_bytes):
            return wrapped(*args, **kwargs)

    path = Path(path, "checkpoints", f"checkpoint_{accelerator.save_iteration}")
    with quietly():
        _set_aside_if_incomplete(path)
    with contextlib.ExitStack() as undo:
        postponed = _postpone_rotation(accelerator, path, undo)
        save = undo.enter_context(saving(path, writers, begin=False, least_bytes=least_bytes))

        def wait_then_begin(wait: Any) -> None:
            wait()  # until here, Accelerate refuses a folder that exists
            save.begin()

        undo.callback(wrap_method(accelerator, "wait_for_everyone", wait_then_begin))
        result = wrapped(*args, **kwargs)
        if postponed and save.wait_until_complete():
            is_last_good = has_ruined_weights(path) and not has_ruined_weights(postponed[0])
            for each in postponed[is_last_good:]:
                shutil.rmtree(each)
    return result


def load_state(wrapped: Any, accelerator: Any, args: Any, kwargs: Any) -> Any:
    named = argument(args, kwargs, 0, "input_dir")
    is_numbered = accelerator.project_configuration.automatic_checkpoint_naming
    if named is not None or not is_numbered or not is_local(accelerator.project_dir):
        warn_if_incomplete(named)
        return wrapped(*args, **kwargs)
    folder = Path(accelerator.project_dir, "checkpoints")
    choice = choose(folder, _numbered_in(folder), all_ranks_ask=True).or_unproven()
    path = choice.announce()
    if not choice.passed_over:
        return wrapped(*args, **kwargs)
    if path is None:
        raise FileNotFoundError(printable(f"safestep: no checkpoint in {folder} is complete."))
    return wrapped(str(path), *args[1:], **{k: v for k, v in kwargs.items() if k != "input_dir"})


def _numbered_in(folder: Path) -> list[Path]:
    """Newest first. Empty if it holds other names too, whose order is for Accelerate to say."""
    try:
        paths = list(folder.iterdir())
    except OSError:
        return []
    return highest_first(paths) if all(_NUMBERED.fullmatch(each.name) for each in paths) else []


def _set_aside_if_incomplete(path: Path) -> None:
    """Accelerate refuses to write over it, so a resumed job could not pass this number."""
    if path not in _numbered_in(path.parent) or not (flaw := flaw_of(path) or veto_of(path)):
        return
    if job.rank() == own_host()[0]:
        aside = path.parent.with_name("torn-checkpoints") / f"{path.name}-{job.new_run_name()}"
        with contextlib.suppress(OSError):  # another host that shares the disk was quicker
            aside.parent.mkdir(exist_ok=True)
            path.rename(aside)
            emit(Event(f"moved {path} to {aside}, to save under its name: {flaw.text}."))
    any(path not in _numbered_in(path.parent) for _ in polls(runtime.timing.other_hosts_s))


def _postpone_rotation(accelerator: Any, path: Path, undo: contextlib.ExitStack) -> list[Path]:
    """Accelerate deletes first and saves second. Returns what must wait until the save is complete.

    The first of those is the one to go back to.
    """
    config = accelerator.project_configuration
    if config.total_limit is None or not accelerator.is_main_process:
        return []
    with quietly():
        oldest_first = _numbered_in(path.parent)[::-1]
        doomed = oldest_first[: max(0, len(oldest_first) + 1 - config.total_limit)]
        spared = to_spare(oldest_first, kept=oldest_first[len(doomed) :]) if doomed else None
        if spared is None or path in (postponed := doomed[doomed.index(spared) :]):
            return []
        if shortfall(path, size_of(spared)):
            emit(Event(f"the disk has no room for {path} beside {spared}, which goes first."))
            return []
        undo.callback(setattr, config, "total_limit", config.total_limit)
        config.total_limit += len(postponed)
        return postponed
    return []
