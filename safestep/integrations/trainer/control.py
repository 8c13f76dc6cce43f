"""One rank's request to stop, save, evaluate or log, and the end of its data, bind all."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sized
from typing import Any

from safestep.comm.roll_call import RollCall
from safestep.comm.voters import Voters
from safestep.events.notices import say_out_of_data, say_unguarded
from safestep.integrations.handle import Handle
from safestep.patches import wrap_method

_REQUESTS = ("training_stop", "epoch_stop", "save", "evaluate", "log")


def share_decisions(trainer: Any, handle: Handle, voters: Voters) -> None:
    """Roll calls cost a collective each, so make them only where ranks can disagree."""
    handler = trainer.callback_handler
    own = [c for c in handler.callbacks if not type(c).__module__.startswith("transformers.")]
    loader = handler.train_dataloader
    is_dispatched = type(loader).__name__ == "DataLoaderDispatcher"  # rank 0 reads for all
    may_run_dry = not is_dispatched and not isinstance(getattr(loader, "dataset", loader), Sized)
    answers = voters.all_gather_json([_events_that_may_ask(trainer, own), may_run_dry])
    if events := {event for events, _ in answers for event in events}:
        requests = _SharedRequests(trainer, handle.roll_call(voters))
        handle.wrap(handler, "on_substep_end", requests.after_micro_batch)
        for event in sorted(events):
            handle.wrap(handler, event, requests.expect_request)
        handle.wrap(trainer, "_maybe_log_save_evaluate", requests.share_around)
    if not any(dry for _, dry in answers):
        return
    if hasattr(trainer, "get_batch_samples"):
        data = _SharedEndOfData(voters, handle.roll_call(voters))
        handle.wrap(trainer, "get_batch_samples", data.get_batch_samples)
    else:
        say_unguarded("before transformers 4.46, a rank that runs out of data ends no epoch")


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


class _SharedRequests:
    """What a callback asks for on one rank, it gets on all of them."""

    def __init__(self, trainer: Any, roll_call: RollCall) -> None:
        self._trainer = trainer
        self._roll_call = roll_call
        self._is_waiting = self._expects_request = False
        self._held_back: set[str] = set()

    def expect_request(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._expects_request = True
        return method(*args, **kwargs)

    def after_micro_batch(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """With no roll call, a stop that was not expected waits for the end of the window."""
        if self._expects_request:
            return self.share_after(method, *args, **kwargs)
        control = method(*args, **kwargs)
        for name in ("should_training_stop", "should_epoch_stop"):
            if getattr(control, name):
                self._held_back.add(name)
                setattr(control, name, False)
        return control

    def share(self) -> bool:
        control, self._expects_request = self._trainer.control, False
        while self._held_back:
            setattr(control, self._held_back.pop(), True)
        asked = self._roll_call.tally(*(getattr(control, f"should_{name}") for name in _REQUESTS))
        for name, count in zip(_REQUESTS, asked, strict=True):
            setattr(control, f"should_{name}", count > 0)
        return any(asked)

    def share_after(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_waiting:  # evaluation logs too, and is shared when it ends
            return method(*args, **kwargs)
        self._is_waiting = True
        try:
            result = method(*args, **kwargs)
        finally:
            self._is_waiting = False
        self.share()
        return result

    def share_around(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Logging, evaluating and saving each call the callbacks, which may ask for more."""
        if not self.share():
            return method(*args, **kwargs)
        handler = self._trainer.callback_handler
        with contextlib.ExitStack() as undo:
            undo.callback(wrap_method(handler, "on_log", self._share_after_training_log))
            undo.callback(wrap_method(self._trainer, "_evaluate", self.share_after))
            result = method(*args, **kwargs)
        self.share()
        return result

    def _share_after_training_log(self, method: Any, *args: Any) -> Any:
        # Only Trainer's own entry is sure to be logged on every rank.
        is_trainers = "loss" in args[-1] and "learning_rate" in args[-1]
        return self.share_after(method, *args) if is_trainers else method(*args)


class _SharedEndOfData:
    """The epoch ends on all ranks where the first of them runs out of data."""

    def __init__(self, voters: Voters, roll_call: RollCall) -> None:
        self._voters = voters
        self._roll_call = roll_call
        self._spent: Iterator[Any] | None = None

    def get_batch_samples(
        self, method: Any, batches: Iterator[Any], wanted: int, *args: Any
    ) -> Any:
        if batches is self._spent:
            return method(iter(()), wanted, *args)
        taken = list(itertools.islice(batches, wanted))
        if self._roll_call.tally(len(taken) < wanted)[0]:
            self._spent = batches
            lengths = self._voters.all_gather_json(len(taken))
            taken = taken[: min(lengths)]
            say_out_of_data([length == len(taken) for length in lengths])
        return method(iter(taken), wanted, *args)
