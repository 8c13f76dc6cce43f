"""Keeps loader workers alive through a signal that their rank will act on.

Launchers and schedulers signal the whole process group, and torch answers a worker's death by
raising an error wherever the rank is, be it in the middle of a save.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from safestep.patches import on_removal, patch
from safestep.recovery.stopping.stop_requests import STOP_SIGNALS

_shielded_from: list[signal.Signals] = []
_undo_for_the_job: list[Callable[[], None]] = []


def shield_workers_for_the_job() -> None:
    """Idempotent. A script may start its workers before anything listens for signals."""
    if not _undo_for_the_job:
        _undo_for_the_job.append(shield_workers(STOP_SIGNALS))
        on_removal(lambda: _undo_for_the_job.pop()())


def shield_workers(numbers: Iterable[signal.Signals]) -> Callable[[], None]:
    """For workers that are started from now on. Returns the undo."""
    added = list(numbers) if os.name == "posix" else []
    _shielded_from.extend(added)
    _start_workers.apply()

    def undo() -> None:
        while added:
            _shielded_from.remove(added.pop())

    return undo


@patch(
    "torch.utils.data.dataloader",
    "_MultiProcessingDataLoaderIter.__init__",
    "Workers must outlive a signal until their rank has saved.",
    optional=True,
)
def _start_workers(wrapped: Any, iterator: Any, args: Any, kwargs: Any) -> None:
    if not (numbers := set(_shielded_from)) or not args:
        return wrapped(*args, **kwargs)
    loader, given = args[0], args[0].worker_init_fn
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    # A worker inherits the mask, and is safe until it has its handlers. A fork server would
    # pass the mask on to every later process.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else numbers)
    loader.worker_init_fn = functools.partial(_begin_worker, numbers, given)
    try:
        wrapped(*args, **kwargs)
    finally:
        loader.worker_init_fn = given
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for worker in iterator._workers:
        # torch and multiprocessing end a worker that does not leave by itself with SIGTERM.
        worker._popen.terminate = functools.partial(
            _kill, weakref.ref(worker._popen), weakref.ref(iterator)
        )
    return None


def _begin_worker(numbers: set[signal.Signals], given: Any, worker_id: int) -> None:
    for number in numbers:
        # Not SIG_IGN, which the programs that a dataset starts would inherit.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    if given is not None:
        given(worker_id)


def _kill(worker: weakref.ref[Any], owner: weakref.ref[Any]) -> None:
    from torch.utils.data._utils import signal_handling

    iterator = owner()
    if iterator is not None and iterator._worker_pids_set:  # or torch would report the death
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    if (process := worker()) is not None:
        process.kill()
