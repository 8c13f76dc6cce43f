"""Whether the script has asked for safestep, or is guarded only by its environment.

The author of a script that runs under ``SAFESTEP_ENABLE`` or ``safestep run``, and never uses a
name of ours, cannot know to catch our errors. docs/running.md lists what this flag decides.
"""

import os

_has_asked = True


def has_asked(*options: str) -> bool:
    """An option that the user has set counts as asking, for that option."""
    return _has_asked or any(os.environ.get(f"SAFESTEP_{o.upper()}", "").strip() for o in options)


def set_asked(value: bool) -> None:
    global _has_asked
    _has_asked = value
