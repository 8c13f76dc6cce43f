"""Makes all ranks follow one rank's request to stop, save, evaluate or log, or its last batch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import signal
from collections.abc import Callable, Iterator, Sized
from typing import Any

from safestep.comm.voters import Voters
from safestep.events import Event, emit
from safestep.events.notices import UNGUARDED
from safestep.integrations.uneven_data import say_out_of_data
from safestep.patches import wrap_method
from safestep.recovery.run import Run
from safestep.recovery.stopping.loader_workers import shield_workers
from safestep.runtime import runtime
from safestep.step.guard import Adapter
from safestep.step.stop_requests import StopRequests

_REQUESTS = ("training_stop", "epoch_stop", "save", "evaluate", "log")
_SIGTERM = signal.SIGTERM.name


def share_decisions(trainer: Any, adapter: Adapter, voters: Voters) -> SharedRequests | None:
    """A collective. Roll calls cost one each, so they are made only where ranks can disagree."""
    handler = trainer.callback_handler
    own = [c for c in handler.callbacks if not type(c).__module__.startswith("transformers.")]
    loader = handler.train_dataloader
    is_dispatched = type(loader).__name__ == "DataLoaderDispatcher"  # rank 0 reads for all
    may_run_dry = not is_dispatched and not isinstance(getattr(loader, "dataset", loader), Sized)
    answers = voters.all_gather_json([_events_that_may_ask(trainer, own), may_run_dry])
    shared = None
    if events := {event for events, _ in answers for event in events}:
        shared = SharedRequests(trainer, adapter, voters, events)
    if any(dry for _, dry in answers):
        if hasattr(trainer, "get_batch_samples"):
            data = _SharedEndOfData(voters.connect_on_cpu(trainer.args.device))
            adapter.wrap(trainer, "get_batch_samples", data.get_batch_samples)
        else:
            message = "before transformers 4.46, a rank that runs out of data ends no epoch."
            emit(Event(message, UNGUARDED))
    return shared


def _events_that_may_ask(trainer: Any, own_callbacks: list[Any]) -> list[str]:
    """Those after which a rank may want to stop in the middle of an accumulation window."""

    def is_own(owner: Any, name: str) -> bool:
        module = getattr(getattr(owner, name, None), "__module__", None) or ""
        return not module.startswith("transformers.")

    if not own_callbacks:
        return []
    # Such a step may log, and so call the callbacks, at any micro-batch.
    has_own_step = any(is_own(type(trainer), name) for name in ("training_step", "compute_loss"))
    events = ("on_step_begin", "on_substep_end")
    heard = [e for e in events if has_own_step or any(is_own(c, e) for c in own_callbacks)]
    return ["on_epoch_begin", *heard]


class SharedRequests:
    """What a callback asks for on one rank, it gets on all of them."""

    def __init__(self, trainer: Any, adapter: Adapter, voters: Voters, events: set[str]) -> None:
        self._trainer = trainer
        self._voters = voters.connect_on_cpu(trainer.args.device)
        # Whether a callback that may ask for a stop has run since the last roll call.
        self.expects_request = False
        self._asks_after_micro_batch = "on_substep_end" in events
        # True while all ranks log, evaluate or save, and no roll call is pending.
        self._is_together = False
        self._held_back: set[str] = set()
        handler = trainer.callback_handler
        adapter.wrap(handler, "on_substep_end", self._after_micro_batch)
        adapter.wrap(handler, "on_log", self._on_log)
        if "on_step_begin" in events:
            adapter.wrap(handler, "on_step_begin", self._step_begins)

    def around_step_end(self, log_save_evaluate: Callable[[], Any]) -> Any:
        """Logging, evaluating and saving each call the callbacks, which may ask for more."""
        if not self._share():
            return log_save_evaluate()
        self._is_together = True
        try:
            result = log_save_evaluate()
        finally:
            self._is_together = False
        self._share()
        return result

    def share_after(self, call: Callable[[], Any]) -> Any:
        """For the log or the evaluation after a step. What is logged within it is shared later."""
        if not self._is_together:
            return call()
        self._is_together = False
        result = call()
        self._is_together = True
        self._share()
        return result

    def _step_begins(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self.expects_request = True
        return method(*args, **kwargs)

    def _after_micro_batch(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """With no roll call, a stop that was not expected waits for the end of the window."""
        control = method(*args, **kwargs)
        if self.expects_request or self._asks_after_micro_batch:
            self._share()
            return control
        for name in ("should_training_stop", "should_epoch_stop"):
            if getattr(control, name):
                self._held_back.add(name)
                setattr(control, name, False)
        return control

    def _on_log(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        logs, call = (
            kwargs.get("logs", args and args[-1]),
            functools.partial(method, *args, **kwargs),
        )
        # Only Trainer's own entry is sure to be logged on every rank.
        is_trainers = isinstance(logs, dict) and "loss" in logs and "learning_rate" in logs
        return self.share_after(call) if is_trainers else call()

    def _share(self) -> bool:
        control, self.expects_request = self._trainer.control, False
        while self._held_back:
            setattr(control, self._held_back.pop(), True)
        asked = self._voters.tally(*(getattr(control, f"should_{name}") for name in _REQUESTS))
        for name, count in zip(_REQUESTS, asked, strict=True):
            setattr(control, f"should_{name}", count > 0)
        return any(asked)


class _SharedEndOfData:
    """The epoch ends on all ranks where the first of them runs out of data."""

    def __init__(self, voters: Voters) -> None:
        self._voters = voters
        self._spent: Iterator[Any] | None = None

    def get_batch_samples(
        self, method: Any, batches: Iterator[Any], wanted: int, *args: Any
    ) -> Any:
        if batches is self._spent:
            return method(iter(()), wanted, *args)
        taken = list(itertools.islice(batches, wanted))
        if self._voters.tally(len(taken) < wanted)[0]:
            self._spent = batches
            lengths = self._voters.all_gather_json(len(taken))
            taken = taken[: min(lengths)]
            say_out_of_data([length == len(taken) for length in lengths])
        return method(iter(taken), wanted, *args)


def jit_callback_of(trainer: Any) -> Any:
    callbacks = trainer.callback_handler.callbacks
    return next((each for each in callbacks if getattr(each, "jit_manager", None)), None)


class SharedJitCheckpoint:
    """Trainer's own save on SIGTERM, ``enable_jit_checkpoint``, at the same step on all ranks.

    Each rank's timer only asks. The save follows the step whose vote carried the request.
    """

    def __init__(self, callback: Any, run: Run, undo: contextlib.ExitStack) -> None:
        self._manager, self._run = callback.jit_manager, run
        runtime[StopRequests].polls.append(self._poll)
        undo.callback(shield_workers([signal.SIGTERM]))
        for event in ("on_step_begin", "on_pre_optimizer_step", "on_epoch_end"):
            undo.callback(wrap_method(callback, event, lambda *_, **__: None))
        undo.callback(wrap_method(callback, "on_step_end", self._step_ends))

    def _poll(self) -> None:
        if self._manager.is_checkpoint_requested:
            runtime[StopRequests].own.add(_SIGTERM)

    def _step_ends(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._poll()
        if self._run.policy.recover or _SIGTERM not in self._run.causes_due():
            return None
        runtime[StopRequests].settle(_SIGTERM)
        self._manager.is_checkpoint_requested = True
        try:
            return method(*args, **kwargs)
        except FileNotFoundError as error:
            # Every rank removes this file, after a look at whether it is still there.
            if not str(error.filename).endswith("checkpoint-is-incomplete.txt"):
                raise
            return None
