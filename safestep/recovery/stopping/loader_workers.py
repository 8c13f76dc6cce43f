"""Keeps loader workers alive through a signal that their rank will act on.

Launchers and schedulers signal the whole process group, and torch answers a worker's death by
raising an error wherever the rank is, be it in the middle of a save.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import forkserver, resource_tracker
from typing import Any

from safestep.patches import patch, wrap_method
from safestep.runtime import runtime
from safestep.samples.workers import before_worker_init, start_method_of
from safestep.step.stop_requests import STOP_SIGNALS


class _Shielded(list[signal.Signals]):
    """The signals that new workers ignore, once for each request."""

    is_for_the_job = False


def shield_workers_for_the_job() -> None:
    """Idempotent. A script may start its workers before anything listens for signals."""
    if not runtime[_Shielded].is_for_the_job:
        runtime[_Shielded].is_for_the_job = True
        shield_workers(STOP_SIGNALS)


def shield_workers(numbers: Iterable[signal.Signals]) -> Callable[[], None]:
    """For workers that are started from now on. Returns the undo."""
    shielded, added = runtime[_Shielded], list(numbers) if os.name == "posix" else []
    shielded.extend(added)
    _start_workers.apply()

    def undo() -> None:
        while added:
            shielded.remove(added.pop())

    return undo


@patch(
    "torch.utils.data.dataloader",
    "_MultiProcessingDataLoaderIter.__init__",
    "Workers must outlive a signal until their rank has saved.",
    optional=True,
)
def _start_workers(wrapped: Any, iterator: Any, args: Any, kwargs: Any) -> None:
    if not (numbers := frozenset(runtime[_Shielded])) or not args:
        return wrapped(*args, **kwargs)
    method = start_method_of(args[0])
    with contextlib.ExitStack() as undo:
        # A worker inherits the mask, and is safe until it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if method != "fork":
            # Python unblocks SIGTERM when it starts this helper, which the workers' queues need.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        if method == "forkserver":
            undo.callback(_use_own_fork_server(numbers))
        with before_worker_init(args[0], functools.partial(_begin_worker, numbers, method)):
            wrapped(*args, **kwargs)
    for worker in iterator._workers:
        # torch and multiprocessing end a worker that does not leave by itself with SIGTERM.
        worker._popen.terminate = functools.partial(
            _kill, weakref.ref(worker._popen), weakref.ref(iterator)
        )
    return None


def _use_own_fork_server(numbers: frozenset[signal.Signals]) -> Callable[[], None]:
    """For this thread. Returns the undo.

    Workers end with their fork server, so that must block the signals too. It passes its mask on to
    every process that it starts, and so cannot be the one that the script shares.
    """
    thread, server = threading.get_ident(), _fork_server(os.getpid(), numbers)
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]

    def connect(shared: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return (server.connect_to_new_process if is_ours else shared)(*args, **kwargs)

    return wrap_method(forkserver, "connect_to_new_process", connect)


@functools.cache
def _fork_server(pid: int, numbers: frozenset[signal.Signals]) -> Any:
    """One for each process and mask. It starts at its first use, and ends with its last client."""
    return forkserver.ForkServer()


def _begin_worker(numbers: frozenset[signal.Signals], method: str, _: int) -> None:
    if method == "forkserver":  # torch watches only the worker's parent, which is the server
        threading.Thread(target=_end_with_the_rank, daemon=True).start()
    for number in numbers:
        # Not SIG_IGN, which the programs that a dataset starts would inherit.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _end_with_the_rank() -> None:
    if (rank := multiprocessing.parent_process()) is not None:
        rank.join()
        os._exit(1)


def _kill(worker: weakref.ref[Any], owner: weakref.ref[Any]) -> None:
    from torch.utils.data._utils import signal_handling

    iterator = owner()
    if iterator is not None and iterator._worker_pids_set:  # or torch would report the death
        signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    if (process := worker()) is not None:
        process.kill()
