"""A diagnostic that fails must not stop training, and must not go unnoticed in our tests."""

from __future__ import annotations

import contextlib
import logging
import os
import traceback
from collections.abc import Iterator

# Our tests name a file here, and fail if any process of theirs has written to it.
SWALLOWED_ERRORS_VARIABLE = "_SAFESTEP_SWALLOWED_ERRORS"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Swallow an error of the block. Never put a collective in it: a rank would miss it."""
    try:
        yield
    except Exception:
        note_swallowed_error()


def note_swallowed_error() -> None:
    """Call it while handling an error that only a bug of ours explains."""
    logging.getLogger("safestep").debug("safestep: a diagnostic failed", exc_info=True)
    if path := os.environ.get(SWALLOWED_ERRORS_VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            traceback.print_exc(file=file)
