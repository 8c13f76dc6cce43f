"""Listens for signals and the deadline, for a framework's loop or for ``should_stop()``."""

from __future__ import annotations

import os
import sys
import time
from typing import NamedTuple

import psutil

from safestep import job
from safestep.events import Event, emit
from safestep.events.notices import UNGUARDED
from safestep.policy import Policy, is_switched_off
from safestep.recovery.stopping.signals import Listener
from safestep.runtime import job_has_started, log_dir_for, runtime
from safestep.step.stop_requests import DEADLINE, MEMORY, StopRequests

# A request that has waited for so many votes, or batches, is not going to be acted on.
_MOST_VOTES_UNHEARD, _MOST_VOTES_UNASKED, _MOST_BATCHES_UNHEARD = 8, 2, 256
_NO_COMMON_VOTE = "the ranks hold no vote together, and so cannot stop at the same step"

# What is kept for the save, until one has been timed: this share of the time, up to so much.
_SAVE_SHARE, _MOST_FOR_A_SAVE_S = 0.1, 300.0


class Deadline(NamedTuple):
    ends_at: float
    length_s: float
    source: str = "SLURM_JOB_END_TIME"

    def is_near(self, now: float, longest_gap_s: float, longest_save_s: float) -> bool:
        """Whether the next vote might come too late."""
        for_save_s = max(min(_SAVE_SHARE * self.length_s, _MOST_FOR_A_SAVE_S), 2 * longest_save_s)
        return now + 2 * longest_gap_s + for_save_s >= self.ends_at

    def poll(self) -> None:
        requests = runtime[StopRequests]
        if self.is_near(time.time(), requests.longest_gap_s, requests.longest_save_s):
            requests.own.add(DEADLINE)


def deadline_of(seconds: float | None) -> Deadline | None:
    """``seconds`` from the start of this process, else the end of the Slurm job."""
    started_at = psutil.Process().create_time()
    if seconds is not None:
        return Deadline(started_at + seconds, seconds, f"the option deadline={seconds:g}")
    text = os.environ.get("SLURM_JOB_END_TIME", "")
    # The variable stays as it is when a job's limit is raised.
    if text.isdecimal() and int(text) > started_at:
        return Deadline(int(text), int(text) - started_at)
    return None


def describe_deadline(policy: Policy) -> str:
    """For the start-up line of a job with ``recover``."""
    if (deadline := deadline_of(policy.deadline)) is None:
        return "No deadline is known, so only a signal makes it save and stop."
    try:
        when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(deadline.ends_at))
    except (OverflowError, OSError, ValueError):
        when = "far away"
    return f"The deadline is {when}, from {deadline.source}."


class _Active(list["_Stops"]):
    """Votes carry requests for the last of these. One training run may hold another."""

    def after_fork(self) -> None:
        self.clear()

    def close(self) -> None:
        self.clear()
        runtime[Listener].close()
        runtime[StopRequests].clear()


class _Stops:
    def __init__(self, policy: Policy, quorum: int | None, chains: bool) -> None:
        self._policy, self._quorum, self._chains = policy, quorum, chains
        self._polls = [self._poll]
        self._votes_waiting = 0
        self._deadline = deadline_of(policy.deadline) if policy.recover else None
        runtime[_Active].append(self)
        self._take_over()
        if policy.recover and not runtime[Listener].start():
            emit(Event("recover cannot catch signals, as this is not the main thread.", UNGUARDED))

    def close(self) -> None:
        requests = runtime[StopRequests]
        if self not in (active := runtime[_Active]):
            return
        active.remove(self)
        requests.polls = []
        requests.agreed.clear()
        if active:
            active[-1]._take_over()
        elif not self._policy.recover:
            requests.own.clear()
        # After an error, the launcher's SIGTERM must not cut a last save short.
        elif sys.exc_info()[1] is None and not requests.is_exiting:
            runtime[Listener].close()

    def announce(self, message: str, step: int | None, checkpoint: str | None) -> None:
        """Log the stop, and record it as an incident. Call it on one rank."""
        requests = runtime[StopRequests]
        cause = min(requests.agreed)  # a signal before the deadline
        incident = {
            "kind": "stop",
            "cause": cause,
            "step": step,
            "ranks": requests.agreed[cause],
        }
        details = {**incident, "checkpoint": checkpoint}
        emit(Event(f"safestep: {message}", incident=details, log_dir=log_dir_for(self._policy)))

    def _take_over(self) -> None:
        requests = runtime[StopRequests]
        (
            requests.quorum,
            requests.polls,
            requests.last_vote_at,
        ) = self._quorum, self._polls, None
        runtime[Listener].chains = self._chains

    def _poll(self) -> None:
        if self._deadline is not None:
            self._deadline.poll()

    def _give_up(self, why: str) -> None:
        """Leave the signals to whatever would have had them without us."""
        requests = runtime[StopRequests]
        causes = ", ".join(sorted(requests.own))
        emit(Event(f"rank {job.rank()} was asked to stop ({causes}), but {why}."))
        self._deadline = None
        requests.settle(DEADLINE)
        requests.settle(MEMORY)
        runtime[Listener].close()


class FrameworkStops(_Stops):
    """Without ``recover`` it installs no handler, and votes carry what the adapter requests."""

    def __init__(self, policy: Policy, ranks: int) -> None:
        super().__init__(policy, ranks, chains=False)
        self._votes = self._batches_waiting = 0

    def is_unheard(self) -> bool:
        """Call it after each batch. True if this rank's request reaches no vote of all ranks."""
        requests = runtime[StopRequests]
        has_voted, self._votes = (
            requests.votes != self._votes,
            requests.votes,
        )
        if not requests.own.difference(requests.agreed):
            self._votes_waiting = self._batches_waiting = 0
            return False
        self._votes_waiting += has_voted
        self._batches_waiting += 1
        is_unheard = (
            self._votes_waiting > _MOST_VOTES_UNHEARD
            or self._batches_waiting > _MOST_BATCHES_UNHEARD
        )
        if is_unheard and self._policy.recover:
            self._give_up(_NO_COMMON_VOTE)
        return is_unheard


class _HandWrittenLoop(_Stops):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy, quorum=None, chains=True)
        self._has_answered = False

    def answer(self) -> bool:
        requests = runtime[StopRequests]
        if requests.agreed and not self._has_answered:
            self._has_answered = True
            runtime[Listener].stay_until_exit()
            if job.rank() == min(min(ranks) for ranks in requests.agreed.values()):
                step = runtime.status.step
                message = f"{requests.describe()}. should_stop() is True after step {step}."
                self.announce(message, step, None)
        return bool(requests.agreed)

    def _poll(self) -> None:
        requests = runtime[StopRequests]
        super()._poll()
        is_unheard = bool(requests.own) and not requests.agreed
        is_unasked = bool(requests.own - {DEADLINE}) and not (is_unheard or requests.is_asked_for)
        self._votes_waiting = self._votes_waiting + 1 if is_unasked or is_unheard else 0
        if is_unasked and self._votes_waiting > _MOST_VOTES_UNASKED:
            self._give_up("this loop does not call safestep.should_stop(), so nothing is saved")
        elif is_unheard and self._votes_waiting > _MOST_VOTES_UNHEARD:
            self._give_up(f"{_NO_COMMON_VOTE}. Call safestep.protect() on all of them")


def listen_for_loop(policy: Policy) -> None:
    """Call when a guard starts. A framework's run, if there is one, has begun before."""
    if policy.deadline is not None and not policy.recover:
        emit(Event("the deadline has no effect without recover=True.", UNGUARDED))
    if policy.recover and not runtime[_Active]:
        _HandWrittenLoop(policy)


def should_stop() -> bool:
    """Tells a hand-written loop that the job must end, so that all ranks save the same step.

    Call it on every rank, after each optimizer step. It makes no collective, and needs a guard
    with `recover=True`. When it is true, save a checkpoint and exit with the policy's
    `stop_exit_code`, which is 75 by default.

    Returns:
        True on every rank, from the first vote that carried SIGTERM, SIGUSR1 or the deadline.
    """
    runtime[StopRequests].is_asked_for = True
    active = runtime[_Active]
    if active and isinstance(loop := active[-1], _HandWrittenLoop):
        return loop.answer()
    has_trained = runtime.status.phase != "setup" or not job_has_started()
    if not active and has_trained and not is_switched_off():
        message = "should_stop() is always False without a guard that has recover=True."
        emit(Event(message, UNGUARDED))
    return False
