"""Telling the user's code from the libraries' in a stack."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SAFESTEP = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Frameworks may be installed from a checkout, and the user's own package from a wheel.
_INSTALLED = re.compile(r"/(site|dist)-packages/|/src/(transformers|accelerate|lightning)/")
_PLUMBING = re.compile(
    r"^<frozen|/torch/(_\w+|autograd|cuda|distributed|nn|optim|utils)\b"
    r"|/deepspeed/(runtime|comm|utils)/|/wrapt/"
)


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} in {self.function}"


def in_safestep(file: str) -> bool:
    # The demo's scenes stand for a user's script.
    return file.startswith(_SAFESTEP) and not file.startswith(_SAFESTEP + "cli/demos/")


def user_line(stack: Sequence[Line]) -> str:
    """The innermost line of the user's code or, failing that, of anything but the plumbing."""
    candidates = [line for line in stack if not _is_plumbing(line.file)]
    own = [
        line for line in candidates if line.file.startswith(_SAFESTEP) or not _installed(line.file)
    ]
    for line in (own or candidates or stack)[:1]:
        return _short(line)
    return ""


def framework_line(stack: Sequence[Line]) -> str:
    """The innermost line of a library that the user's code has called, but for the plumbing."""
    for line in stack:
        if not _is_plumbing(line.file):
            return _short(line) if _installed(line.file) else ""
    return ""


def _short(line: Line) -> str:
    return str(line._replace(file=os.path.basename(line.file)))


def without_bootstrap(stack: Sequence[Line]) -> list[Line]:
    """Drop the outermost frames, of runpy or multiprocessing, that only start the script."""
    kept = list(stack)
    while len(kept) > 1 and (_is_plumbing(kept[-1].file) or kept[-1].file == "<string>"):
        kept.pop()
    return kept if not _is_plumbing(kept[-1].file) else list(stack)


def _installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


def _is_plumbing(file: str) -> bool:
    return (
        in_safestep(file)
        or (file.startswith(_STANDARD_LIBRARY) and not _installed(file))
        or bool(_PLUMBING.search(file))
    )
