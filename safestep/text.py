"""Puts names, lists and sizes into messages."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Control characters but the newline, line separators, bidirectional overrides, and surrogates.
_UNPRINTABLE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape whatever a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Like ``printable``, and escapes newlines too."""
    return printable(text).replace("\n", "\\n")


def list_some(items: Sequence[str], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more or "none"


def describe_bytes(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    if count >= 2**20:
        return f"{count / 2**20:,.0f} MiB"
    return f"{count / 2**10:,.0f} KiB" if count >= 2**10 else f"{count:,.0f} bytes"
