"""Prints text that came from users' files."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from safestep.text import one_line, printable


def displayable(text: str) -> str:
    """Escape what a terminal would obey, and what its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def show(text: str) -> None:
    _write(f"{displayable(text)}\n")


class Screen:
    """Collects styled lines and tables. Nothing is wrapped or cut, so that paths can be copied."""

    def __init__(self) -> None:
        from rich.console import Console  # `safestep run` does without it

        self._console = Console(markup=False, highlight=False, emoji=False, width=2**16)
        self._console.begin_capture()

    def say(self, text: str = "", style: str | None = None, indent: int = 0) -> None:
        lines = (" " * indent + line for line in displayable(text).split("\n"))
        self._console.print("\n".join(lines), style=style, soft_wrap=True)

    def table(self, rows: Sequence[Sequence[object]], has_heading: bool, indent: int = 0) -> None:
        """Without a heading, the first column has labels."""
        from rich.table import Table

        cells = [["-" if c is None else displayable(one_line(str(c))) for c in row] for row in rows]
        cells = [[" " * indent + first, *rest] for first, *rest in cells]
        table = Table(*cells[0], box=None, pad_edge=False, show_header=has_heading)
        table.columns[0].style = "" if has_heading else "bold"
        for row in cells[has_heading:]:
            table.add_row(*row)
        self._console.print(table)

    def show(self) -> None:
        _write("".join(f"{line.rstrip()}\n" for line in self._console.end_capture().splitlines()))


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:  # `| head` has had enough. Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
