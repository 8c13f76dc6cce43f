"""Examines a job that has not started, from its files and from this machine."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safestep.doctor import tables, versions, zero
from safestep.doctor.checks import CHECKS
from safestep.doctor.config_file import ConfigError, ConfigFile, read_config
from safestep.doctor.deepspeed_keys import TOTAL
from safestep.doctor.findings import Problem
from safestep.doctor.job_setup import Setup
from safestep.policy import Policy

if TYPE_CHECKING:
    from torch import nn

_FRAMEWORK_TIMEOUT_S = 1800.0
_NCCL_TIMEOUT_S = 600.0
_RANKS_PER_UNSEEN_NODE = 8
# Two workers, each with DataLoader's default of two batches.
_ASSUMED_BATCHES_IN_FLIGHT = 4


@dataclass
class DoctorReport:
    """Its fields are the keys of ``safestep doctor --json``."""

    findings: list[Problem] = field(default_factory=list)
    silenced: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    setup: dict[str, Any] = field(default_factory=dict)
    libraries: list[dict[str, Any]] = field(default_factory=list)
    timeouts: list[dict[str, Any]] = field(default_factory=list)


def examine(
    policy: Policy,
    *,
    config_path: str | None,
    model: str | None,
    tokenizer: str | None,
    ranks: int | None,
) -> DoctorReport:
    report = DoctorReport(libraries=_libraries())
    config = None if config_path is None else _config(config_path, report)
    report.timeouts = _timeouts(policy, uses_deepspeed=bool(config and config.zero))
    stated_ranks = ranks or (config.ranks if config else None)
    ranks, local_ranks = _ranks(stated_ranks, config)
    structure = None if model is None else _model(model, report)
    setup = Setup(
        model=structure,
        tokenizer=_tokenizer(tokenizer, None if structure is None else model, report),
        zero=None if config is None or config.stage_unknown else config.zero,
        deepspeed_config=None if config is None else config.deepspeed,
        ranks=ranks,
        stated_ranks=stated_ranks,
        local_ranks=local_ranks,
        fsdp=config is not None and config.fsdp,
        nccl=config is None or config.nccl,
        batches_in_flight=_ASSUMED_BATCHES_IN_FLIGHT,
        dataset_folders=_dataset_cache(),
        silence=policy.silence,
    )
    report.setup = _facts(setup)
    report.not_checked += _gaps(setup, config)
    found = report.findings + [finding for check in CHECKS for finding in check(setup)]
    report.findings = [finding for finding in found if finding.name not in policy.silence]
    report.silenced = [finding.name for finding in found if finding.name in policy.silence]
    return report


def _config(path: str, report: DoctorReport) -> ConfigFile | None:
    try:
        config = read_config(Path(os.path.expanduser(path)))
    except ConfigError as error:
        where = {"path": str(error.path), "line": error.line}
        fix = "Correct the file, or its path."
        report.findings.append(Problem("config-unreadable", "error", str(error), fix, where))
        return None
    report.findings += config.findings
    return config


def _model(source: str, report: DoctorReport) -> Any:
    try:
        return _empty_model(source)
    except Exception as error:  # transformers has no common base for what a bad config raises
        report.findings.append(_unreadable("model", source, "config.json", error))
        return None


def _tokenizer(source: str | None, model_source: str | None, report: DoctorReport) -> Any:
    if (chosen := source or model_source) is None:
        return None
    try:
        return _load_tokenizer(chosen)
    except Exception as error:
        # A model need not come with a tokenizer.
        if source is not None:
            report.findings.append(_unreadable("tokenizer", source, "its files", error))
        return None


def _unreadable(kind: str, source: str, files: str, error: Exception) -> Problem:
    cause = " ".join(str(error).split())[:400].removesuffix(".") or type(error).__name__
    if source.startswith((".", "/", "~")) and not os.path.exists(source):
        cause = "there is no such folder"
    return Problem(
        f"{kind}-unreadable",
        "error",
        f"cannot read the {kind} {source}: {cause}",
        f"Give a name on the hub, or a folder with {files}. Code that comes with a {kind} is "
        "never run: for such a one, rely on the checks at the start of training.",
        {"source": source},
    )


def _ranks(stated: int | None, config: ConfigFile | None) -> tuple[int | None, int]:
    """The job's ranks, and those on one node."""
    import torch

    gpus = torch.cuda.device_count()
    ranks = stated or gpus or None
    if ranks is None:
        return None, 1
    if config and config.nodes and ranks == config.ranks:
        return ranks, math.ceil(ranks / config.nodes)
    return ranks, min(ranks, gpus or _RANKS_PER_UNSEEN_NODE)


def _dataset_cache() -> tuple[str, ...]:
    # Where the datasets library puts it. Importing that would take seconds.
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", os.path.join(cache, "huggingface"))
    folder = os.path.expanduser(os.environ.get("HF_DATASETS_CACHE", os.path.join(home, "datasets")))
    return (folder,) if os.path.isdir(folder) else ()


def _facts(setup: Setup) -> dict[str, Any]:
    model, settings = setup.model, setup.zero
    sizes = [] if model is None else zero.parameter_sizes(model, trainable=True)
    facts = {
        "ranks": setup.ranks,
        "ranks_per_node": setup.ranks and setup.local_ranks,
        "zero_stage": settings and settings.stage,
        "trained_parameters": sum(sizes) or None,
        "embedding_rows": tables.embedding_rows(model),
        "learned_positions": tables.learned_positions(model),
        "tokenizer_tokens": None if setup.tokenizer is None else len(setup.tokenizer),
        "optimizer_buffer_elements": None,
    }
    if sizes and settings and setup.ranks:
        facts["optimizer_buffer_elements"] = zero.largest_buffer(sizes, setup.ranks, settings)
    return facts


def _gaps(setup: Setup, config: ConfigFile | None) -> list[str]:
    def needs(subject: str, **inputs: Any) -> list[str]:
        missing = [f"--{flag}" for flag, value in inputs.items() if value is None]
        return [f"{subject}: needs {', '.join(missing)}"] if missing else []

    tokens = needs("token ids and positions", model=setup.model, tokenizer=setup.tokenizer)
    if config is not None and config.zero is None:
        return tokens + (needs("LayerDrop under FSDP", model=setup.model) if config.fsdp else [])
    has_batch_size = type((setup.deepspeed_config or {}).get(TOTAL)) is int
    return [
        *tokens,
        *needs(
            "ZeRO's buffers and offload", deepspeed=config, model=setup.model, ranks=setup.ranks
        ),
        *needs("LayerDrop under ZeRO", deepspeed=config, model=setup.model),
        *(needs(TOTAL, ranks=setup.stated_ranks) if has_batch_size else []),
        *(['ZeRO: the stage is "auto"'] if config and config.stage_unknown else []),
    ]


def _libraries() -> list[dict[str, Any]]:
    installed = versions.installed_versions()
    return [
        {
            "name": library,
            "version": (version := installed.get(library)),
            "active": version is not None,
            "support": version and versions.support(library, version),
            "tested": list(tested),
        }
        for library, tested in versions.TESTED.items()
    ]


def _timeouts(policy: Policy, uses_deepspeed: bool) -> list[dict[str, Any]]:
    """What the groups will get, unless the script asks for a timeout itself."""
    stock, source = _FRAMEWORK_TIMEOUT_S, "the frameworks' default"
    minutes = os.environ.get("DEEPSPEED_TIMEOUT", "").strip()
    if uses_deepspeed and minutes.isdecimal() and math.isfinite(60 * float(minutes)):
        stock, source = 60 * float(minutes), "DEEPSPEED_TIMEOUT"
    seconds = stock
    # A world group whose timeout was chosen keeps it.
    if policy.timeout is not None and stock in (_FRAMEWORK_TIMEOUT_S, _NCCL_TIMEOUT_S):
        seconds, source = policy.timeout, "SAFESTEP_TIMEOUT"
    world = {"group": "world", "seconds": seconds, "source": source, "without_safestep": stock}
    others = {"group": "others", "seconds": policy.timeout or stock, "source": "the job's timeout"}
    return [world, world | others | {"without_safestep": _NCCL_TIMEOUT_S}]


def _empty_model(name_or_dir: str) -> nn.Module:
    """The model on the meta device: every parameter has its shape, and takes no memory."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(name_or_dir, trust_remote_code=False)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    # The constructor would refuse this id, and a check has better words for it.
    pad_id, vocabulary = getattr(config, "pad_token_id", None), getattr(config, "vocab_size", None)
    hide_pad_id = isinstance(pad_id, int) and isinstance(vocabulary, int) and pad_id >= vocabulary
    if hide_pad_id:
        config.pad_token_id = 0
    with torch.device("meta"):
        if isinstance(saved_as, type) and issubclass(saved_as, transformers.PreTrainedModel):
            model = saved_as(config)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    if hide_pad_id:
        model.config.pad_token_id = pad_id
    return model


def _load_tokenizer(name_or_dir: str) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_dir, trust_remote_code=False)
    # Given a model's config alone, transformers 5 makes up a tokenizer of special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError("it has no vocabulary")
    return tokenizer
