"""Puts names, lists and sizes into messages."""

from __future__ import annotations

from collections.abc import Sequence

# The later lines of our messages begin so, and cannot be taken for a message of their own.
_NEXT_LINE = "\n  "


def one_line(text: str) -> str:
    """Escape what ``repr`` does for not being printable. This is the rule for all users' text."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def printable(text: str) -> str:
    """Like ``one_line``, for each line."""
    return "\n".join(map(one_line, text.split("\n")))


def as_message(text: str) -> str:
    """Like ``one_line``, but keeps the indented lines. The log applies it to every message."""
    return _NEXT_LINE.join(map(one_line, text.split(_NEXT_LINE)))


def list_some(items: Sequence[str], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more or "none"


def describe_bytes(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:,.1f} GiB"
    if count >= 2**20:
        return f"{count / 2**20:,.0f} MiB"
    return f"{count / 2**10:,.0f} KiB" if count >= 2**10 else f"{count:,.0f} bytes"


def describe_seconds(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s" if seconds >= 0.1 else f"{seconds * 1000:.2g} ms"
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
