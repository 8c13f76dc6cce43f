"""A part of safestep that needs some names of a framework, and is either wholly on or off."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from safestep import job
from safestep.errors import SetupError
from safestep.events import Event, emit
from safestep.events.notices import PART_OFF
from safestep.parts.names import first_lack
from safestep.runtime import effective_policy, has_asked, job_options, runtime

ADVICE = "Use a release from safestep's support table (docs/support.md), or update safestep."


@dataclass(eq=False)
class Part:
    """It is checked when the script first uses it, so before any of it has acted."""

    what: str
    # The modules of safestep that it is made of, as prefixes. Their patches act while it is on.
    homes: tuple[str, ...] = ()
    # What it needs, in the notation of names.py.
    names: tuple[str, ...] = ()
    requires: tuple[Part, ...] = ()
    # Limits it to the homes' patches of this package, where they patch several.
    framework: str = ""
    # Options that it serves, with their defaults. Any other value asks for this part.
    options: Mapping[str, object] = field(default_factory=dict)
    # A script that has asked for safestep trains without this part too.
    is_extra: bool = False

    # Called before each check, to learn what other ranks lack.
    before_check: Callable[[], None] | None = None
    # Called if it goes off after it has attached.
    undo: Callable[[], None] | None = None
    lack: str | None = None
    # Set where another message has told of the lack, with better advice than ours.
    is_lack_explained: bool = False
    is_in_use: bool = False
    _was_reported: bool = False
    _pauses: int = 0

    @functools.cached_property
    def is_on(self) -> bool:
        """The result of the last check. For the hot path."""
        return self.check()

    def check(self) -> bool:
        """Whether this part may attach. If not, it warns once, or raises if it was asked for."""
        self.find_lack()
        if self.before_check is not None:
            self.before_check()
        is_on = all(part.check() for part in self.requires) and self.lack is None
        self.is_in_use = True
        if (lack := self._root_lack()) is not None:
            self._report(lack)
        vars(self)["is_on"] = is_on = is_on and not self._pauses
        return is_on

    def find_lack(self, finished: str = "") -> str | None:
        """Silent. Once the part is in use, its answer stays: a later import may be one rank's."""
        runtime[_Checked].add(self)
        if self.lack is None and not self.is_in_use:
            self.lack = first_lack(self.names, finished)
        return self.lack

    def switch_off(self, lack: str) -> None:
        """For a lack that shows in another way. It is reported once the part is in use."""
        runtime[_Checked].add(self)
        if self.lack is None:
            self.lack = lack
            if self.is_in_use:
                self.check()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self.is_on
        self._pauses += 1
        vars(self)["is_on"] = False
        try:
            yield
        finally:
            self._pauses -= 1
            vars(self)["is_on"] = was_on and self._root_lack() is None

    def forget(self) -> None:
        self.lack, self.is_in_use, self._was_reported = None, False, False
        self.is_lack_explained = False
        vars(self).pop("is_on", None)

    def _root_lack(self) -> str | None:
        return next(filter(None, (part._root_lack() for part in self.requires)), self.lack)

    def _report(self, lack: str) -> None:
        policies = effective_policy(), job_options()
        for option, default in self.options.items():
            if any(getattr(policy, option) != default for policy in policies):
                raise SetupError(f"safestep: the option {option} cannot work: {lack}. {ADVICE}")
        if has_asked() and not self.is_extra:
            raise SetupError(f"safestep: cannot guard this run: {lack}. {ADVICE}")
        if self._was_reported:
            return
        self._was_reported = True
        if self.undo is not None and vars(self).get("is_on"):
            self.undo()
        if lack is self.lack and _is_first_rank() and not self.is_lack_explained:
            emit(Event(f"{self.what} is off, as {lack}. {ADVICE}", PART_OFF))


class _Checked(weakref.WeakSet[Part]):
    """The parts that hold a result. It is kept on each part, where the hot path reads it."""

    # Another state's close() may check a part once more.
    outlasts_reset = True

    def close(self) -> None:
        while self:
            self.pop().forget()


def _is_first_rank() -> bool:
    c10d = sys.modules.get(job.C10D)
    if c10d is not None and c10d.is_initialized():
        return c10d.get_rank() == 0
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
