"""Turns SIGTERM and SIGUSR1 into a request to stop, for as long as something will act on it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from typing import Any

from safestep import exits
from safestep.runtime import runtime
from safestep.step.stop_requests import STOP_SIGNALS, StopRequests
from safestep.watch.sidecar.hung_rank import HungRankTimer


class Listener:
    def __init__(self) -> None:
        # Whether the handlers that were there before are called at once, or only after the save.
        self.chains = False
        self._earlier: dict[signal.Signals, Any] = {}
        self._timer: HungRankTimer | None = None
        self._forking = threading.local()

    def start(self) -> bool:
        """Idempotent. False where Python allows no handler, as outside the main thread."""
        if not STOP_SIGNALS or threading.current_thread() is not threading.main_thread():
            return False
        self._timer = self._timer or HungRankTimer(self._holds_back_a_kill)
        for number in STOP_SIGNALS:
            if (earlier := signal.signal(number, self._on_signal)) != self._on_signal:
                self._earlier[number] = signal.SIG_DFL if earlier is None else earlier
        runtime[StopRequests].on_change()
        return True

    def close(self) -> None:
        """Put the earlier handlers back, and give them the signals that nothing has acted on."""
        requests = runtime[StopRequests]
        if self._timer is None or threading.current_thread() is not threading.main_thread():
            return
        earlier = self._restore()
        for number, handler in earlier.items():
            if number.name in requests.own:
                requests.settle(number.name)
                if not (self.chains and callable(handler)):
                    signal.raise_signal(number)

    def had_handler(self, number: signal.Signals) -> bool:
        return callable(self._earlier.get(number))

    def call_earlier_handlers(self) -> None:
        for number, handler in self._earlier.items():
            if number.name in runtime[StopRequests].own and callable(handler):
                handler(number, None)

    def stay_until_exit(self) -> None:
        """The first rank to exit makes the launcher send SIGTERM to those that are about to."""
        requests = runtime[StopRequests]
        requests.is_exiting = True
        requests.on_change()
        exits.at_exit(self._ignore)

    def _holds_back_a_kill(self) -> bool:
        """Whether SIGTERM would end this process at once, but for our handler."""
        is_ours = signal.getsignal(signal.SIGTERM) == self._on_signal
        return is_ours and self._earlier.get(signal.SIGTERM) == signal.SIG_DFL

    def _ignore(self) -> None:
        # Python takes its own handlers down well before the process is gone.
        if threading.current_thread() is threading.main_thread():
            for number in self._earlier:
                signal.signal(number, signal.SIG_IGN)

    def _on_signal(self, number: int, frame: Any) -> None:
        name = signal.Signals(number)
        if self._timer is None:
            # A framework has put this handler back, or kept it in a forked child.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        runtime[StopRequests].own.add(name.name)
        if self.chains and self.had_handler(name):
            self._earlier[name](number, frame)

    def _restore(self) -> dict[signal.Signals, Any]:
        earlier, self._earlier = self._earlier, {}
        for number, handler in earlier.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)
        if self._timer is not None:
            self._timer.close()
            self._timer = None
        return earlier

    def before_fork(self) -> None:
        # Until the child has dropped our handlers, its signals would count as its parent's.
        is_on = self._timer is not None
        self._forking.mask = (
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if is_on else None
        )

    def unblock(self) -> None:
        if (mask := getattr(self._forking, "mask", None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def after_fork(self) -> None:
        """In the child."""
        with contextlib.suppress(OSError):
            self._restore()
        self.unblock()


if STOP_SIGNALS:
    os.register_at_fork(
        before=lambda: runtime[Listener].before_fork(),
        after_in_parent=lambda: runtime[Listener].unblock(),
    )
