"""The options: an argument wins over ``SAFESTEP_<FIELD>``, which wins over the default."""

from __future__ import annotations

import difflib
import math
import numbers
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from safestep.errors import PolicyError
from safestep.secret import SecretCommand

_PREFIX = "SAFESTEP_"
_SWITCH = "SAFESTEP_ENABLE"

# These belong to the job. A guard's policy changes them only where it sets them.
JOB_OPTIONS = (
    "on_bad_sample",
    "timeout",
    "log_dir",
    "watchdog",
    "stall_limit",
    "silence",
    "sample_fields",
    "alert_command",
)
_SAMPLE_FIELDS = "id,idx,index,uid,__key__,path,file,file_name,*_path,*_file"

# A parser takes an argument or a variable's text. Its ValueError says what is valid.
_Parser = Callable[[Any], Any]


def _one_of(*choices: str) -> _Parser:
    def parse(value: Any) -> str:
        if isinstance(value, str) and value.strip().lower() in choices:
            return value.strip().lower()
        raise ValueError("one of " + ", ".join(map(repr, choices)))

    return parse


def _number(expected: str, is_valid: Callable[[float], bool], kind: type = float) -> _Parser:
    def parse(value: Any) -> Any:
        try:
            readable = isinstance(value, str | numbers.Real) and not isinstance(value, bool)
            number = float(value) if readable else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or kind(number) != number or not is_valid(number):
            raise ValueError(expected)
        return kind(number)

    return parse


def _optional(parse: _Parser) -> _Parser:
    return lambda value: None if value is None else parse(value)


_count = _number("a whole number, 0 or more", lambda number: number >= 0, int)
# 0 means that the job has finished, and 1 that it has crashed.
_exit_code = _number("a whole number from 2 to 255", lambda number: 2 <= number <= 255, int)
_share = _number("a number from 0 to 1", lambda number: 0 <= number <= 1)
_factor = _number("a number above 1", lambda number: number > 1)
# Backends count in milliseconds, and their clocks overflow after 292 years.
_timeout = _number("a number of seconds from 0.001 to 1e9", lambda number: 1e-3 <= number <= 1e9)


def _seconds(value: Any) -> float:
    return _timeout(value.total_seconds() if isinstance(value, timedelta) else value)


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise ValueError("true or false")
    return word in ("true", "1", "yes", "on")


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("the path of a directory")
    return os.fspath(value)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a text that is not empty")
    return value.strip()


def _names(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise ValueError("a list of names, or names separated by commas")
    return tuple(sorted({name.strip() for name in names} - {""}))


def _command(value: Any) -> tuple[str, ...]:
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list | tuple) or not words:
        raise ValueError
    return SecretCommand(map(os.fsdecode, words))


class _NotGiven(str):
    """Marks a text that no argument gave. It stays marked through copies of the policy."""


class _NamesNotGiven(tuple[str, ...]):
    """The same mark, for ``sample_fields``."""


def _parsed(name: str, value: Any, parse: _Parser) -> Any:
    try:
        return parse(value)
    except ValueError as expected:
        raise PolicyError(f"safestep: {name}={value!r} is not valid. Use {expected}.") from None


def _parsed_secret(name: str, value: Any, parse: _Parser) -> Any:
    try:
        return parse(value)
    except (TypeError, ValueError):
        raise PolicyError(
            f"safestep: {name} is not valid. Use a program and its arguments: a list of words, "
            "or one text with its quotes closed."
        ) from None


def _option(name: str, default: Any, parse: _Parser, is_secret: bool = False) -> Any:
    check = _parsed_secret if is_secret else _parsed

    def from_environment() -> Any:
        variable = _PREFIX + name.upper()
        text = os.environ.get(variable, "")
        value = check(variable, text, parse) if text.strip() else default
        if name == "sample_fields":
            return _NamesNotGiven(value)
        return _NotGiven(value) if name in JOB_OPTIONS and isinstance(value, str) else value

    return field(
        default_factory=from_environment,
        repr=not is_secret,
        metadata={"check": lambda value: check(name, value, parse)},
    )


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The options: what safestep does about each fault.

    Give them as keywords. One that you leave out comes from the variable `SAFESTEP_<FIELD>`, or
    else has its default. Every rank must use the same policy, apart from `log_dir`,
    `alert_command` and `deadline`.

    Raises:
        PolicyError: If a value is wrong, or the name of a `SAFESTEP_*` variable is misspelt.

    Attributes:
        on_invalid: For a non-finite loss or gradient: ``"skip"`` the step, ``"drop"`` only the
            bad micro-batch, or ``"raise"``.
        on_bad_index: For an index or label out of range: ``"raise"`` or ``"skip"``.
        on_out_of_memory: For an out-of-memory error: ``"raise"``, ``"skip"`` the step, or
            ``"split"`` the micro-batch and do it again in parts.
        on_divergence: For a loss that has risen and stays up: ``"warn"``, ``"stop"`` the job, or
            ``"rollback"`` to the last checkpoint from before the rise.
        on_bad_sample: ``"skip"`` leaves out a sample that raises, or whose NaN has cost a step.
        max_consecutive_skips: One skip more than this, in a row, raises on every rank.
        max_skip_rate: Losing more than this share of 100 successive steps raises too.
        spike_factor: Skip a step whose gradient norm is this many times the recent median.
        locate: Replay the first incidents, to name the module where values stopped being finite.
        save_batches: How many bad batches each rank may save under ``log_dir``.
        timeout: Seconds, for every process group made without a timeout. ``None``: the job's.
        log_dir: Where incidents and crash records go. A healthy run leaves nothing there.
        watchdog: On a proven hang, ``"stop"`` the job or only ``"warn"``; or ``"off"``.
        stall_limit: Seconds without progress, after which the job is ended without proof.
        silence: Names of the warnings and notices to leave out.
        sample_fields: The only fields of a batch or a dataset whose values may name a sample in
            logs and alerts, as glob patterns. An empty list allows none.
        alert_command: A program and its arguments, which gets each incident on its input.
        recover: Save when the job must end, exit with ``stop_exit_code``, and resume at the
            next start.
        deadline: Seconds from the start of the process by which the job must have saved.
            ``None``: the scheduler's time limit, if it is known. Needs ``recover``.
        job_name: With ``recover``, runs with one name are one job, and resume each other.
        stop_exit_code: The exit code of a job that has saved and stopped, from 2 to 255.
    """

    on_invalid: str = _option("on_invalid", "skip", _one_of("skip", "drop", "raise"))
    on_bad_index: str = _option("on_bad_index", "raise", _one_of("raise", "skip"))
    on_out_of_memory: str = _option("on_out_of_memory", "raise", _one_of("raise", "skip", "split"))
    on_divergence: str = _option("on_divergence", "warn", _one_of("warn", "stop", "rollback"))
    on_bad_sample: str = _option("on_bad_sample", "raise", _one_of("raise", "skip"))
    max_consecutive_skips: int = _option("max_consecutive_skips", 10, _count)
    max_skip_rate: float = _option("max_skip_rate", 0.25, _share)
    spike_factor: float | None = _option("spike_factor", None, _optional(_factor))
    locate: bool = _option("locate", False, _flag)
    save_batches: int = _option("save_batches", 0, _count)
    timeout: float | None = _option("timeout", None, _optional(_seconds))
    log_dir: str = _option("log_dir", "safestep-logs", _path)
    watchdog: str = _option("watchdog", "stop", _one_of("stop", "warn", "off"))
    stall_limit: float | None = _option("stall_limit", None, _optional(_seconds))
    silence: tuple[str, ...] = _option("silence", (), _names)
    sample_fields: tuple[str, ...] = _option("sample_fields", _names(_SAMPLE_FIELDS), _names)
    alert_command: str | Sequence[str] | None = _option(
        "alert_command", None, _optional(_command), is_secret=True
    )
    recover: bool = _option("recover", False, _flag)
    deadline: float | None = _option("deadline", None, _optional(_seconds))
    job_name: str | None = _option("job_name", None, _optional(_text))
    stop_exit_code: int = _option("stop_exit_code", 75, _exit_code)

    if TYPE_CHECKING:  # it takes more kinds of value than its fields then hold

        def __init__(
            self,
            *,
            on_invalid: str = ...,
            on_bad_index: str = ...,
            on_bad_sample: str = ...,
            on_out_of_memory: str = ...,
            on_divergence: str = ...,
            max_consecutive_skips: int = ...,
            max_skip_rate: float = ...,
            spike_factor: float | None = ...,
            locate: bool = ...,
            save_batches: int = ...,
            timeout: float | timedelta | None = ...,
            log_dir: str | os.PathLike[str] = ...,
            watchdog: str = ...,
            stall_limit: float | timedelta | None = ...,
            silence: str | Sequence[str] | set[str] = ...,
            sample_fields: str | Sequence[str] | set[str] = ...,
            alert_command: str | Sequence[str | os.PathLike[str]] | None = ...,
            recover: bool = ...,
            deadline: float | timedelta | None = ...,
            job_name: str | None = ...,
            stop_exit_code: int = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        _reject_misspelt_variables()
        for option in fields(self):
            value = getattr(self, option.name)
            if _is_given(value):
                object.__setattr__(self, option.name, option.metadata["check"](value))
        # A variable may be meant for a policy that the script makes later.
        if self.deadline and not self.recover and not os.environ.get(_PREFIX + "DEADLINE"):
            raise PolicyError(
                f"safestep: deadline={self.deadline:g} needs recover=True, or nothing is saved."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A checkpoint of an earlier release may hold a policy that lacks the newer options."""
        vars(self).update(vars(Policy()) | state)


def _is_given(value: Any) -> bool:
    return not isinstance(value, _NotGiven | _NamesNotGiven)


def job_options_set_by(policy: Policy) -> dict[str, Any]:
    values = {name: getattr(policy, name) for name in JOB_OPTIONS}
    return {
        name: value
        for name, value in values.items()
        if _is_given(value) and (value or name == "sample_fields")
    }


def compared_options(policy: Policy) -> dict[str, Any]:
    """What ranks send each other, to see that they have one policy.

    Hosts may mount ``log_dir`` differently, ``alert_command`` may hold a secret, and each rank
    may work out its ``deadline`` from its own clock.
    """
    names = (option.name for option in fields(policy))
    own = ("log_dir", "alert_command", "deadline")
    return {name: getattr(policy, name) for name in names if name not in own}


def switch() -> bool | None:
    """``SAFESTEP_ENABLE``: on for every script, off even for explicit calls, or unset."""
    text = os.environ.get(_SWITCH, "")
    return _parsed(_SWITCH, text, _flag) if text.strip() else None


def is_switched_off() -> bool:
    return switch() is False


def _reject_misspelt_variables() -> None:
    known = [_PREFIX + option.name.upper() for option in fields(Policy)] + [_SWITCH]
    suffixes = [name.removeprefix(_PREFIX) for name in known]
    for variable in os.environ:
        # Only near misses: a cluster may define others, such as a service's SAFESTEP_PORT.
        if (
            variable.startswith(_PREFIX)
            and variable not in known
            and difflib.get_close_matches(variable.removeprefix(_PREFIX).upper(), suffixes)
        ):
            raise PolicyError(f"safestep: {variable} is not a setting. Use {', '.join(known)}.")


def policy_from_options(options: Mapping[str, Any]) -> Policy:
    """Build a policy from keywords, listing the valid ones if one is unknown."""
    known = [option.name for option in fields(Policy)]
    for name in options:
        if name not in known:
            raise PolicyError(f"safestep: there is no option {name!r}. Use {', '.join(known)}.")
    return Policy(**options)


def checked_seconds(name: str, value: Any) -> float:
    """Validate a timeout given as seconds or as a ``timedelta``."""
    return _parsed(name, value, _seconds)


def require_one_policy(by_rank: list[tuple[int, dict[str, Any]]]) -> None:
    """Given each rank's fields, raise on all of them if any differ."""
    first_rank, first = by_rank[0]
    for rank, theirs in by_rank:
        for name in first:
            if theirs.get(name) != first[name]:
                raise PolicyError(
                    f"safestep: ranks have different policies: {name} is {first[name]!r} on "
                    f"rank {first_rank} and {theirs.get(name)!r} on rank {rank}. Give all "
                    f"ranks the same arguments, and the same SAFESTEP_{name.upper()}."
                )
