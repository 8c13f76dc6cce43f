"""Where this rank is in its training. Warnings, verdicts and crash records all read it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class Status:
    """Written by the guard with plain assignments, and read by the watchdog's thread."""

    step: int | None = None
    phase: str = "setup"
    # When the last vote ended, among whom, and when each phase was first entered after it.
    last_vote: float = 0.0
    last_voters: object = None
    first_entered: dict[str, float] = field(default_factory=dict)
    # Whether any guard of this process has let an update through.
    has_updated: bool = False
    # The last step whose loss was a zero from no parameter, and could not be made a skip.
    zero_loss_step: int | None = None

    def reset(self) -> None:
        """In place, since other threads hold this object."""
        Status.__init__(self)
