"""What tells one Trainer job from another, and how its checkpoints tell whose they are."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from safestep.recovery.resuming.fingerprint import attributes_of
from safestep.recovery.resuming.identity import Facts
from safestep.recovery.resuming.job_record import JobRecord, Unrecorded

# Release 0.2.0 hid these files.
_RESUME_FILE = re.compile(r"\.?safestep-resume-(\d+)\.json")
_TAIL_BYTES = 4096


def facts_of(trainer: Any, named_checkpoint: str | None) -> Facts:
    facts, given = Facts(), attributes_of(trainer.args)
    facts.add_process(named_checkpoint)
    facts.add_model(trainer.model)
    for field in dataclasses.fields(trainer.args):
        # Leaving out the defaults lets a job go on under a release that has more settings.
        value = given.get(field.name)
        is_default = type(field.default) in (bool, int, float, str) and field.default == value
        if not is_default and field.name not in ("accelerator_config", "fsdp_config", "use_cpu"):
            facts.add(field.name, value, is_public=True)
    facts.add_data(trainer.train_dataset)
    facts.add_optimizers([attributes_of(trainer.optimizer).get("optimizer", trainer.optimizer)])
    return facts


def checksums_of(checkpoint: Path, names: list[str] | None = None) -> dict[str, int]:
    """Of the ends of a few files, to notice when a run without ``recover`` has saved over them."""
    if names is None:
        weights = sorted(name for name in os.listdir(checkpoint) if name.endswith(".safetensors"))
        names = [*weights[:1], "optimizer.pt"]
    checksums = {}
    for name in set(names).intersection(os.listdir(checkpoint)):
        with contextlib.suppress(OSError), open(checkpoint / name, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            checksums[name] = zlib.crc32(file.read())
    return checksums


def read_job(checkpoint: Path) -> JobRecord | Unrecorded | None:
    """From the record of the lowest rank on this disk."""
    try:
        names = os.listdir(checkpoint)
    except OSError:
        return None
    matches = filter(None, map(_RESUME_FILE.fullmatch, names))
    own = sorted(matches, key=lambda match: (match[0].startswith("."), int(match[1])))
    is_old = bool(own) and own[0][0].startswith(".")
    if own and not is_old:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            saved = json.loads((checkpoint / own[0][0]).read_bytes())
            is_intact = (
                checksums_of(checkpoint, list(saved["files"])).items() <= saved["files"].items()
            )
            if is_intact and (record := JobRecord.loads(saved["job"])):
                return record
    if not any(name.startswith("rng_state") for name in names):  # as with save_only_model
        return None
    try:
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        control = state.get("stateful_callbacks", {}).get("TrainerControl", {}).get("args", {})
        has_ended = state["global_step"] >= state["max_steps"] or control.get(
            "should_training_stop"
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None
    return Unrecorded(has_position=is_old, is_unfinished=not has_ended)
