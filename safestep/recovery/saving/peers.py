"""What ranks tell each other about checkpoints, through the job's store.

None of it is a collective. Every wait has an end, since a script may save or look for a
checkpoint on one rank alone.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safestep import job

# How long a rank that has finished its part of a save waits for the others.
PATIENCE_S = 10.0
_POLL_S = 0.02


def own_host() -> range:
    """The ranks that are known to share this rank's host."""
    rank = job.rank()
    size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or ""
    place = os.environ.get("LOCAL_RANK", "")
    if size.isdecimal() and place.isdecimal() and int(place) <= min(rank, int(size) - 1):
        first = rank - int(place)
        return range(first, min(first + int(size), job.world_size()))
    is_loopback = os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")
    # On CPUs Accelerate may set a size of 1, which rank 0 has believed. All must judge alike.
    is_one_host = not size.isdecimal() and (is_loopback or os.environ.get("SLURM_NNODES") == "1")
    return range(job.world_size()) if is_one_host else range(rank, rank + 1)


def announce(event: str) -> None:
    if job.world_size() > 1:
        with contextlib.suppress(RuntimeError):  # the store's host has gone
            _store().set(_key(event, job.rank()), "")


def have_announced(event: str, ranks: Iterable[int]) -> bool:
    keys = [_key(event, rank) for rank in ranks if rank != job.rank()]
    with contextlib.suppress(RuntimeError):
        return not keys or _store().check(keys)
    return False


def announce_saving(has_begun: bool) -> None:
    """That this rank has begun or ended a save. It waits for no answer from the store."""
    if job.world_size() > 1:
        with contextlib.suppress(RuntimeError):
            _store().append(_key("any", "saving"), "+" if has_begun else "-")


def saves_announced() -> tuple[int, int]:
    """How many saves the ranks have begun, and how many of those they have ended."""
    signs, key = b"", _key("any", "saving")
    if job.world_size() > 1:
        with contextlib.suppress(RuntimeError, ValueError):  # the store, or the group, has gone
            signs = _store().get(key) if _store().check([key]) else b""
    return signs.count(b"+"), signs.count(b"-")


def decline(topic: str) -> None:
    """Spare the ranks that would :func:`settle` this their wait for this one."""
    with contextlib.suppress(RuntimeError):
        _store().set(_key(topic, "declined"), "")


def is_declined(topic: str) -> bool:
    with contextlib.suppress(RuntimeError):
        return _store().check([_key(topic, "declined")])
    return False


def settle(topic: str, view: Any, decide: Callable[[list[Any]], Any], patience_s: float) -> Any:
    """What rank 0 decides from all ranks' views, or ``None`` if some rank does not ask in time.

    A store can outlive a restart, so the question and each answer carry a random word.
    """
    store, word = _store(), os.urandom(6).hex()
    # Hosts may know one folder by different names, so all topics share this key.
    question = _key("any", "question")
    tries = itertools.takewhile(lambda _: not is_declined(topic), polls(patience_s))
    with contextlib.suppress(RuntimeError):
        if job.rank() == 0:
            store.set(question, word)
            keys = [_key(word, rank) for rank in range(1, job.world_size())]
            if not any(store.check(keys) for _ in tries):
                return None
            words, views = zip(*map(json.loads, store.multi_get(keys)), strict=True)
            decision = decide([view, *views])
            store.set(_key(word, "ruling"), json.dumps([words, decision]))
            return decision
        answered = None
        for _ in tries:
            asked = store.get(question).decode() if store.check([question]) else None
            # Before answering: rank 0 may have gone on to its next question.
            if answered and store.check([ruling := _key(answered, "ruling")]):
                words, decision = json.loads(store.get(ruling))
                if word in words:
                    return decision
            if asked is not None and asked != answered:
                store.set(_key(asked, job.rank()), json.dumps([word, view]))
                answered = asked
    return None


def polls(patience_s: float) -> Iterator[None]:
    """Yields at once, and then ever more slowly until the time is up."""
    started = time.monotonic()
    yield
    while (waited_s := time.monotonic() - started) < patience_s:
        time.sleep(min(max(_POLL_S, waited_s / 10), 1.0))
        yield


def _store() -> Any:
    return sys.modules[job.C10D]._get_default_store()


def _key(topic: str, part: int | str) -> str:
    return f"safestep/checkpoints/{topic!a}/{part}"
