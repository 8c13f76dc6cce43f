"""What tells one Lightning job from another, where it saves, and whose a checkpoint is."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from safestep.recovery.resuming.fingerprint import attributes_of
from safestep.recovery.resuming.identity import LATE, JobFacts
from safestep.recovery.resuming.job_record import OPENING, JobRecord, Unrecorded
from safestep.recovery.resuming.search import Search
from safestep.recovery.saving.latest import is_remote

_SETTINGS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "limit_train_batches", "precision"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
)
RESUME_KEY = "safestep_resume"

_PREFIX = "recover-step="
_NAME = re.compile(r"[^.].*\.ckpt", re.DOTALL)
# The files of FSDP's and DeepSpeed's folders that hold all but the tensors.
_PICKLES = ("meta.pt", "*/*mp_rank_00_model_states.pt")


def facts_before_loading(trainer: Any) -> JobFacts:
    """Call it once the model is configured, and before a strategy has sharded it."""
    facts, module = JobFacts(), trainer.lightning_module
    facts.add_model(module)
    for name in _SETTINGS:
        facts.add(name, getattr(trainer, name, None), is_public=True)
    source = trainer.fit_loop._data_source.instance
    if source is not module:
        facts.add_data(source)
        facts.add("datamodule", attributes_of(source).get("_hparams"))
        facts.add("batch_size", attributes_of(source).get("batch_size"), is_public=True)
    return facts


def facts_after_loading(trainer: Any) -> JobFacts:
    """Lightning makes optimizers and loaders only after it has loaded the weights."""
    facts, source = JobFacts(), trainer.fit_loop._data_source
    facts.add_optimizers(trainer.optimizers, LATE)
    # Otherwise the loaders may depend on how far the job has come.
    is_fixed = not trainer.reload_dataloaders_every_n_epochs and not _has_state(trainer.datamodule)
    if source.is_module() and is_fixed:
        loaders = trainer.fit_loop._combined_loader.flattened
        # Lightning wraps a loader's own sampler, and only on several ranks.
        facts.add_data([attributes_of(each).get("dataset") for each in loaders], LATE)
    return facts


def _has_state(datamodule: Any) -> bool:
    """Whether a class other than ``LightningDataModule`` defines how to load it."""
    return sum("load_state_dict" in vars(kind) for kind in type(datamodule).__mro__) > 1


def given_folder(trainer: Any) -> str | None:
    """Once ``ModelCheckpoint`` is set up, this is also the folder that it has picked itself."""
    folders = (getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)
    return next(map(os.fspath, filter(None, folders)), None)


def home_of(trainer: Any) -> str:
    return given_folder(trainer) or _folder_without_version(trainer)


def search_for(trainer: Any, given: str | None) -> Search:
    """``given`` is what :func:`given_folder` said before ``ModelCheckpoint`` was set up."""
    folders = (getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)
    homes = [home_of(trainer), *(os.fspath(f) for f in folders if f and not is_remote(f))]
    search = Search(homes, _NAME, read_job, "ckpt_path")
    search.old_home = given or _folder_without_version(trainer)
    search.saves_often = given_folder(trainer) is not None
    is_counted = trainer.loggers and not isinstance(_version_of(trainer.loggers[0]), str)
    # A Trainer that is used again has kept the folder that it picked.
    root = os.path.dirname(_folder_without_version(trainer))
    if is_counted and (given is None or Path(given).parent.parent == Path(root)):
        search.versions_in = root
    return search


def checkpoint_path(trainer: Any, step: int | str) -> str:
    return os.path.join(home_of(trainer), f"{_PREFIX}{step}.ckpt")


def free_checkpoint_path(trainer: Any) -> str:
    """Another job may have been stopped at the same step. Leading zeros give another name."""
    taken: list[str] = []
    with contextlib.suppress(OSError):
        taken = os.listdir(home_of(trainer))
    paths = (
        checkpoint_path(trainer, "0" * n + str(trainer.global_step)) for n in itertools.count()
    )
    return next(path for path in paths if os.path.basename(path) not in taken)


def read_job(path: Path) -> JobRecord | Unrecorded | None:
    """Nothing is unpickled: the record is a text within the pickle."""
    files = (
        [file for pattern in _PICKLES for file in path.glob(pattern)] if path.is_dir() else [path]
    )
    pickled = b""
    with contextlib.suppress(OSError, zipfile.BadZipFile, StopIteration):  # noqa: SIM117
        with zipfile.ZipFile(next(iter(files))) as archive:
            entry = next(each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
            entry.CRC = None  # type: ignore[assignment]  # torch can leave the checksums out
            pickled = archive.read(entry)
    if (start := pickled.rfind(OPENING.encode())) >= 0:
        return JobRecord.loads(pickled[start:].decode("latin-1")) or Unrecorded(False, True)
    if b"lr_schedulers" not in pickled:  # as save_weights_only writes it
        return None
    return Unrecorded(RESUME_KEY.encode() in pickled, is_unfinished=path.name.startswith(_PREFIX))


def _version_of(logger: Any) -> Any:
    return getattr(logger, "_version", None)


def _folder_without_version(trainer: Any) -> str:
    """``ModelCheckpoint``'s own choice, less a version that the logger counts up."""
    if not trainer.loggers:
        return os.path.join(trainer.default_root_dir, "checkpoints")
    logger = trainer.loggers[0]
    version = _version_of(logger)
    root = logger.save_dir or trainer.default_root_dir
    return os.path.join(
        root, str(logger.name or ""), version if isinstance(version, str) else "", "checkpoints"
    )
