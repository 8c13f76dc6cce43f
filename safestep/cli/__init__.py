"""The ``safestep`` command. Each subcommand is a module of this package."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from safestep import __version__, autostart
from safestep.cli import run
from safestep.errors import PolicyError, SetupError

_COMMANDS = {
    "demo": "show each failure on two CPU ranks, with and without safestep",
    "run": "run a script, a module or a command, unchanged, under patch_all()",
    "doctor": "find what would crash or hang a job, before it starts",
    "status": "list your running and recent jobs",
    "report": "tell how a job ended, what it lost and what to do next",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="safestep", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"safestep {__version__}")
    # The deepspeed launcher puts this before all other arguments.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {name: importlib.import_module(f"safestep.cli.{name}") for name in _COMMANDS}
    for name, summary in _COMMANDS.items():
        commands[name].add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    words, passed_on = _split(list(sys.argv[1:] if argv is None else argv))
    arguments = parser.parse_args(words)
    # The doctor imports the frameworks to look at them as they are, and `run` patches by itself.
    autostart.disarm()
    try:
        if arguments.command != "run":
            return commands[arguments.command].main(arguments)
        start = run.prepare(arguments, passed_on)
    except (PolicyError, SetupError) as error:
        print(error, file=sys.stderr)
        return 2
    start()  # whatever the script raises is its own
    return 0


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our words, and those that ``run`` passes on."""
    start = next((index + 1 for index, word in enumerate(words) if word in _COMMANDS), 0)
    if words[start - 1 : start] != ["run"]:
        return words, []
    ours, passed_on = run.split_words(words[start:])
    return words[:start] + ours, passed_on
