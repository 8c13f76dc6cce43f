"""Reads a DeepSpeed config, an Accelerate config or a file of Trainer's arguments,."""

from __future__ import annotations

import functools
import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safestep.doctor.deepspeed_keys import ACCUMULATION, MICRO_BATCH
from safestep.doctor.findings import Problem
from safestep.doctor.job_setup import MAX_RANKS, ZeroSettings
from safestep.doctor.zero import zero_settings
from safestep.errors import SetupError, require_framework

# Real configs have a few kilobytes, four levels and no alias.
_MAX_CHARACTERS = 2**18
_MAX_DEPTH = 32
_MAX_YAML_ALIASES = 8

_ACCELERATE_KEYS = ("compute_environment", "distributed_type", "deepspeed_config", "num_processes")
# The files of LLaMA-Factory, TRL and Axolotl, and any that HfArgumentParser reads.
_TRAINER_KEYS = ("deepspeed", "model_name_or_path", "base_model", "output_dir")
_LAUNCH_KEY = re.compile(
    rf"""^\ufeff?[ \t{{]*["']?({"|".join(_ACCELERATE_KEYS)}|deepspeed)["']?\s*:"""
    r"""|[{,]\s*"deepspeed"\s*:""",
    re.M,
)
# DeepSpeed's keys, and the arguments from which Trainer fills in their "auto".
_FILLED_IN = {MICRO_BATCH: "per_device_train_batch_size", ACCUMULATION: ACCUMULATION}
# Accelerate adds a MULTI_ type for each new accelerator. The last two are SageMaker's.
_DISTRIBUTED_TYPE = re.compile(
    r"NO|MULTI_[A-Z]+|DEEPSPEED|FSDP|MEGATRON_LM|TP|XLA|TPU|MPS|DATA_PARALLEL|MODEL_PARALLEL"
)
_WITHOUT_NCCL = ("MULTI_CPU", "XLA", "TPU")


class ConfigError(SetupError):
    def __init__(self, path: Path, cause: str, line: int | None = None) -> None:
        super().__init__(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")
        self.path = path
        self.line = line


@dataclass(frozen=True)
class ConfigFile:
    # None in a job without DeepSpeed.
    zero: ZeroSettings | None
    # The stage is "auto", for the launcher to fill in.
    stage_unknown: bool = False
    findings: tuple[Problem, ...] = ()
    # DeepSpeed's config as it was written, if there is one.
    deepspeed: dict[str, Any] | None = None
    # A DeepSpeed config does not know the rest.
    ranks: int | None = None
    nodes: int | None = None
    fsdp: bool = False
    nccl: bool = True


def read_config(path: Path) -> ConfigFile:
    """Raises :class:`ConfigError`, with the line where there is one."""
    text = _read_text(path)
    if path.suffix.lower() in (".yaml", ".yml") or _LAUNCH_KEY.search(text):
        return _read_launch(path, text)
    return _read_deepspeed(path, text, through_accelerate=False)


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise ConfigError(path, error.strerror or str(error)) from None
    except UnicodeDecodeError:
        raise ConfigError(path, "it is not UTF-8, which DeepSpeed and Accelerate read") from None
    if len(text) > _MAX_CHARACTERS:
        raise ConfigError(
            path, f"it has over {_MAX_CHARACTERS:,} characters: too large for a config"
        )
    return text


def _read_deepspeed(path: Path, text: str, through_accelerate: bool) -> ConfigFile:
    _require_deepspeed()
    config = _from_deepspeed(path, text, _parse_hjson(path, text))
    return replace(config, findings=tuple(_check_strict_json(path, text, through_accelerate)))


def _from_deepspeed(path: Path, text: str, config: dict[str, Any]) -> ConfigFile:
    section = config.get("zero_optimization")
    stage_unknown = isinstance(section, dict) and section.get("stage") == "auto"
    return ConfigFile(_interpret(path, text, config), stage_unknown, deepspeed=config)


def _require_deepspeed() -> None:
    require_framework("deepspeed", extra="deepspeed", needed_by="the doctor, for this config,")


def _parse_hjson(path: Path, text: str) -> dict[str, Any]:
    import hjson

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        section: dict[str, Any] = {}
        for key, value in pairs:
            if key in section:
                line = _line_of(text, [*section, key])
                raise ConfigError(path, f"{key!r} is given twice, which DeepSpeed refuses", line)
            section[key] = value
        return section

    try:
        config = hjson.loads(text, object_pairs_hook=without_duplicates)
        too_deep = _depth(config) > _MAX_DEPTH
    except hjson.HjsonDecodeError as error:
        raise ConfigError(path, *_cause_and_line(error)) from None
    except RecursionError:
        too_deep = True
    except (ValueError, OverflowError, IndexError) as error:
        raise ConfigError(path, f"DeepSpeed's parser fails on it: {error}") from None
    if too_deep:
        raise ConfigError(path, f"it is nested more than {_MAX_DEPTH} deep")
    if not isinstance(config, dict) or not config:
        raise ConfigError(path, 'it holds no settings, such as {"zero_optimization": ...}', 1)
    return config


def _cause_and_line(error: Any) -> tuple[str, int]:
    if error.msg.startswith("Invalid control character"):
        # Hjson points past the character, which for a line's end is the next line.
        line = error.doc.count("\n", 0, error.pos - 1) + 1
        return "a string lacks its closing quote, or holds a tab", line
    return error.msg.replace("%r", repr(error.doc[error.pos : error.pos + 1])), error.lineno


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _line_of(text: str, keys: Iterable[Any]) -> int | None:
    """The line of the last key, looking for each after the one before it."""
    position = 0
    for key in keys:
        written = rf"""(?<![\w.-]){re.escape(str(key))}["']?\s*:"""
        if found := re.compile(written).search(text, position):
            position = found.end()
    return text.count("\n", 0, position) + 1 if position else None


def _check_strict_json(path: Path, text: str, through_accelerate: bool) -> Iterator[Problem]:
    # Only Trainer and Accelerate fill in "auto", and they parse the file themselves.
    if not through_accelerate and '"auto"' not in text:
        return
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        cause = "a byte-order mark" if text.startswith("\ufeff") else error.msg
        yield Problem(
            "config-not-strict-json",
            "error" if through_accelerate else "warning",
            f"{path}, line {error.lineno}: DeepSpeed accepts this, but Trainer and Accelerate "
            f"read the file as strict JSON and stop here ({cause})",
            "Remove comments and trailing commas, quote every key, and save as UTF-8 without a "
            "byte-order mark.",
            {"path": str(path), "line": error.lineno},
        )


def _interpret(path: Path, text: str, config: dict[str, Any], inline: bool = False) -> ZeroSettings:
    _require(path, text, config, ["zero_optimization"], dict | bool, "a section")
    for keys in (["fp16"], ["optimizer"], ["optimizer", "params"]):
        _require(path, text, config, keys, dict, "a section")
    _require(path, text, config, ["optimizer", "type"], str, "a name")
    try:
        return zero_settings(config)
    except (ValueError, AssertionError, TypeError, ArithmeticError, AttributeError) as error:
        # pydantic's errors, in either major version, have a location.
        detail: Any = error.errors()[0] if hasattr(error, "errors") else {"loc": (), "msg": error}
        keys = ["zero_optimization", *map(str, detail["loc"])]
        if inline:
            keys = ["deepspeed_config", "_".join(keys[1:]).replace("stage", "zero_stage")]
        cause = f"DeepSpeed refuses {'.'.join(keys)}: {detail['msg']}"
        raise ConfigError(path, cause, _line_of(text, keys)) from None


def _require(path: Path, text: str, value: Any, keys: Sequence[str], kind: Any, label: str) -> None:
    """The value at ``keys`` must be absent or of this kind."""
    for key in keys:
        if key not in value:
            return
        value = value[key]
    if not isinstance(value, kind):
        cause = f"{'.'.join(keys)} must be {label}, and is {value!r:.60}"
        raise ConfigError(path, cause, _line_of(text, keys))


def _read_launch(path: Path, text: str) -> ConfigFile:
    # Accelerate and LLaMA-Factory too go by the file's name.
    launch = _parse_json(path, text) if path.suffix == ".json" else _parse_yaml(path, text)
    if isinstance(launch, dict) and launch.keys() & set(_ACCELERATE_KEYS):
        return _read_accelerate(path, text, launch)
    if isinstance(launch, dict) and launch.keys() & set(_TRAINER_KEYS):
        return _read_trainer_arguments(path, text, launch)
    raise ConfigError(
        path,
        "it has no such key as distributed_type, for an Accelerate config, "
        "or deepspeed, for Trainer's arguments",
    )


def _read_trainer_arguments(path: Path, text: str, arguments: dict[str, Any]) -> ConfigFile:
    nccl = arguments.get("use_cpu") is not True and arguments.get("ddp_backend") != "gloo"
    if not (named := arguments.get("deepspeed")):
        return ConfigFile(None, fsdp=bool(arguments.get("fsdp")), nccl=nccl)
    _require_deepspeed()
    if isinstance(named, dict):
        config = _from_deepspeed(path, text, named)
    else:
        config = _read_named(path, text, arguments, ["deepspeed"])
    written = config.deepspeed or {}
    filled = {
        key: arguments[argument]
        for key, argument in _FILLED_IN.items()
        if written.get(key) == "auto" and type(arguments.get(argument)) is int
    }
    return replace(config, deepspeed=written | filled, nccl=nccl)


def _read_accelerate(path: Path, text: str, launch: dict[str, Any]) -> ConfigFile:
    kind = _distributed_type(path, text, launch)
    ranks, nodes = (_count(path, text, launch, key) for key in ("num_processes", "num_machines"))
    config = _deepspeed_section(path, text, launch) if kind == "DEEPSPEED" else ConfigFile(None)
    return replace(
        config,
        ranks=1 if kind == "NO" else ranks,
        nodes=1 if kind == "NO" else nodes,
        fsdp=kind == "FSDP",
        nccl=kind not in _WITHOUT_NCCL and launch.get("use_cpu") is not True,
    )


def _distributed_type(path: Path, text: str, launch: dict[str, Any]) -> str:
    default = "DEEPSPEED" if launch.get("deepspeed_config") else "MULTI_GPU"
    kind = launch.get("distributed_type", default)
    if kind is False:  # what YAML makes of a bare NO
        return "NO"
    if not isinstance(kind, str) or not _DISTRIBUTED_TYPE.fullmatch(kind):
        cause = f"distributed_type is {kind!r:.60}. Use one such as MULTI_GPU, FSDP or DEEPSPEED"
        raise ConfigError(path, cause, _line_of(text, ["distributed_type"]))
    return kind


def _count(path: Path, text: str, launch: dict[str, Any], key: str) -> int | None:
    """``None`` if it is absent, or Accelerate's -1 for "as many as there are"."""
    count = launch.get(key)
    if isinstance(count, str) and re.fullmatch(r"[0-9]{1,8}", count):  # a template's quotes
        count = int(count)
    if count is not None and (type(count) is not int or count > MAX_RANKS):
        cause = f"{key} must be a whole number, such as 8, and is {count!r:.60}"
        raise ConfigError(path, cause, _line_of(text, [key]))
    return count if count and count > 0 else None


def _deepspeed_section(path: Path, text: str, launch: dict[str, Any]) -> ConfigFile:
    _require_deepspeed()
    _require(path, text, launch, ["deepspeed_config"], dict | None, "a section")
    section = launch.get("deepspeed_config") or {}
    if section.get("deepspeed_config_file") in (None, "none"):
        return ConfigFile(_interpret(path, text, _inline_config(section), inline=True))
    return _read_named(path, text, launch, ["deepspeed_config", "deepspeed_config_file"])


def _read_named(path: Path, text: str, launch: dict[str, Any], pointer: list[str]) -> ConfigFile:
    """The DeepSpeed config whose path is under these keys."""
    _require(path, text, launch, pointer, str, "a path")
    named: Any = functools.reduce(operator.getitem, pointer, launch)
    # The job looks in the working directory, which may not be this one yet.
    target = next(filter(os.path.isfile, (Path(named), path.parent / named)), None)
    if target is None:
        raise ConfigError(path, f"there is no file {named}", _line_of(text, pointer))
    return _read_deepspeed(target, _read_text(target), through_accelerate=True)


def _inline_config(section: dict[str, Any]) -> dict[str, Any]:
    """What Accelerate makes of its own few options."""
    return {
        "zero_optimization": {
            "stage": section.get("zero_stage", 2),
            "offload_optimizer": {"device": section.get("offload_optimizer_device") or "none"},
            "offload_param": {"device": section.get("offload_param_device") or "none"},
        }
    }


def _parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            path, f"Accelerate and Trainer read strict JSON: {error.msg}", error.lineno
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(path, str(error)) from None


def _parse_yaml(path: Path, text: str) -> Any:
    import yaml

    try:
        depth = aliases = 0
        # Events come one at a time, so an absurd file is refused before it is expanded.
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > _MAX_DEPTH:
                raise ConfigError(path, f"it is nested more than {_MAX_DEPTH} deep")
            if aliases > _MAX_YAML_ALIASES:
                raise ConfigError(path, f"it has more than {_MAX_YAML_ALIASES} aliases")
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        raise ConfigError(path, str(error.problem), mark.line + 1 if mark else None) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # All but the first come from a value that does not fit its tag, such as `!!bool maybe`.
        cause = str(error).partition("\n")[0]
        raise ConfigError(path, f"YAML's parser fails on it: {cause}") from None
