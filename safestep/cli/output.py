"""Prints text that came from users' files."""

from __future__ import annotations

import os
import sys

from safestep.text import printable


def displayable(text: str) -> str:
    """Escape what a terminal would obey, and what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def show(text: str) -> None:
    try:
        print(displayable(text), flush=True)
    except BrokenPipeError:  # `| head` has had enough. Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
