"""How a rank ended, as its last exception shows, and which save it was making."""

from __future__ import annotations

import contextlib
import re
import signal
import sys
from pathlib import Path
from typing import Any, NamedTuple

from safestep import job
from safestep.checkpoints.listing import describe_cut_save
from safestep.errors import SafeStepError
from safestep.events import records
from safestep.exits import chain_of
from safestep.runtime import runtime
from safestep.text import as_message
from safestep.watch.sidecar.client import Sidecar
from safestep.watch.snapshot import CUT_OFF, FAILED, LEFT, TIMED_OUT, Position

_FROM_A_BACKEND = re.compile(r"gloo|nccl", re.IGNORECASE)
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Socket closed|remote process exited"
)
_TIMEOUT = re.compile(r"Timed out waiting|collective operation timeout")
# When one of this rank's operations times out, gloo fails the others with these words alone.
_TIMEOUT_OF_ANOTHER = "Application timeout caused pair closure"
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid (\d+)\) is killed by signal: ([^.]+)\.")
_SAVE_ATTRIBUTE = "_safestep_saving"


class Ending(NamedTuple):
    kind: str
    error: BaseException | None = None
    # safestep's own errors explain themselves, and Ctrl-C needs no explaining.
    expected: bool = True
    # The pid and the signal, if it began with the death of a data-loader worker.
    worker: dict[str, int] | None = None

    @property
    def cause(self) -> str:
        return type(self.error).__name__ if self.kind == FAILED else ""


def current_ending() -> Ending:
    """Judged by the exception in flight or, at exit, by the one that Python last printed."""
    return _ending_of(sys.exc_info()[1])


def ending_at_destroy(handled: BaseException | None) -> Ending:
    """``handled``: the exception in flight on the thread that destroys the world group."""
    return Ending(LEFT) if isinstance(handled, StopIteration) else _ending_of(handled)


def _ending_of(handled: BaseException | None) -> Ending:
    interactive = hasattr(sys, "ps1")
    last = handled or (None if interactive else getattr(sys, "last_value", None))
    errors = [error for error in chain_of(last) if not isinstance(error, SystemExit)]
    if not errors or (isinstance(last, SystemExit) and not last.code):
        return Ending(LEFT, last)
    if any(isinstance(error, SafeStepError | KeyboardInterrupt) for error in errors):
        return Ending(FAILED, errors[0])
    for error in reversed(errors):
        text = str(error) if isinstance(error, RuntimeError) else ""
        if worker := _DEAD_WORKER.search(text):
            numbers = [each for each in signal.Signals if signal.strsignal(each) == worker[2]]
            details = {"pid": int(worker[1]), "signal": numbers[0]} if numbers else None
            return Ending(FAILED, errors[0], False, details)
        if _TIMEOUT_OF_ANOTHER in text or (_FROM_A_BACKEND.search(text) and _TIMEOUT.search(text)):
            return Ending(TIMED_OUT, error, False)
        if _FROM_A_BACKEND.search(text) and _LOST_PEER.search(text):
            return Ending(CUT_OFF, error, False)
    return Ending(FAILED, errors[0], False)


def failure_record(
    ending: Ending, position: Position, rank: int, world_size: int
) -> dict[str, Any]:
    """Holds the error's type but not its text, which may quote a batch or a secret."""
    identity = job.identity()
    step, phase, host = runtime.status.step, runtime.status.phase, identity["host"]
    what = {CUT_OFF: "lost its connection to a peer", TIMED_OUT: "timed out"}.get(
        ending.kind, f"raised {ending.cause}"
    )
    when = records.describe_progress(step, phase)
    message = f"safestep: rank {rank} on {host} {what}{when}, at {position.line}"
    path = next(filter(None, map(_save_ended_by, chain_of(ending.error))), None)
    if path is not None and ending.kind != CUT_OFF:
        message += f"\n  {describe_cut_save(Path(path))}"
    return {
        "rank": rank,
        "world_size": world_size,
        "run": job.run_name(),
        **identity,
        "step": step,
        "phase": phase,
        "error": type(ending.error).__name__,
        "victim": ending.kind == CUT_OFF,
        "stack": position.stack,
        "message": as_message(message),
        **({"saving": path} if path else {}),
    }


def note_save(path: str | None) -> None:
    """Call when a save begins, and with ``None`` when it ends."""
    runtime[Sidecar].tell(saving=path)


def note_error_in_save(error: BaseException, path: str) -> None:
    """The script may yet handle it, so it is reported only if it ends the rank."""
    with contextlib.suppress(AttributeError):  # a frozen dataclass
        setattr(error, _SAVE_ATTRIBUTE, path)


def _save_ended_by(error: BaseException) -> str | None:
    return getattr(error, _SAVE_ATTRIBUTE, None)
