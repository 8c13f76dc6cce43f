"""Telling the user's code from the libraries' in a stack."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SAFESTEP = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Frameworks may be installed from a checkout, and the user's own package from a wheel.
_INSTALLED = re.compile(r"/(site|dist)-packages/|/src/(transformers|accelerate|lightning)/")
_PLUMBING = re.compile(
    r"^<frozen|/torch/(_\w+|autograd|cuda|distributed|nn|optim|overrides|utils)\b"
    r"|/deepspeed/(runtime|comm|utils)/|/wrapt/|/typing_extensions.py"
)
# These pass on a collective that their caller asked for.
_CARRIER_FILES = re.compile(
    r"^<frozen|/wrapt/|/typing_extensions.py|/torch/(_\w+|autograd|overrides|utils)\b|/torch/nn/modules/module.py"
    r"|/torch/distributed/(distributed_c10d|c10d_logger|_functional_collectives|nn/functional)"
    r"|/deepspeed/(comm|utils)/|/accelerate/(state|optimizer|utils/(operations|deepspeed)).py"
    r"|/(lightning\w*|pytorch_lightning)/(\w+/)?(strategies|utilities|plugins)/"
)
_CARRIER_FUNCTIONS = re.compile(
    r"(all_|distributed_)?(gather|reduce|broadcast|concat)(_for_metrics)?|barrier"
    r"|backward|wait_for_everyone|pad_across_processes|wrapp(er|ed\w*)|<(genexpr|\w+comp)>"
)
_PACKAGES = {
    "torch": "torch",
    "deepspeed": "DeepSpeed",
    "transformers": "Transformers",
    "accelerate": "Accelerate",
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "lightning_fabric": "Lightning",
}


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
    candidates = [line for line in stack if not is_plumbing(line.file)]
    own = [line for line in candidates if is_script(line.file)]
    for line in (own or candidates or stack)[:1]:
        return _short(line)
    return ""


def is_script(file: str) -> bool:
    """Whether it is the user's own code, as far as its place on the disk tells."""
    return not is_plumbing(file) and (file.startswith(_SAFESTEP) or not _installed(file))


def framework_line(stack: Sequence[Line], or_plumbing: bool = False) -> str:
    """The innermost line that says what a library, called by the user's code, is doing."""
    telling = [line for line in below_script(stack) if not only_carries(line)]
    # Of torch's and DeepSpeed's frames, the one that was called from outside says the most.
    outermost = telling[-1:] if or_plumbing else []
    for line in [each for each in telling if not is_plumbing(each.file)] + outermost:
        return f"{package_of(line.file)}: {_short(line)}"
    return ""


def below_script(stack: Sequence[Line]) -> list[Line]:
    """The frames of the libraries that the user's innermost line has called."""
    return list(itertools.takewhile(lambda line: not is_script(line.file), stack))


def only_carries(line: Line) -> bool:
    """Whether a library's frame says nothing about the purpose of a collective below it."""
    return (
        in_safestep(line.file)
        or _in_standard_library(line.file)
        or bool(_CARRIER_FILES.search(line.file) or _CARRIER_FUNCTIONS.fullmatch(line.function))
    )


def package_of(file: str) -> str:
    package = re.split(r"/(?:site-packages|dist-packages|src)/", file)[-1].partition("/")[0]
    known = (name for folder, name in _PACKAGES.items() if f"/{folder}/" in file)
    return _PACKAGES.get(package, package.removesuffix(".py")) or next(known, "a library")


def _short(line: Line) -> str:
    return str(line._replace(file=os.path.basename(line.file)))


def without_bootstrap(stack: Sequence[Line]) -> list[Line]:
    """Drop the outermost frames, of runpy or multiprocessing, that only start the script."""
    kept = list(stack)
    while len(kept) > 1 and (is_plumbing(kept[-1].file) or kept[-1].file == "<string>"):
        kept.pop()
    return kept if not is_plumbing(kept[-1].file) else list(stack)


def _installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


def is_plumbing(file: str) -> bool:
    return in_safestep(file) or _in_standard_library(file) or bool(_PLUMBING.search(file))


def _in_standard_library(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not _installed(file)
