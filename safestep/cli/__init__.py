"""The ``safestep`` command. Each subcommand is a module with ``add_arguments`` and ``main``."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from safestep import __version__
from safestep.errors import PolicyError, SetupError

_COMMANDS = {
    "demo": "show each failure on two CPU ranks, with and without safestep",
    "run": "run a training script, unchanged, under patch_all()",
    "doctor": "find what would crash or hang a job, before it starts",
    "report": "tell what happened in past runs, from their log_dir",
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
    arguments = parser.parse_args(argv)
    try:
        return commands[arguments.command].main(arguments)
    except (PolicyError, SetupError) as error:
        print(error, file=sys.stderr)
        return 2
