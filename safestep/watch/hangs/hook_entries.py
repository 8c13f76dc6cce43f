"""Gives the entries of torch's FlightRecorderHook the numbers by which a back end pairs calls.

In torch 2.16 that hook records both gloo and NCCL. It counts the calls of a whole group, whatever
their back end. It also records a call that raises, which then looks unfinished for ever.
"""

from __future__ import annotations

from typing import Any

from safestep.watch.hangs.graphs import History

Entry = dict[str, Any]


def as_on_nccl(entries: list[Entry], counter: int, history: History) -> list[Entry]:
    """Counts back from the back end's own ``counter``, so that old faults shift no new number."""
    kept, later_has_finished = [], False
    for entry in reversed(entries):
        if not entry.get("is_p2p"):
            # NCCL runs a group's collectives in order, so this one has raised, or has finished.
            if later_has_finished and not entry["retired"]:
                break
            later_has_finished |= entry["retired"]
        while counter and history.is_captured(counter):
            counter -= 1
        kept.append(entry | {"collective_seq_id": counter})
        counter -= not entry.get("is_p2p")
    return kept[::-1]


def as_on_gloo(entries: list[Entry], total: int) -> list[Entry]:
    """``total``: how many collectives gloo was asked for. Its counter has sends in it too."""
    calls = [entry for entry in entries if not entry.get("is_p2p")]
    first = total - len(calls) + 1
    return [entry | {"collective_seq_id": number} for number, entry in enumerate(calls, first)]
