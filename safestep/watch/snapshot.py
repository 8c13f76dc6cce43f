"""What one rank says about itself, and the JSON in which that travels through the store.

It holds names and counts, never the user's data.
"""

from __future__ import annotations

import functools
import json
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

FORMAT_VERSION = 3

# How a rank's part in the job ended.
LEFT = "left"  # exited, or destroyed the world group, with no error
FAILED = "failed"  # by an error of its own
DIED = "died"  # it left no snapshot, and others saw that its process is gone
CUT_OFF = "cut off"  # a peer's connection closed under it
TIMED_OUT = "timed out"
ABORTING = "aborting"  # held in SIGABRT's handler for as long as a verdict takes

# What a neighbour can see of a rank that does not answer, besides DIED.
STOPPED = "stopped"

# Ranks as (start, stop, step) ranges, so that a snapshot does not grow with the job.
Spans = tuple[tuple[int, int, int], ...]

# The kinds of collective that the advice tells apart.
GRADIENTS = "gradients"  # reduces the gradients of a backward pass
BUFFERS = "buffers"  # DDP's broadcast before a forward pass
FORWARD = "forward"  # any other that a wrapped model's forward pass needs
BACKWARD = "backward"  # any other that its backward pass needs
STEP = "step"  # belongs to the optimizer step: the vote, the gradients' norm, the overflow check
METRICS = "metrics"  # Lightning's reduction of a logged value
LIBRARY = "library"  # any other of a framework's, or of torch's
SAFESTEP = "safestep"
SCRIPT = "script"

# (value, how many times in a row). A model has thousands of modules, and few distinct counts.
Runs = tuple[tuple[int, int], ...]


class Origin(NamedTuple):
    """What one collective is, and where it was issued."""

    kind: str = ""
    description: str = ""
    # "DDP", "ZeRO" or "FSDP", if one of them issued it.
    wrapper: str = ""
    line: str = ""
    framework_line: str = ""
    # Equal for collectives that were issued through the same lines of code.
    call_path: int = 0
    # The test or decorator that keeps some ranks from it, such as "`if rank == 0` at a.py:3".
    rank_test: str = ""


class Replica(NamedTuple):
    """This rank's copy of a model under DDP or DeepSpeed.

    The counts have one entry for each module with parameters of its own.
    """

    wrapper: str = ""
    # Equal for equal models.
    digest: int = 0
    is_training: bool = True
    # DDP's find_unused_parameters.
    allows_unused: bool = False
    # 1 if a gradient has arrived, 0 if not, -1 if the module's parameters are frozen or tied.
    gradients: Runs = ()
    # ZeRO-1 and ZeRO-2: whether this backward pass has already reduced some gradients.
    has_reduced: bool = False
    # ZeRO-3: forward calls begun that no backward pass has reached; -1 if it needs no gather.
    forward_calls: Runs = ()
    # ZeRO-3: the same for the whole model.
    root_forward_calls: int = 0
    # ZeRO-3: whether a forward pass is under way, and its innermost module.
    is_in_forward: bool = False
    inside: str = ""
    buffer_sizes: Runs = ()
    # Names are the same on all ranks, so only a few ranks send them.
    module_names: tuple[str, ...] = ()
    buffer_names: tuple[str, ...] = ()
    # ZeRO-3, on a rank that has kept to its trace of earlier steps: indices into module_names,
    # in the order of a forward pass, and whether the backward pass runs some modules again.
    forward_order: tuple[int, ...] = ()
    recomputes: bool = False
    # (the name of a list of experts, the class of the block that routes to them)
    expert_lists: tuple[tuple[str, str], ...] = ()


class Passes(NamedTuple):
    """How many this rank has begun. Only a guarded model's forward passes count."""

    forward: int = 0
    no_grad: int = 0
    backward: int = 0


class Worker(NamedTuple):
    """A data loader's worker that has not delivered."""

    number: int
    pid: int
    # Empty if it does not say, since it holds the GIL or is stopped.
    line: str
    is_forked: bool


class Evidence(NamedTuple):
    # The innermost line of a framework, below the user's.
    framework_line: str = ""
    # (index into the snapshot's channels, the collective's number, what it is)
    origins: tuple[tuple[int, int, Origin], ...] = ()
    passes: Passes = Passes()
    replicas: tuple[Replica, ...] = ()
    # A signal that this rank is acting on.
    signal: str = ""
    # In this step or the last, its loss was a zero from no parameter that could not be a skip.
    gave_zero_loss: bool = False
    # If it waits for its data loader: the first few of the workers that are at work.
    workers: tuple[Worker, ...] = ()
    # Where it last ran out of memory, as in "in the forward pass of step 3".
    out_of_memory: str = ""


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
    # One of safestep's pairwise channels, which torch does not know.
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
    # Keys of `source.ACTIVITIES`, such as "backward".
    activities: tuple[str, ...] = ()
    gathering: str = ""


class Snapshot(NamedTuple):
    rank: int
    round: int = 0
    host: str = ""
    pid: int = 0
    # A rank that computes the same fingerprint for this pid can see this process.
    fingerprint: str = ""
    step: int | None = None
    phase: str = ""
    idle_s: float = 0.0
    position: Position = Position()
    channels: tuple[Channel, ...] = ()
    # (index into channels, number): the training thread cannot move before one of these finishes.
    blocked_on: tuple[tuple[int, int], ...] = ()
    # The torch.distributed function that it is inside.
    call: str = ""
    ending: str = ""
    # The error's type or the signal's name.
    cause: str = ""
    # (rank, DIED or STOPPED)
    neighbours: tuple[tuple[int, str], ...] = ()
    # For the advice alone. No verdict may rest on it.
    evidence: Evidence = Evidence()
    # The training thread is running, or is in the standard library. So no collective blocks it.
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


class SilentHost(NamedTuple):
    """A host none of whose ranks answers."""

    name: str
    members: Spans
    # The last round that any of them answered.
    last_round: int
    silent_s: float
    serves_store: bool = False

    def ranks(self) -> list[int]:
        return [rank for span in self.members for rank in range(*span)]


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
            evidence=_decoder(Evidence)(raw.evidence),
            free_threads=tuple(raw.free_threads),
        )
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None


def _channel(raw: Channel) -> Channel:
    return raw._replace(
        members=tuple((start, stop, step) for start, stop, step in raw.members),
        recent=tuple(Collective._make(each) for each in raw.recent),
    )


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """JSON turns tuples into lists, and the annotations say how to turn them back."""
    if hasattr(kind, "_fields"):
        fields = [_decoder(each) for each in typing.get_type_hints(kind).values()]
        return lambda raw: kind(*[decode(each) for decode, each in zip(fields, raw, strict=True)])
    arguments = typing.get_args(kind)
    if not arguments:
        return kind
    if arguments[-1] is ...:
        decode_one = _decoder(arguments[0])
        return lambda raw: tuple(map(decode_one, raw))
    parts = [_decoder(each) for each in arguments]
    return lambda raw: tuple(decode(each) for decode, each in zip(parts, raw, strict=True))
