"""Reads a DeepSpeed config as DeepSpeed does, or through the Accelerate config that names it."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safestep.doctor.findings import Finding
from safestep.doctor.zero import ZeroSettings, zero_settings
from safestep.errors import SetupError

# Real configs have a few kilobytes, four levels and no alias.
_MAX_BYTES = 256 * 2**10
_MAX_DEPTH = 32
_MAX_YAML_ALIASES = 8

_ACCELERATE_KEY = re.compile(
    r"""^[ \t{]*["']?(compute_environment|distributed_type|deepspeed_config)["']?\s*:""", re.M
)


class ConfigError(SetupError):
    def __init__(self, path: Path, cause: str, line: int | None = None) -> None:
        super().__init__(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")
        self.path = path
        self.line = line


@dataclass(frozen=True)
class ConfigFile:
    zero: ZeroSettings
    # The stage is "auto", for the launcher to fill in.
    stage_unknown: bool = False
    findings: tuple[Finding, ...] = ()
    # Only an Accelerate config knows these two.
    ranks: int | None = None
    nodes: int | None = None


def read_config(path: Path) -> ConfigFile:
    """Raises :class:`ConfigError`, with the line where there is one."""
    text = _read_text(path)
    if path.suffix.lower() in (".yaml", ".yml") or _ACCELERATE_KEY.search(text):
        return _read_accelerate(path, text)
    return _read_deepspeed(path, text, through_accelerate=False)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(path, error.strerror or str(error)) from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(path, f"it is over {_MAX_BYTES // 2**10} KiB, too large for a config")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data:
        raise ConfigError(path, "it is UTF-16 or binary, and DeepSpeed reads UTF-8")
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-8"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(path, f"byte {data[error.start]:#x} is not UTF-8", line) from None


def _read_deepspeed(path: Path, text: str, through_accelerate: bool) -> ConfigFile:
    config = _parse_hjson(path, text)
    findings = tuple(_check_strict_json(path, text, through_accelerate))
    zero = _interpret(path, text, config)
    section = config.get("zero_optimization")
    return ConfigFile(zero, isinstance(section, dict) and section.get("stage") == "auto", findings)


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


def _check_strict_json(path: Path, text: str, through_accelerate: bool) -> Iterator[Finding]:
    # Only Trainer and Accelerate fill in "auto", and they parse the file themselves.
    if not through_accelerate and '"auto"' not in text:
        return
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        cause = "a byte-order mark" if text.startswith("\ufeff") else error.msg
        yield Finding(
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
    except (ValueError, AssertionError, TypeError) as error:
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


def _read_accelerate(path: Path, text: str) -> ConfigFile:
    launch = _parse_yaml(path, text)
    section = launch.get("deepspeed_config") if isinstance(launch, dict) else None
    if not section or not isinstance(section, dict):
        raise ConfigError(path, "it is read as an Accelerate config, and has no deepspeed_config")
    pointer = ["deepspeed_config", "deepspeed_config_file"]
    _require(path, text, launch, pointer, str | None, "a path")
    for key in ("num_processes", "num_machines"):
        _require(path, text, launch, [key], int | None, "a whole number")
    if section.get("deepspeed_config_file") in (None, "none"):
        config = ConfigFile(_interpret(path, text, _inline_config(section), inline=True))
    else:
        named = Path(section["deepspeed_config_file"])
        # Accelerate looks in the working directory, which may not be this one yet.
        target = next((each for each in (named, path.parent / named) if each.is_file()), None)
        if target is None:
            raise ConfigError(path, f"there is no file {named}", _line_of(text, pointer))
        config = _read_deepspeed(target, _read_text(target), through_accelerate=True)
    # Accelerate writes -1 for "as many as there are".
    ranks, nodes = (max(launch.get(key) or 0, 0) for key in ("num_processes", "num_machines"))
    return replace(config, ranks=ranks or None, nodes=nodes or None)


def _inline_config(section: dict[str, Any]) -> dict[str, Any]:
    """What Accelerate makes of its own few options."""
    return {
        "zero_optimization": {
            "stage": section.get("zero_stage", 2),
            "offload_optimizer": {"device": section.get("offload_optimizer_device") or "none"},
            "offload_param": {"device": section.get("offload_param_device") or "none"},
        }
    }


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
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(path, str(error).splitlines()[0]) from None
