"""The patches of saving and loading, which every entry point applies. Imports no torch."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from safestep.patches import Patch, Wrapper

_HERE = __name__.rpartition(".")[0]
_TRAINER, _TRAINER_UTILS = "transformers.trainer", "transformers.trainer_utils"
_ACCELERATOR, _ENGINE = "accelerate.accelerator", "deepspeed.runtime.engine"
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_CONNECTOR, _CALLBACK = "trainer.connectors.checkpoint_connector", "callbacks.model_checkpoint"

_MARKS = "A checkpoint gets a marker."
_LATEST = "The latest checkpoint is the newest complete one."
_ROTATES = "Rotation spares the last complete checkpoint."


def _wrapper(name: str) -> Wrapper:
    module, _, function = name.partition(".")

    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        found = getattr(importlib.import_module(f"{_HERE}.{module}"), function)
        return found(wrapped, instance, args, kwargs)

    return wrapper


# Optional, as a release without one of these names must still train.
_PATCHES = [
    Patch(module, attribute, _wrapper(name), reason, optional=True)
    for module, attribute, name, reason in [
        (_TRAINER_UTILS, "get_last_checkpoint", "trainer.get_last_checkpoint", _LATEST),
        (_TRAINER_UTILS, "rotate_checkpoints", "trainer.rotate_checkpoints", _ROTATES),
        (_TRAINER, "Trainer._rotate_checkpoints", "trainer.rotate_checkpoints", _ROTATES),
        (_TRAINER_UTILS, "sort_checkpoints", "trainer.sort_checkpoints", _ROTATES),
        (_TRAINER, "Trainer._sorted_checkpoints", "trainer.sort_checkpoints", _ROTATES),
        (_TRAINER, "Trainer._save_checkpoint", "trainer.save_checkpoint", _MARKS),
        (_TRAINER, "Trainer._push_from_checkpoint", "trainer.push_from_checkpoint", _MARKS),
        (_TRAINER, "Trainer.train", "trainer.train", "Warns of an incomplete checkpoint."),
        (_ACCELERATOR, "Accelerator.save_state", "accelerate.save_state", _MARKS),
        (_ACCELERATOR, "Accelerator.load_state", "accelerate.load_state", _LATEST),
        (_ENGINE, "DeepSpeedEngine.save_checkpoint", "deepspeed.save_checkpoint", _MARKS),
        (_ENGINE, "DeepSpeedEngine.load_checkpoint", "deepspeed.load_checkpoint", _LATEST),
        *(
            (f"{package}.{module}", attribute, f"lightning.{name}", reason)
            for package in _LIGHTNING
            for module, attribute, name, reason in [
                ("trainer.trainer", "Trainer.save_checkpoint", "save_checkpoint", _MARKS),
                (_CONNECTOR, "_CheckpointConnector._parse_ckpt_path", "parse_ckpt_path", _LATEST),
                (_CALLBACK, "ModelCheckpoint._remove_checkpoint", "remove_checkpoint", _ROTATES),
            ]
        ),
        (
            "torch.distributed.checkpoint.state_dict_saver",
            "_save_state_dict",
            "pytorch.save_state_dict",
            _MARKS,
        ),
        ("safetensors.torch", "serialize_file", "pytorch.write_file", "A save is no hang."),
    ]
]


def watch_saves() -> None:
    """Idempotent."""
    if _PATCHES[0].active:
        return
    by_name = [
        Patch(module, each.attribute, each.wrapper, each.reason)
        for each in _PATCHES
        if each.module == _TRAINER_UTILS
        for module in _importers_of(each.module, each.attribute)
    ]
    for each in _PATCHES + by_name:
        each.apply()


def _importers_of(home: str, name: str) -> list[str]:
    """The modules that have imported a function by name already, such as the script."""
    function = getattr(sys.modules.get(home), name, None)
    return [
        module_name
        for module_name, module in (list(sys.modules.items()) if function else ())
        if module_name != home
        and issubclass(type(module), type(sys))
        # Not getattr(), which would make a lazy module load.
        and object.__getattribute__(module, "__dict__").get(name) is function
    ]
