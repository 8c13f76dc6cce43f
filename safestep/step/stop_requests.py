"""A rank's reasons to stop, and what the vote has told it of the other ranks'."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator

from safestep import job

# EX_TEMPFAIL: "try again later".
EXIT_CODE = 75
DEADLINE, MEMORY = "deadline", "memory"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1) if os.name == "posix" else ()


class StopRequests:
    """A cause is a signal's name, ``DEADLINE`` or ``MEMORY``. It waits for a vote to carry it."""

    # Signal handlers and the exit go by it, also after unpatch_all().
    outlasts_reset = True

    def __init__(self) -> None:
        self.clear()

    def after_fork(self) -> None:
        self.clear()

    def clear(self) -> None:
        # Signal handlers add to this.
        self.own: set[str] = set()
        # Each cause that a vote has carried, with the ranks that gave it. The same on all voters.
        self.agreed: dict[str, list[int]] = {}
        # Called before each vote, and may add to ``own``. With none, nobody is listening.
        self.polls: list[Callable[[], None]] = []
        # Where a framework saves, only a vote of all of its ranks may carry a request.
        self.quorum: int | None = None
        self.votes = 0
        self.last_vote_at: float | None = None
        # The longest time between two votes, evaluations and saves included.
        self.longest_gap_s = self.longest_save_s = 0.0
        self.saves_under_way = 0
        # Called at each vote, and when a save or the exit begins or ends.
        self.on_change: Callable[[], None] = lambda: None
        # Whether the script has ever called should_stop(), and whether the stop is under way.
        self.is_asked_for = self.is_exiting = False

    def to_carry(self, voters: int | None) -> list[str]:
        """What this rank brings to a vote of so many. ``None``: ranks cannot ask each other."""
        now, self.votes = time.monotonic(), self.votes + 1
        self.longest_gap_s = max(self.longest_gap_s, now - (self.last_vote_at or now))
        self.last_vote_at = now
        for poll in self.polls:
            poll()
        self.on_change()
        is_heard = voters is not None and self.quorum in (None, voters)
        return sorted(self.own.difference(self.agreed)) if is_heard else []

    def agree(self, by_rank: Iterable[tuple[int, list[str]]]) -> None:
        agreed: dict[str, list[int]] = {}
        for rank, causes in by_rank:
            for cause in causes:
                agreed.setdefault(cause, []).append(rank)
        self.agreed |= agreed

    def settle(self, cause: str) -> None:
        """The job has done what this cause asks, and goes on."""
        self.own.discard(cause)
        self.agreed.pop(cause, None)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Around a save, in which a rank shows no progress and is not hung."""
        started_at = time.monotonic()
        self.saves_under_way += 1
        try:
            self.on_change()
            yield
        finally:
            self.saves_under_way -= 1
            self.on_change()
            self.longest_save_s = max(self.longest_save_s, time.monotonic() - started_at)

    def describe(self) -> str:
        """Such as "rank 3 got SIGTERM"."""
        return ", and ".join(
            "the deadline is near"
            if cause == DEADLINE
            else f"host memory is about to run out on {job.describe_ranks(ranks)}"
            if cause == MEMORY
            else f"{job.describe_ranks(ranks)} got {cause}"
            for cause, ranks in sorted(self.agreed.items())
        )
