"""What tells one job from another: its command, its settings, its model and its data.

No text of the user's is stored. Each group of facts has one slow digest, which decides. Each fact
also has a number or one byte of a hash, which only lets a message name what differs.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import enum
import hashlib
import itertools
import os
import re
import sys
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import nn

from safestep import job
from safestep.diagnostics import quietly
from safestep.recovery.resuming.fingerprint import Fingerprint, attributes_of
from safestep.recovery.resuming.volatile import Volatile
from safestep.runtime import runtime

# The groups of facts. Two starts are different jobs if ESSENTIAL differs.
ESSENTIAL = "essential"
# The script's source and config files, and CODE, which adds the variables that these name.
# An unfinished job may be mended, so neither makes it another job.
SOURCE, CODE = "source", "code"
# Plain attributes are as often counters as settings. They count if SOURCE has changed too.
ATTRIBUTES = "attributes"
# Without a seed, drawn or split data differs at each start. It counts if CODE has changed too.
UNSEEDED_DATA = "unseeded data"
# What does not change what is learnt, or may differ at each start. It counts for finished jobs.
INCIDENTAL = "incidental"
# Under Lightning, what is known only once a checkpoint has been loaded.
LATE, LATE_UNSEEDED_DATA = "late", "late unseeded data"
SCRIPT, MODEL, DATA = "the script's name", "the model's shapes", "the data"

# Names of settings and of arguments that are left out: secrets, and where and when a job runs.
_LEFT_OUT = re.compile(
    r"(^|_)(password|passwd|secret|credentials?|(api|access|private|wandb|license)_?key|port|host"
    r"|hostname|addr|rdzv|(local|node|machine|global)_rank|job_?id|nproc|nnodes|world_size|n_gpu"
    r"|num_(nodes|machines|processes|gpus)|resume_from_checkpoint|push_to_hub"
    r"|(output|logging|log|default_root)_dir|(hf|hub|auth|access|api|github|wandb)_token)(_|$)"
    r"|^(token|key|dist_url|init_method|devices|hub_\w+)$"
)
# Those that do not change what is learnt.
_INCIDENTAL = re.compile(
    r"^(logging|ddp|per_device_eval)_|^(log|save|eval|evaluation)_(level|steps|strategy|every"
    r"|interval|freq|total_limit|dir|on_each|only_model)|workers|pin_memory|prefetch"
    r"|^(do_(train|eval|predict)|report_to|disable_tqdm|run_(name|id)|ignore_data_skip|use_cache"
    r"|restore_callback_states_from_checkpoint|average_tokens_across_devices)$"
)
# What a save, or another release of transformers, changes in a model's config.
_SET_BY_A_SAVE = ("architectures", "dtype", "torch_dtype", "transformers_version")
# Of a model's attributes.
_NO_SETTING = re.compile(
    r"^_|^(training|t0|tic|prepare_data_per_node|allow_zero_length_\w+)$"
    r"|(^|_)(time|start|started|last|sleep|delay|deadline|seconds|rank|pid)(_|$)"
)
_FLAG = re.compile(r"(--[A-Za-z][\w.-]{0,60}|-[A-Za-z])(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"([+~]*[a-z_][a-z\d_./]{0,60})=([^=].*)", re.DOTALL)
_LAUNCHERS_VARIABLE = re.compile(
    r"(SLURM|TORCHELASTIC|MASTER|LOCAL|GROUP|NODE|OMPI|PBS|SAFESTEP)_.*|RANK|WORLD_SIZE|HOSTNAME"
    r"|CUDA_VISIBLE_DEVICES|TMPDIR|PWD"
)
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".py")
_MOST_FACTS, _MOST_DEPTH, _MOST_FILES, _MOST_BYTES = 400, 6, 500, 2**20
# A larger seed comes from the clock or from the system, and is another at each start.
_LARGEST_CHOSEN_SEED = 10**8
_HASH_ROUNDS = 50_000


class _Seen(weakref.WeakValueDictionary[int, Any]):
    """The objects that an earlier call has trained with.

    What that call has left in their attributes is missing once it is resumed with no step to take.
    """

    outlasts_reset = True

    def is_new(self, value: Any) -> bool:
        if self.get(id(value)) is value:
            return False
        with contextlib.suppress(TypeError):
            self[id(value)] = value
        return True


@dataclasses.dataclass
class Identity:
    """As it is stored. Both fields have an entry for each group."""

    digests: dict[str, str]
    hints: dict[str, dict[str, Any]]

    def matches(self, other: Identity, group: str) -> bool:
        return self.digests.get(group) == other.digests.get(group)

    def changes_since(self, earlier: Identity, *groups: str) -> list[str]:
        changes = []
        for group in (each for each in groups if not self.matches(earlier, each)):
            now, then = self.hints.get(group, {}), earlier.hints.get(group, {})
            names = [name for name in now | then if now.get(name, "") != then.get(name, "")]
            changes += [_describe(name, then.get(name), now.get(name)) for name in names]
        return list(dict.fromkeys(changes)) or ["a setting"]


class JobFacts:
    """Collects the facts of this start. It runs none of the script's code."""

    def __init__(self) -> None:
        self._volatile = Volatile()
        self._values: dict[str, dict[str, str]] = {}
        self._hints: dict[str, dict[str, Any]] = {}
        self.has_seen_rows = False

    def identity(self) -> Identity:
        digests = {}
        for group, values in self._values.items():
            text = ascii(sorted(values.items())).encode()
            digest = hashlib.pbkdf2_hmac("sha256", text, b"safestep", _HASH_ROUNDS)
            digests[group] = digest[:6].hex()
        return Identity(digests, self._hints)

    @quietly()
    def add_process(self, named_checkpoint: str | None) -> None:
        """The command, the seed, and the code that it runs."""
        script = job.identity()["script"] or ""
        self._add_checksum(ESSENTIAL, SCRIPT, os.path.basename(script))
        for name, words in _arguments(sys.argv[1:]).items():
            if named_checkpoint is None or words != [named_checkpoint]:
                self.add(name, " ".join(words))
        self.add("the seed", _chosen_seed(), is_public=True)
        self.add("SLURM_ARRAY_TASK_ID", os.environ.get("SLURM_ARRAY_TASK_ID"))
        sources = list(map(_text_of, _own_files()))
        for group in (SOURCE, CODE):
            self._add(group, "the code or a config file", sorted(map(zlib.crc32, sources)))
        quoted = {
            word.decode() for text in sources for word in re.findall(rb"['\"](\w+)['\"]", text)
        }
        for name in sorted(quoted.intersection(os.environ)):
            if not _LAUNCHERS_VARIABLE.fullmatch(name):
                self.add(f"${name}", os.environ[name], CODE)

    @quietly()
    def add_model(self, model: nn.Module) -> None:
        modules = list(_modules_of(model))
        parameters = [
            (name, each)
            for module in modules
            for name, each in attributes_of(module)["_parameters"].items()
            if each is not None
        ]
        self._add_checksum(ESSENTIAL, MODEL, [(name, _shape_of(p)) for name, p in parameters])
        layers = [_options_of_layer(each) for each in modules]
        self._add_checksum(ESSENTIAL, "the model's layers", list(filter(None, layers)))
        self._add_checksum(ATTRIBUTES, "what is frozen", [p.requires_grad for _, p in parameters])
        weights = [each for _, each in parameters[:8] + parameters[-8:]]
        self._add_checksum(INCIDENTAL, "the first weights", Fingerprint(weights).details)
        for name in ("config", "peft_config", "_hparams"):
            holders = (each for each in map(attributes_of, modules) if name in each)
            self.add(name.lstrip("_"), next(holders, {}).get(name))
        self.add_helpers("an attribute of a submodule", modules[1:])
        if not runtime[_Seen].is_new(model):
            return
        self._add(ATTRIBUTES, "a variable that the model's methods use", _enclosed_by(model))
        for name, value in attributes_of(model).items():
            if type(value) in (bool, int, float, str) and not _NO_SETTING.search(name):
                # A float is a rate or a weight. Others are as often counters or switches.
                self.add(f"model.{name}", value, ESSENTIAL if type(value) is float else ATTRIBUTES)

    @quietly()
    def add_helpers(self, name: str, helpers: list[Any]) -> None:
        """The types and the plain numbers of objects that take part in a step."""
        settings = []
        for helper in filter(runtime[_Seen].is_new, helpers):
            numbers = _numbers_among(attributes_of(helper).items())
            settings.append([type(helper).__name__, numbers, _enclosed_by(helper)])
        self._add(ATTRIBUTES, name, settings)

    @quietly()
    def add_data(self, data: Any, group: str = ESSENTIAL) -> None:
        fingerprint = Fingerprint(data)
        self.has_seen_rows = fingerprint.has_rows
        content = fingerprint.content
        if _chosen_seed() is None:
            self._add_checksum(UNSEEDED_DATA, DATA, content)
            content = Fingerprint(data, sizes_only=True).content
        self._add_checksum(group, DATA, content)
        self._add_checksum(INCIDENTAL, "the data's order or files", fingerprint.details)

    def add_optimizers(self, optimizers: list[Any], group: str = ESSENTIAL) -> None:
        """What they were made with, which neither a scheduler nor a checkpoint changes."""
        for number, optimizer in enumerate(optimizers):
            defaults = attributes_of(optimizer).get("defaults", {})
            chosen = {key: defaults.get(key) for key in ("lr", "weight_decay", "momentum", "betas")}
            self.add(f"optimizer{number or ''}", chosen, group)

    @quietly()
    def add(
        self, name: str, value: Any, group: str = ESSENTIAL, is_public: bool = False, depth: int = 0
    ) -> None:
        """A setting, or a tree of them. ``is_public``: its whole numbers are no secret."""
        word = re.sub(r"\W", "_", name.rpartition(".")[2].lower()).strip("_")
        if value is None or depth > _MOST_DEPTH or _LEFT_OUT.search(word):
            return
        if group == ESSENTIAL and _INCIDENTAL.search(word):
            group = INCIDENTAL
        value = _plain(value)
        if type(value) is dict:
            for key, each in itertools.islice(value.items(), _MOST_FACTS):
                if type(key) in (str, int):
                    self.add(f"{name}.{key}", each, group, is_public, depth + 1)
        elif type(value) is str:
            self._add(group, name, self._volatile.in_setting(value))
        elif value is not None:
            self._add(group, name, value, value if is_public or type(value) is not int else None)

    def _add_checksum(self, group: str, name: str, value: Any) -> None:
        """For what is no secret, or is too large to be guessed."""
        checksum = f"{zlib.crc32(ascii(value).encode()):08x}"
        self._add(group, name, checksum, checksum)

    def _add(self, group: str, name: str, value: Any, hint: Any = None) -> None:
        self._values.setdefault(group, {})[name] = text = ascii(value)
        hints = self._hints.setdefault(group, {})
        if len(hints) < _MOST_FACTS:
            one_byte = hashlib.sha256(f"{name!a}{text}".encode()).hexdigest()[:2]
            hints[name] = one_byte if hint is None or hint != hint else hint


def _numbers_among(fields: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in fields
        if type(value) in (bool, int, float)
        and not (_NO_SETTING.search(name) or _LEFT_OUT.search(name))
    ]


def _enclosed_by(owner: Any) -> list[tuple[str, Any]]:
    """The numbers that a function, or an object's methods, take from an enclosing function."""
    fields = []
    for each in (owner, *vars(type(owner)).values()):
        if type(each) is types.FunctionType:
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # not assigned yet
                    fields.append((name, cell.cell_contents))
    return _numbers_among(fields)


def _chosen_seed() -> int | None:
    return seed if (seed := torch.initial_seed()) < _LARGEST_CHOSEN_SEED else None


def _describe(name: str, then: Any, now: Any) -> str:
    if isinstance(then, str) or isinstance(now, str):
        return name
    then, now = ("the default" if each is None else each for each in (then, now))
    return f"{name} (was {then}, is {now})"


def _plain(value: Any) -> Any:
    """A number, a text, a dict or ``None``. Other objects count by their type."""
    kind, held = type(value), attributes_of(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if issubclass(kind, enum.Enum):
        return _plain(held["_value_"])
    if issubclass(kind, PurePath):
        return PurePath.__str__(value)
    if issubclass(kind, float):  # as NumPy's is
        return float.__float__(value)
    if issubclass(kind, dict):
        return dict(dict.items(value))
    if kind in (list, tuple):
        return dict(enumerate(value[:_MOST_FACTS]))
    if kind in (set, frozenset):
        return ascii(sorted(each for each in value if type(each) is str))
    if kind.__module__.startswith("omegaconf."):
        return _plain(held.get("_content", held.get("_val")))
    is_pretrained = "to_diff_dict" in dir(kind)
    is_config = is_pretrained or dataclasses.is_dataclass(kind)
    if (is_config or issubclass(kind, argparse.Namespace)) and not issubclass(kind, nn.Module):
        names = (key for key in held if key[0] != "_" or key == "_name_or_path")
        return {key: held[key] for key in names if not (is_pretrained and key in _SET_BY_A_SAVE)}
    return kind.__name__


def _arguments(words: list[str]) -> Mapping[str, list[str]]:
    """The words of a command, by the option that they belong to."""
    found: dict[str, list[str]] = {}
    option = None
    for word in words:
        if match := _FLAG.fullmatch(word):
            option = match[1]
            found.setdefault(option, []).extend([] if match[2] is None else [match[2]])
        elif match := _OVERRIDE.fullmatch(word):
            found.setdefault(match[1].lstrip("+"), []).append(match[2])
        else:
            # Only its first word is sure to be an option's, and the option may be left out.
            is_value = option is not None and not found[option]
            found.setdefault(option if option and is_value else "the arguments", []).append(word)
    return found


def _own_files() -> list[str]:
    """The source files that are not installed, and the config files that the command names."""
    libraries = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (os, job))
    files = (attributes_of(module).get("__file__") for module in list(sys.modules.values()))
    paths = {each for each in files if type(each) is str and "-packages" not in each}
    own = sorted(path for path in paths if not path.startswith(libraries))
    named = [word.rpartition("=")[2] for word in sys.argv]
    return [path for path in named + own if path.endswith(_CONFIG_SUFFIXES)][:_MOST_FILES]


def _text_of(path: str) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):  # reading a pipe would empty it
            with open(path, "rb") as file:
                return file.read(_MOST_BYTES)
    return b""


def _modules_of(model: nn.Module) -> Iterator[nn.Module]:
    """Like ``modules()``, which a script may override."""
    seen, waiting = set(), [model]
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield module
            waiting += reversed(attributes_of(module)["_modules"].values())


def _shape_of(parameter: torch.Tensor) -> tuple[int, ...] | None:
    """The same on any number of ranks."""
    held = attributes_of(parameter)
    if nn.parameter.is_lazy(parameter) or "_is_flat_param" in held or "_fsdp_flattened" in held:
        return None
    return tuple(held.get("ds_shape", parameter.shape))


def _options_of_layer(module: nn.Module) -> list[Any]:
    """Of torch's own layers, such as a dropout's rate."""
    kind = type(module)
    if not kind.__module__.startswith("torch.nn.modules."):
        return []
    held = attributes_of(module)
    options = (held.get(name) for name in getattr(kind, "__constants__", ()))
    return [kind.__name__, *(each for each in options if type(each) in (int, float, str))]
