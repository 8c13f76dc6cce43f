"""What ranks tell each other through the job's store, where a collective would not be safe.

A collective waits for every rank. Here a rank may stay away, so every wait can have an end.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from safestep import job

# Given each rank's value, in the order of the ranks. It must not return None.
Decide = Callable[[list[Any]], Any]

_FIRST_POLL_S = 0.001


def polls(patience_s: float) -> Iterator[None]:
    """Yields at once, and then ever more slowly until the time is up."""
    started = time.monotonic()
    yield
    while (waited_s := time.monotonic() - started) < patience_s:
        time.sleep(min(_FIRST_POLL_S + waited_s / 10, 1.0))
        yield


def has_peers() -> bool:
    """False with one rank, and on torch's "fake" back end, where one process poses as many."""
    return job.world_size() > 1 and sys.modules[job.C10D].get_backend() != "fake"


class Store:
    """The keys of one topic. If the store has ended with its host, they all read as absent."""

    def __init__(self, topic: str) -> None:
        self._prefix = f"safestep/{topic!a}/"

    def set(self, key: object, value: Any = None) -> None:
        with _unless_gone():
            _jobs_store().set(self._key(key), json.dumps(value))

    def has(self, *keys: object) -> bool:
        with _unless_gone():
            return not keys or _jobs_store().check([self._key(key) for key in keys])
        return False

    def get(self, key: object) -> Any:
        """``None`` if it is absent."""
        return (self.get_all([key]) or [None])[0]

    def get_all(self, keys: Iterable[object]) -> list[Any] | None:
        """``None`` unless all are there."""
        names = [self._key(key) for key in keys]
        with _unless_gone():
            if _jobs_store().check(names):
                return [json.loads(value) for value in _jobs_store().multi_get(names)]
        return None

    def append(self, key: object, text: str) -> None:
        """It waits for no answer from the store."""
        with _unless_gone():
            _jobs_store().append(self._key(key), text)

    def appended(self, key: object) -> str:
        with _unless_gone():
            return _jobs_store().get(self._key(key)).decode() if self.has(key) else ""
        return ""

    def agree(
        self, value: Any, decide: Decide, patience_s: float, give_up: Callable[[], bool] = bool
    ) -> Any:
        """What rank 0 decides from all ranks' values. ``None`` if some rank does not ask in time.

        Unlike an :class:`Agreement`, it needs no name that is new and known to all ranks. A store
        can outlive a restart of the job, so the question and each answer carry a random word.
        """
        word = os.urandom(6).hex()
        tries = itertools.takewhile(lambda _: not give_up(), polls(patience_s))
        if job.rank() == 0:
            self.set("question", word)
            keys = [f"{word}/{rank}" for rank in range(1, job.world_size())]
            if not (answers := next(filter(None, (self.get_all(keys) for _ in tries)), None)):
                return None
            words, values = zip(*answers, strict=True)
            decision = decide([value, *values])
            self.set(f"{word}/decision", [words, decision])
            return decision
        answered = None
        for _ in tries:
            asked = self.get("question")
            # Before answering: rank 0 may have gone on to its next question.
            words, decision = (answered and self.get(f"{answered}/decision")) or ((), None)
            if word in words:
                return decision
            if asked is not None and asked != answered:
                self.set(f"{asked}/{job.rank()}", [word, value])
                answered = asked
        return None

    def _key(self, key: object) -> str:
        return f"{self._prefix}{key}"


class Agreement(Store):
    """Ranks join one by one, and the last to join decides. All that ask get the same answer.

    ``topic`` must be new to the store, and the same on all of ``ranks``. Without ``decide``, the
    decision is ``True``: all have joined.
    """

    def __init__(self, topic: str, ranks: Sequence[int], decide: Decide | None = None) -> None:
        super().__init__(topic)
        self._ranks, self._decide = ranks, decide
        # 1 on the first rank to join. 0 until this rank has joined.
        self.place = 0

    def has_begun(self) -> bool:
        return self.has("joined")

    def join(self, value: Any = None) -> bool:
        """Returns whether all have joined. Until then, a rank may call again with a newer value."""
        with _unless_gone():
            if self._decide is not None:
                self.set(job.rank(), value)
            is_joining = not self.place
            joined = _jobs_store().add(self._key("joined"), int(is_joining))
            self.place = self.place or joined
            if is_joining and joined == len(self._ranks):
                decide = self._decide
                self._settle(decide(self.get_all(self._ranks) or []) if decide else True)
            return joined == len(self._ranks)
        return False

    def decision(self, patience_s: float) -> Any:
        """``None`` if the time ran out on any rank before the decision was made."""
        with _unless_gone():
            any(_jobs_store().check([self._key("decision")]) for _ in polls(patience_s))
            return self._settle(None)
        return None

    def delete(self) -> None:
        """Call it on one rank, once no rank can still ask."""
        with _unless_gone():
            for key in ("joined", "decision", *(self._ranks if self._decide else ())):
                _jobs_store().delete_key(self._key(key))

    def _settle(self, decision: Any) -> Any:
        """The first to be stored stands. Not by ``compare_set``, which crashes torch 2.3."""
        self.append("decision", f"{json.dumps(decision)}\n")
        return json.loads(self.appended("decision").partition("\n")[0])


def _unless_gone() -> contextlib.AbstractContextManager[None]:
    """torch raises ``RuntimeError`` for a store that has gone, and ``ValueError`` for a group."""
    return contextlib.suppress(RuntimeError, ValueError)


def _jobs_store() -> Any:
    """A release may lack either way to it."""
    c10d = sys.modules[job.C10D]
    find = getattr(c10d, "_get_default_store", None)
    if find is None and not c10d.is_initialized():
        raise ValueError("there is no world group")
    return (find or c10d.group.WORLD.get_group_store)()
