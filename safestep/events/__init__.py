"""What safestep tells. ``emit(Event(...))`` is the one way in."""

from safestep.events.event import Event, Show, emit, is_due, is_silenced

__all__ = ["Event", "Show", "emit", "is_due", "is_silenced"]
