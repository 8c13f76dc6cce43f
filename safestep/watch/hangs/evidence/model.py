"""The evidence that travels in a snapshot. It holds names and counts, never data."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Loop(NamedTuple):
    line: int
    # The variable that counts its passes, if it has one and its value was read.
    counter: str = ""
    value: int = 0


class Place(NamedTuple):
    """Where one frame is in the control flow of its function. Empty without its source."""

    file: str = ""
    function: str = ""
    # The first and the last line of the statement that runs.
    first_line: int = 0
    last_line: int = 0
    # Outermost first.
    loops: tuple[Loop, ...] = ()
    # (line of an `if` around it, whether this is its first arm)
    arms: tuple[tuple[int, bool], ...] = ()
    no_grad: bool = False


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


class Monitor(NamedTuple):
    """A ModelCheckpoint of Lightning's that watches a logged value."""

    name: str
    is_logged: bool
    is_local: bool
    # Equal on ranks that rate the saved checkpoints alike.
    ranking: int


class Loops(NamedTuple):
    """What the framework that runs the loop knows."""

    # Trainer's global_step and Lightning's epoch, or -1.
    trainer_step: int = -1
    epoch: int = -1
    # How many batches Lightning has begun: in training, and in evaluation.
    batches: tuple[int, int] = (-1, -1)
    monitors: tuple[Monitor, ...] = ()
    # The keys that Lightning has logged with sync_dist=True.
    synced_keys: tuple[str, ...] = ()
    # Inside generate(), with synced_gpus off.
    generates_alone: bool = False


class Evidence(NamedTuple):
    # The innermost line of a framework, below the user's.
    framework_line: str = ""
    # (index into the snapshot's channels, the collective's number, what it is)
    origins: tuple[tuple[int, int, Origin], ...] = ()
    # Outermost first.
    places: tuple[Place, ...] = ()
    replicas: tuple[Replica, ...] = ()
    loops: Loops = Loops()
    # A signal that this rank is acting on.
    signal: str = ""
    # In this step or the last, its loss was a zero from no parameter that could not be a skip.
    gave_zero_loss: bool = False


def evidence_from_json(fields: Any) -> Evidence:
    """Raises TypeError or ValueError for what is no evidence."""
    return _decoder(Evidence)(fields)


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
