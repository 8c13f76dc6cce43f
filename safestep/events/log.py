"""The ``safestep`` logger, which goes to stderr if it has no handler. Only for ``events/``."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from safestep.runtime import runtime
from safestep.text import as_message, printable

logger = logging.getLogger("safestep")
# dictConfig and fileConfig disable every logger that they do not name, this one included.
# Somebody who means to disable ours leaves this one alone.
_control = logging.getLogger("safestep.control")


class Told(set[str]):
    """The keys of what this process tells only once, and has told."""

    def is_new(self, key: str) -> bool:
        was_told = key in self
        self.add(key)
        return not was_told


def warn(message: str) -> None:
    _undo_blanket_disabling()
    logger.warning("safestep: %s", as_message(message))


def warn_once(message: str, key: str | None = None) -> None:
    """Warn unless this process has already warned under ``key`` (by default, the message)."""
    if runtime[Told].is_new(key or message):
        warn(message)


def inform(message: str) -> None:
    """Log at INFO. It shows wherever a warning would, unless our logger has a level above INFO."""
    _undo_blanket_disabling()
    is_wanted = logger.isEnabledFor(logging.INFO if logger.level else logging.WARNING)
    if not is_wanted or logger.manager.disable >= logging.INFO:
        return
    record = _record(logging.INFO, message)
    if logger.hasHandlers():
        logger.handle(record)
    elif logger.filter(record):  # Python's handler of last resort takes warnings only
        logging.StreamHandler().handle(record)


def write_to_stderr(message: str) -> None:
    # Not through logging or sys.stderr: a stuck thread may hold their locks, and frameworks
    # silence them on all ranks but the first. One write, so that ranks do not interleave.
    with contextlib.suppress(OSError):
        os.write(2, f"\nsafestep: {printable(message)}\n".encode())


def log_fatal(message: str) -> None:
    """Log at ERROR what is printed on stderr anyway, to the handlers that write elsewhere."""
    _undo_blanket_disabling()
    record = _record(logging.ERROR, message)
    if logger.isEnabledFor(logging.ERROR) and logger.filter(record):
        for handler in handlers_beyond_stderr():
            if handler.level <= logging.ERROR:
                handler.handle(record)


def handlers_beyond_stderr() -> Iterator[logging.Handler]:
    source: logging.Logger | None = logger
    while source is not None:
        yield from (handler for handler in source.handlers if not _writes_to_stderr(handler))
        source = source.parent if source.propagate else None


def _writes_to_stderr(handler: logging.Handler) -> bool:
    rich_console = getattr(handler, "console", None)
    stream = getattr(handler, "stream", None) or getattr(rich_console, "file", None)
    if stream is None:
        return False
    try:
        return stream is sys.stderr or os.path.sameopenfile(stream.fileno(), 2)
    except (AttributeError, OSError, ValueError):  # a stream with no file behind it
        return False


def _record(level: int, message: str) -> logging.LogRecord:
    arguments = (as_message(message),)
    return logger.makeRecord(logger.name, level, __file__, 0, "safestep: %s", arguments, None)


def _undo_blanket_disabling() -> None:
    if _control.disabled:
        _control.disabled = logger.disabled = False
