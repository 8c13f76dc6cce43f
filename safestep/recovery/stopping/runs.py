"""From a request to stop to the exit: who listens, and what all ranks do once they have agreed."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from safestep import job, log
from safestep.comm.voters import Voters
from safestep.errors import SafeStepError
from safestep.events import incidents
from safestep.events.notices import say_unguarded
from safestep.patches import on_removal
from safestep.policy import Policy, is_switched_off
from safestep.recovery.saving.save import why_not_saved
from safestep.recovery.stopping.deadline import deadline_of
from safestep.recovery.stopping.signals import listener
from safestep.runtime import job_has_started, log_dir_for, runtime
from safestep.step.stop_requests import DEADLINE, EXIT_CODE, requests
from safestep.text import printable

# A request that has waited for so many votes, or batches, is not going to be acted on.
_MOST_VOTES_UNHEARD, _MOST_VOTES_UNASKED, _MOST_BATCHES_UNHEARD = 8, 2, 256
_NO_COMMON_VOTE = "the ranks hold no vote together, and so cannot stop at the same step"

# Votes carry requests for the last of these. One training run may hold another.
_runs: list[_Run] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_runs.clear)


class _Run:
    def __init__(self, policy: Policy, quorum: int | None, chains: bool) -> None:
        self.policy, self._quorum, self._chains = policy, quorum, chains
        self.polls = [self._poll]
        self._votes_waiting = 0
        self._deadline = deadline_of(policy.deadline) if policy.recover else None
        _runs.append(self)
        self._lead()
        if policy.recover:
            on_removal(_end_all_runs)
            if not listener.start():
                say_unguarded("recover cannot catch signals, as this is not the main thread")

    def close(self) -> None:
        if self not in _runs:
            return
        _runs.remove(self)
        requests.polls = []
        requests.agreed.clear()
        if _runs:
            _runs[-1]._lead()
        elif not self.policy.recover:
            requests.own.clear()
        # After an error, the launcher's SIGTERM must not cut a last save short.
        elif sys.exc_info()[1] is None and not requests.is_exiting:
            listener.stop()

    def _lead(self) -> None:
        requests.quorum, requests.polls, requests.last_vote_at = self._quorum, self.polls, None
        listener.chains = self._chains

    def _poll(self) -> None:
        if self._deadline is not None:
            self._deadline.poll()

    def _give_up(self, why: str) -> None:
        """Leave the signals to whatever would have had them without us."""
        causes = ", ".join(sorted(requests.own))
        log.warn(f"rank {job.rank()} was asked to stop ({causes}), but {why}.")
        self._deadline = None
        requests.settle(DEADLINE)
        listener.stop()

    def _record(self, message: str, step: int | None, checkpoint: str | None) -> None:
        cause = min(requests.agreed)  # a signal before the deadline
        log.warn(message)
        incident = {"kind": "stop", "cause": cause, "step": step, "ranks": requests.agreed[cause]}
        details = {"world_size": job.world_size(), "checkpoint": checkpoint}
        incidents.record(
            log_dir_for(self.policy), {**incident, **details, "message": f"safestep: {message}"}
        )


class FrameworkRun(_Run):
    """One ``train()`` or ``fit()``. Without ``recover`` it only carries what is put in ``own``."""

    def __init__(self, policy: Policy, ranks: int) -> None:
        super().__init__(policy, ranks, chains=False)
        self._votes = self._batches_waiting = 0

    def is_unheard(self) -> bool:
        """Call it after each batch. True if this rank's request reaches no vote of all ranks."""
        has_voted, self._votes = requests.votes != self._votes, requests.votes
        if not requests.own.difference(requests.agreed):
            self._votes_waiting = self._batches_waiting = 0
            return False
        self._votes_waiting += has_voted
        self._batches_waiting += 1
        is_unheard = (
            self._votes_waiting > _MOST_VOTES_UNHEARD
            or self._batches_waiting > _MOST_BATCHES_UNHEARD
        )
        if is_unheard and self.policy.recover:
            self._give_up(_NO_COMMON_VOTE)
        return is_unheard

    def ask_once_more(self, voters: Voters) -> None:
        """After the last vote, a request has nothing left to ride on. Every rank must call this."""
        requests.agree(voters.all_gather_json([job.rank(), sorted(requests.own)]))

    def save_and_exit(
        self,
        save: Callable[[], str | None],
        voters: Voters,
        step: int,
        after_save: Callable[[], None] = lambda: None,
    ) -> NoReturn:
        """Every rank must call this, with ``step`` steps done and no other begun."""
        with requests.saving():
            path = save()
            voters.all_gather_json(None)
            if why := voters.all_gather_json(why_not_saved(path) if voters.is_first else None)[0]:
                raise SafeStepError(
                    printable(
                        f"safestep: {requests.describe()}, but step {step} was not saved to "
                        f"{path}: {why}. Check that the folder can be written and has room."
                    )
                )
            listener.stay_until_exit()
            if voters.is_first:
                who = "All ranks saved" if voters.size > 1 else "Saved"
                message = f"{requests.describe()}. {who} step {step} to {printable(str(path))}."
                self._record(f"{message} Run the same command to go on.", step, path)
            # A launcher ends all ranks as soon as one has exited.
            voters.all_gather_json(None)
        after_save()
        with contextlib.suppress(SystemExit):
            listener.call_earlier_handlers()
        raise SystemExit(EXIT_CODE)


class _HandWrittenLoop(_Run):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy, quorum=None, chains=True)
        self._has_answered = False

    def answer(self) -> bool:
        if requests.agreed and not self._has_answered:
            self._has_answered = True
            listener.stay_until_exit()
            if job.rank() == min(min(ranks) for ranks in requests.agreed.values()):
                step = runtime.status.step
                message = f"{requests.describe()}. should_stop() is True after step {step}."
                self._record(message, step, None)
        return bool(requests.agreed)

    def _poll(self) -> None:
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
        say_unguarded("the deadline has no effect without recover=True")
    if policy.recover and not _runs:
        _HandWrittenLoop(policy)


def _end_all_runs() -> None:
    _runs.clear()
    listener.stop()
    requests.clear()


def should_stop() -> bool:
    """Tells a hand-written loop that the job must end, so that all ranks save the same step.

    Call it on every rank, after each optimizer step. It makes no collective, and needs a guard
    with `recover=True`. When it is true, save a checkpoint and exit with 75.

    Returns:
        True on every rank, from the first vote that carried SIGTERM, SIGUSR1 or the deadline.
    """
    requests.is_asked_for = True
    if _runs and isinstance(run := _runs[-1], _HandWrittenLoop):
        return run.answer()
    has_trained = runtime.status.phase != "setup" or not job_has_started()
    if not _runs and has_trained and not is_switched_off():
        say_unguarded("should_stop() is always False without a guard that has recover=True")
    return False
