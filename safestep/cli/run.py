"""``safestep run``: a script, a module or an installed command, under ``patch_all()``."""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import sysconfig
from collections.abc import Callable

from safestep.cli import launchers
from safestep.cli.main_module import run_module, run_script
from safestep.errors import SetupError
from safestep.policy import Policy, is_switched_off


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="as in python -m")
    parser.add_argument(
        "target",
        metavar="SCRIPT",
        help="a script, a module after -m, or an installed Python command. The rest goes to it",
    )


def split_words(words: list[str]) -> tuple[list[str], list[str]]:
    """The words after ``run``: ours, up to the target, and those that argparse must not touch."""
    for index, word in enumerate(words):
        if word.startswith("-m") and word != "-m":
            return [*words[:index], "-m", word[2:]], words[index + 1 :]
        if not word.startswith("-"):
            return words[: index + 1], words[index + 1 :]
    return words, []


def prepare(arguments: argparse.Namespace, passed_on: list[str]) -> Callable[[], None]:
    """Patch this process, and return what starts the target."""
    target = arguments.target
    if arguments.local_rank is not None:
        passed_on = [f"--local_rank={arguments.local_rank}", *passed_on]
    is_script = not arguments.is_module and _is_script(target)
    if not is_script and not arguments.is_module:
        target = _find_command(target)
    start = functools.partial(run_module if arguments.is_module else run_script, target, passed_on)
    if is_switched_off():
        return start
    from safestep.integrations.patching import patch_everything

    patch_everything(Policy(), asked=False)
    for patch in launchers.PATCHES:
        patch.apply()
    # Many scripts and commands only start a launcher, which starts the ranks.
    os.environ["SAFESTEP_ENABLE"] = "1"
    return functools.partial(launchers.pass_on_exit_code, start)


def _is_script(target: str) -> bool:
    if os.path.isdir(target):
        # A project's folder often has the name of its command.
        return os.path.exists(os.path.join(target, "__main__.py"))
    if os.path.exists(target) and not os.access(target, os.R_OK):
        raise SetupError(f"safestep: cannot run {target}: there is no permission to read it.")
    return os.path.exists(target)


def _find_command(name: str) -> str:
    # This environment comes first, activated or not.
    path = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if path is None:
        missing = "it has no __main__.py" if os.path.isdir(name) else "there is no such file"
        raise SetupError(
            f"safestep: cannot run {name}: {missing} in {os.getcwd()}, and no such command."
        )
    with open(path, "rb") as file:
        # Where Python's path is long, pip starts it through sh, on the second line.
        first, second = file.readline(4096), file.readline(4096)
    if not first.startswith(b"#!") or not (b"python" in first or second.startswith(b"'''exec'")):
        raise SetupError(
            f"safestep: cannot run {name}: {path} is not a Python script. "
            f"Start it as: SAFESTEP_ENABLE=1 {name}"
        )
    return path
