"""A ``load_state_dict(strict=False)`` that loads nothing, since none of its keys match."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from torch import nn

from safestep.diagnostics import quietly
from safestep.events import notices
from safestep.health.check import NEVER, Check, Finding, Measurements, Moment
from safestep.patches import patch
from safestep.runtime import runtime
from safestep.step.names import class_name
from safestep.step.weak import ByIdentity

_MOST_PARTS_IN_A_PREFIX = 4
_MOST_KEYS_SEARCHED = 256
# Any layer's weight and bias match any other's, once the names of both layers are taken off.
_FEWEST_KEYS_FOR_A_RENAMING = 3


class _LastLoads(ByIdentity[str]):
    """By module: what is wrong with its last load, or an empty text."""


class UnloadedWeights(Check):
    """It waits for a step, since a script may look at the result and load again."""

    def observe(self, moment: Moment) -> Finding | None:
        self.due_at = NEVER
        text = self.measure(moment)
        return None if text is None else Finding(notices.UNLOADED_WEIGHTS, text)

    def measure(self, moment: Moment) -> Any:
        return next(filter(None, runtime[_LastLoads].values()), None)

    def judge(self, moment: Moment, measurements: Measurements) -> Finding | None:
        text = next(iter(measurements.values()))
        return Finding(notices.UNLOADED_WEIGHTS, text, list(measurements))


@patch("torch.nn.modules.module", "Module.load_state_dict", "Sees a load that matches no key.")
def load_state_dict(wrapped: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    with quietly():
        given = args[0] if args else kwargs["state_dict"]
        if isinstance(given, dict) and given:
            _record(module, len(given), result.unexpected_keys, result.missing_keys)
    return result


def _record(module: nn.Module, given: int, unexpected: list[str], missing: list[str]) -> None:
    loads = runtime[_LastLoads]
    if len(set(unexpected)) < given:
        failed = [each for each in loads.keys() if loads.get(each)]  # noqa: SIM118
        for each in failed:
            if _contains(each, module) or _contains(module, each):
                loads.discard(each)
        loads[module] = ""
    elif missing and not loads.get(module):
        # After a load that matched, this may be a shard with another model's or stage's layers.
        is_first = loads.get(module) is None
        if (fix := _fix_of_prefix(unexpected, missing, may_rename=is_first)) or is_first:
            loads[module] = (
                f"{class_name(module)}.load_state_dict(strict=False) matched none of the "
                f"{given} keys that it was given, so it loaded no weights.\n"
                f"  The state dict has {unexpected[0]!r}, and the model expects {missing[0]!r}. "
                + (fix or "Check that it is this model's state dict, and not a dict that holds it.")
            )


def _contains(outer: nn.Module, inner: nn.Module) -> bool:
    return any(each is inner for each in outer.modules())


def _fix_of_prefix(given: list[str], expected: list[str], may_rename: bool) -> str | None:
    """The change of a prefix that makes at least half of the keys match, if there is one."""
    prefixes_before: dict[str, list[str]] = collections.defaultdict(list)
    for key in expected:
        for prefix, rest in _splits(key):
            prefixes_before[rest].append(prefix)
    changes = collections.Counter(
        (old, new)
        for key in given[:_MOST_KEYS_SEARCHED]
        for old, rest in _splits(key)
        for new in prefixes_before.get(rest, ())
        if may_rename or not (old and new)
    )
    if not changes:
        return None
    old, new = max(changes, key=lambda change: (changes[change], -len("".join(change))))
    renamed = {new + key.removeprefix(old) for key in given if key.startswith(old)}
    matches = len(renamed.intersection(expected))
    fewest = _FEWEST_KEYS_FOR_A_RENAMING if old and new else 1
    if matches < max(fewest, min(len(given), len(expected)) / 2):
        return None
    if old and new:
        return f"Replace the prefix {old!r} with {new!r}, and {matches} keys match."
    return f"{'Remove' if old else 'Add'} the prefix {old or new!r}, and {matches} keys match."


def _splits(key: str) -> Iterator[tuple[str, str]]:
    for parts in range(min(key.count("."), _MOST_PARTS_IN_A_PREFIX) + 1):
        rest = key.split(".", parts)[-1]
        yield key.removesuffix(rest), rest
