"""What one rank says about itself, and the JSON in which that travels through the store."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from safestep.watch.hangs.evidence.model import Evidence, evidence_from_json

FORMAT_VERSION = 1

# How a rank's part in the job ended.
LEFT = "left"  # exited, or destroyed the world group, with no error
FAILED = "failed"  # by an error of its own
DIED = "died"  # without a word: others saw that its process is gone
CUT_OFF = "cut off"  # a peer's connection closed under it
TIMED_OUT = "timed out"
ABORTING = "aborting"  # held in SIGABRT's handler for as long as a verdict takes

# What a neighbour can see of a rank that does not answer, besides DIED.
STOPPED = "stopped"

# Ranks as (start, stop, step) ranges, so that a snapshot does not grow with the job.
Spans = tuple[tuple[int, int, int], ...]


class Collective(NamedTuple):
    number: int
    operation: str
    pending: bool
    tensors: str = ""
    # Set only where all ranks must agree on it.
    nbytes: int | None = None


class Channel(NamedTuple):
    """One backend of one process group: the scope within which collectives are numbered."""

    group: str
    backend: str
    members: Spans
    # No collective with a higher number has been issued by this rank.
    issued: int
    recent: tuple[Collective, ...] = ()
    # False when `recent` was read off the stack, for want of a Flight Recorder.
    recorded: bool = True
    # A pending collective was issued by another thread than the one that trains.
    threaded: bool = False
    # False if this rank's numbers may differ from those of the calls that they pair with.
    numbered: bool = True
    # A roll call or vote of safestep's, which all members reach at the same point of a step.
    ours: bool = False

    @property
    def key(self) -> tuple[str, str, Spans]:
        return self.group, self.backend, self.members

    def ranks(self) -> list[int]:
        return [rank for span in self.members for rank in range(*span)]


class Position(NamedTuple):
    """Where a rank is in its code."""

    line: str = ""
    # Innermost first.
    stack: tuple[str, ...] = ()
    # Names from `frameworks`, such as "backward".
    activities: tuple[str, ...] = ()
    gathering: str = ""


class Snapshot(NamedTuple):
    rank: int
    round: int = 0
    host: str = ""
    pid: int = 0
    # Whoever reads the same for this pid sees this very process.
    fingerprint: str = ""
    step: int | None = None
    phase: str = ""
    idle_s: float = 0.0
    position: Position = Position()
    channels: tuple[Channel, ...] = ()
    # (index into channels, number): the training thread cannot move before one of these finishes.
    blocked_on: tuple[tuple[int, int], ...] = ()
    # The torch.distributed function that it is inside, or "device sync".
    call: str = ""
    ending: str = ""
    # The error's type or the signal's name.
    cause: str = ""
    # (rank, DIED or STOPPED)
    neighbours: tuple[tuple[int, str], ...] = ()
    # For the advice alone. No verdict may rest on it.
    evidence: Evidence = Evidence()
    # The training thread reads a tensor, behind a pending collective without `async_op`.
    reads_device: bool = False
    # The training thread runs, sleeps or writes a file: its pending collectives do not hold it.
    elsewhere: bool = False
    # It has done next to nothing for the latter half of `idle_s`.
    resting: bool = False
    # Other threads that could issue a collective while the training thread is blocked.
    free_threads: tuple[str, ...] = ()

    def pending(self) -> list[tuple[Channel, Collective]]:
        return [(on, each) for on in self.channels for each in on.recent if each.pending]

    @property
    def waiting(self) -> bool:
        return bool(self.call or self.pending()) or self.ending in (CUT_OFF, TIMED_OUT)


def spans_of(ranks: Iterable[int]) -> Spans:
    spans: list[tuple[int, int, int]] = []
    for rank in sorted(ranks):
        if spans:
            start, stop, step = spans[-1]
            if stop == start + 1 or rank == stop - 1 + step:
                spans[-1] = (start, rank + 1, rank - stop + 1)
                continue
        spans.append((rank, rank + 1, 1))
    return tuple(spans)


def encode(snapshot: Snapshot) -> str:
    return json.dumps([FORMAT_VERSION, snapshot], separators=(",", ":"))


def decode(data: bytes | str) -> Snapshot | None:
    """Return ``None`` for anything but a snapshot of this version."""
    try:
        version, fields = json.loads(data)
        if version != FORMAT_VERSION:
            return None
        raw = Snapshot(*fields)
        line, stack, activities, gathering = raw.position
        return raw._replace(
            rank=int(raw.rank),
            round=int(raw.round),
            idle_s=float(raw.idle_s),
            position=Position(line, tuple(stack), tuple(activities), gathering),
            channels=tuple(_channel(Channel(*each)) for each in raw.channels),
            blocked_on=tuple((index, number) for index, number in raw.blocked_on),
            neighbours=tuple((rank, state) for rank, state in raw.neighbours),
            evidence=evidence_from_json(raw.evidence),
            free_threads=tuple(raw.free_threads),
        )
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None


def _channel(raw: Channel) -> Channel:
    return raw._replace(
        members=tuple((start, stop, step) for start, stop, step in raw.members),
        recent=tuple(Collective._make(each) for each in raw.recent),
    )
