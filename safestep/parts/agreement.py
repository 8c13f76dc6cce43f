"""Switches a part off on all ranks if any rank lacks it. docs/running.md says what is covered."""

from __future__ import annotations

from typing import Any

from safestep.asked import has_asked
from safestep.job import C10D
from safestep.parts.peers import Peers
from safestep.parts.table import PARTS, STEPS
from safestep.patches import Patch

_peers = Peers()


def join_world() -> None:
    """Call it once the world group exists."""
    _peers.join(_own_lacks)
    if STEPS.is_in_use:  # the script made its optimizer first
        STEPS.check()


def tell_peers() -> None:
    """For a framework that was imported later. Call it before that framework's first collective."""
    _peers.tell(_own_lacks)


def _own_lacks() -> dict[str, str]:
    return {part.what: lack for part in PARTS if (lack := part.find_lack())}


def _hear_peers() -> None:
    tell_peers()
    # In a script that has asked, a rank that lacks a needed part raises, and the job ends.
    news = {} if has_asked() else _peers.hear(part.what for part in PARTS if part.lack is None)
    for part in PARTS:
        part.lack = part.lack or news.get(part.what)
    for part in PARTS if news else ():
        if part.is_in_use:
            part.check()


# Every part with a collective requires this one.
STEPS.before_check = _hear_peers


def _world_changes(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    join_world()
    return result


class _WorldPatch(Patch):
    """The public function is second best: the script may have imported it by name already."""

    def _note_absence(self) -> None:
        Patch("torch.distributed", "init_process_group", _world_changes, self.reason, True).apply()


WORLD_PATCH = _WorldPatch(
    C10D, "_update_default_pg", _world_changes, "Tells the other ranks which parts this rank lacks."
)
