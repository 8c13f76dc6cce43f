"""``emit(Event(...))``: passes an event to the log, the incident file and the alerts."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from safestep import job
from safestep.diagnostics import quietly
from safestep.events import incidents, log, notices, progress
from safestep.events.alerts.hooks import alert
from safestep.events.notices import RULES, Once, Rule
from safestep.runtime import job_options, runtime

_NO_RULE = Rule()


class Show(enum.Enum):
    """Where an event's message is shown."""

    WARNING = enum.auto()
    INFO = enum.auto()
    # Straight to file descriptor 2. For a process that is stuck or dying: it takes no lock.
    STDERR = enum.auto()
    # For an incident whose message reaches the user in another way, as an error's text does.
    NOWHERE = enum.auto()


@dataclass(frozen=True)
class Event:
    """Something to tell the user. It is shown with ``safestep:`` before it.

    Attributes:
        name: One of ``notices.RULES``, which says how often it is told and by which rank.
            ``Policy.silence`` takes the name, and then leaves out the incident too.
        once: For an event without a name. ``True`` tells each message once in this process, and
            a text tells only the first event that has this text.
        incident: The fields for the incident file and the alerts, with ``kind`` and ``cause``.
            ``step``, ``ranks`` and ``world_size`` are this rank's unless they are given. Emit it
            on one rank. After a hang, or an ``action`` of ``"raise"``, ``emit`` waits some
            seconds for the alerts.
        log_dir: Where the incident goes, if not to the job's folder.
    """

    message: str
    name: str | None = None
    _: KW_ONLY
    once: bool | str = False
    show: Show = Show.WARNING
    incident: Mapping[str, Any] | None = None
    log_dir: str | None = None


def emit(event: Event) -> bool:
    """Returns False for a repeat that was left out. A silenced event still counts as told."""
    rule = _NO_RULE if event.name is None else RULES[event.name]
    key = _key_of(event, rule)
    if key is not None and not runtime[log.Told].is_new(key):
        return False
    if event.name in (notices.GUARDING, notices.UNGUARDED, notices.PART_OFF):
        progress.note_notice(event.name, event.message.removeprefix("safestep: "))
    if (rule.on_rank_0 and job.rank() != 0) or (event.name and is_silenced(event.name)):
        return True

    text = event.message.removeprefix("safestep: ")
    text = f"{text} [{event.name}]" if rule.shows_name else text
    if event.show is Show.WARNING:
        log.warn(text)
    elif event.show is Show.INFO:
        log.inform(text)
    elif event.show is Show.STDERR:
        log.write_to_stderr(text)

    if event.incident is not None:
        log_dir = event.log_dir or job_options().log_dir
        incident, folder = incidents.append(log_dir, {"message": event.message, **event.incident})
        with quietly():
            progress.note_incident(incident)
            alert(incident, folder)
    return True


def is_silenced(name: str) -> bool:
    return name in job_options().silence


def is_due(name: str) -> bool:
    """Whether it is still worth looking for a notice that is told once."""
    return name not in runtime[log.Told] and not is_silenced(name)


def _key_of(event: Event, rule: Rule) -> str | None:
    if rule.once is Once.FOR_THE_NAME:
        return event.name
    if rule.once is Once.FOR_EACH_MESSAGE or event.once is True:
        return event.message
    return event.once or None
