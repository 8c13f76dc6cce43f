"""What tells one Trainer job from another, and how its checkpoints tell whose they are."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safestep.checkpoints.file_formats import TRAINER_STATE
from safestep.checkpoints.listing import TRAINER_NAME
from safestep.events.formats import PLAIN_JSON, Format
from safestep.recovery.resuming.choice import Request
from safestep.recovery.resuming.fingerprint import attributes_of
from safestep.recovery.resuming.identity import JobFacts
from safestep.recovery.resuming.job_record import JobRecord, Unrecorded
from safestep.recovery.resuming.search import Search
from safestep.recovery.run import Run

# Release 0.2.0 hid these files.
_RESUME_FILE = re.compile(r"\.?safestep-resume-(\d+)\.json")
_TAIL_BYTES = 4096
_KEYWORD = "resume_from_checkpoint"
_REQUESTS = {None: Request.NOTHING, False: Request.FRESH_START, True: Request.LATEST}

# Version 1 had no job, and was written only together with a position.
RESUME_FORMAT = Format(2, also_reads=(1,))


def resumed(trainer: Any, train: functools.partial[Any], run: Run) -> Callable[[], Any]:
    """The same call of ``train()``, from the checkpoint that ``run`` chooses. A collective."""
    arguments, keywords = list(train.args), dict(train.keywords)
    given = arguments[0] if arguments else keywords.get(_KEYWORD)
    named = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    facts = _facts_of(trainer, named) if run.voters.is_first else JobFacts()
    search = Search([os.fspath(trainer.args.output_dir)], TRAINER_NAME, _read_job, _KEYWORD)
    search.overwrites = True
    if keywords.get("trial") is not None or any(each is not None for each in arguments[1:2]):
        # A search has folders of its own, and resumes its trials itself.
        run.choose_checkpoint(search, facts, None, named)
        return train
    path = run.choose_checkpoint(search, facts, _REQUESTS.get(given, Request.NAMED), named)
    if arguments:
        arguments[0] = path
    elif path is not None or given is not None:
        keywords[_KEYWORD] = path
    return functools.partial(train.func, *arguments, **keywords)


def _facts_of(trainer: Any, named_checkpoint: str | None) -> JobFacts:
    facts, given = JobFacts(), attributes_of(trainer.args)
    facts.add_process(named_checkpoint)
    facts.add_model(trainer.model)
    for field in dataclasses.fields(trainer.args):
        # Leaving out the defaults lets a job go on under a release that has more settings.
        value = given.get(field.name)
        is_default = type(field.default) in (bool, int, float, str) and field.default == value
        if not is_default and field.name not in ("accelerator_config", "fsdp_config", "use_cpu"):
            facts.add(field.name, value, is_public=True)
    helpers = [trainer, trainer.data_collator, attributes_of(trainer).get("compute_loss_func")]
    facts.add_helpers("the Trainer, its collator or its loss", helpers)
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


def _read_job(checkpoint: Path) -> JobRecord | Unrecorded | None:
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
            saved = RESUME_FORMAT.read(checkpoint / own[0][0])
            is_intact = (
                checksums_of(checkpoint, list(saved["files"])).items() <= saved["files"].items()
            )
            if is_intact and (record := JobRecord.loads(saved["job"])):
                return record
    if not any(name.startswith("rng_state") for name in names):  # as with save_only_model
        return None
    try:
        state = PLAIN_JSON.read(checkpoint / TRAINER_STATE)
        control = state.get("stateful_callbacks", {}).get("TrainerControl", {}).get("args", {})
        has_ended = state["global_step"] >= state["max_steps"] or control.get(
            "should_training_stop"
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None
    return Unrecorded(has_position=is_old, is_unfinished=not has_ended)
