"""What the back ends of torch's process groups are, and what each can do.

A back end is known by the library that its options name and by its count of collectives, never by
its class: torch has had two classes for NCCL. This module does not import torch.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from safestep import job
from safestep.events import Event, emit
from safestep.events.notices import UNKNOWN_BACKEND

GLOO, NCCL = "gloo", "nccl"


@dataclass(frozen=True)
class GroupBackend:
    """What carries one group's collectives on one type of device."""

    group: Any
    device_type: str
    # torch's own object.
    impl: Any
    # GLOO or NCCL. None for a back end that we do not know, on which nothing of ours may act.
    library: str | None

    def count(self) -> int | None:
        """How many operations it has begun, or ``None`` if it does not tell."""
        return _count_of(self.impl)

    def has_failed(self) -> bool:
        """Whether NCCL has recorded an error or a timeout. gloo raises instead."""
        can_tell = self.library == NCCL and hasattr(self.impl, "get_error")
        return can_tell and self.impl.get_error().name != "SUCCESS"

    @property
    def timeout(self) -> timedelta | None:
        return getattr(_options_of(self.impl), "_timeout", None)

    def set_timeout(self, timeout: timedelta) -> bool:
        """Returns whether torch enforces the new value."""
        setter = getattr(self.impl, "set_timeout", None)
        setter = setter or getattr(self.impl, "_set_default_timeout", None)
        if setter is not None:
            setter(timeout)
        # Before torch had ProcessGroup.set_timeout, gloo took the new value and went by the old.
        return setter is not None and (self.library != GLOO or hasattr(self.group, "set_timeout"))

    @property
    def has_abort_hooks(self) -> bool:
        """Whether it calls back when it has failed, before it aborts the process."""
        if self.library != NCCL or not hasattr(self.impl, "register_abort_hook"):
            return False
        # In torch 2.14 both classes have the method, and only the new one implements it.
        return getattr(self.impl, "supports_abort_hooks", not self.records_itself)

    @property
    def records_itself(self) -> bool:
        """Whether it feeds a Flight Recorder. If not, only hooks on its group see its calls."""
        name = self.impl.name()
        listed = getattr(sys.modules[job.C10D], "_FR_SELF_RECORDING_BACKENDS", (GLOO,))
        return name == NCCL or name in listed

    @property
    def is_recorded_by_torchs_hook(self) -> bool:
        hooked = getattr(job.c10d_world(), "pg_flight_recorder_hooks", ())
        return self.group in hooked and not self.records_itself


def all_groups() -> list[Any]:
    """Those that this rank is in."""
    return list(getattr(job.c10d_world(), "pg_map", ()))


def backends_of(group: Any) -> list[GroupBackend]:
    """One for each type of device. A group that is written in Python is its own back end."""
    pairs = zip(group._device_types, job.backends_of(group), strict=True)
    found = [GroupBackend(group, device.type, impl, _library_of(impl)) for device, impl in pairs]
    return found or [GroupBackend(group, "cpu", group, None)]


def known_backends() -> list[GroupBackend]:
    """Those of all groups. One that serves two types of device, as gloo does, comes once."""
    return [
        backend
        for group in all_groups()
        for backend in {each.library: each for each in backends_of(group) if each.library}.values()
    ]


def unknown_backends(groups: list[Any]) -> list[GroupBackend]:
    return [each for group in groups for each in backends_of(group) if each.library is None]


def name_of(group: Any) -> str:
    """The ``backend`` that the group was made with."""
    return str(job.c10d_world().pg_map.get(group, ["?"])[0])


def tell_of_unknown_backends(silence: tuple[str, ...]) -> None:
    """The one notice of what is off. The first rank of such a group gives it."""
    unknown = unknown_backends([group for group in all_groups() if group.rank() == 0])
    if not unknown or UNKNOWN_BACKEND in silence:
        return
    names = ", ".join(sorted({repr(name_of(each.group)) for each in unknown}))
    off = [
        "verdicts on hangs (a hang gets a warning, and stall_limit still ends it)",
        "a new timeout for a group that exists already",
        "a surviving rank's save",
    ]
    if any(each.count() is None for each in unknown):
        off.append("the vote in a hand-written DDP loop without safestep.protect")
    lines = [f"safestep does not know the backend {names}. On its groups, these are off:"]
    emit(Event("\n  - ".join([*lines, *off]), UNKNOWN_BACKEND))


def _library_of(impl: Any) -> str | None:
    if _count_of(impl) is None:
        return None
    library = getattr(_options_of(impl), "backend", None) or impl.name()
    return library if library in (GLOO, NCCL) else None


def _count_of(impl: Any) -> int | None:
    try:
        return impl._get_sequence_number_for_group()
    except (RuntimeError, AttributeError):
        return None


def _options_of(impl: Any) -> Any:
    try:
        return impl.options
    except (RuntimeError, AttributeError):
        return None
