"""``safestep run SCRIPT ARGS``."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from pathlib import Path

from safestep.errors import SetupError
from safestep.integrations.children import RERUN_PATCHES
from safestep.patching import patch_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, and its arguments"
    )


def main(arguments: argparse.Namespace) -> int:
    script, *script_arguments = arguments.script
    if not os.path.isfile(script):
        raise SetupError(f"safestep: cannot run {script}: there is no such file in {Path.cwd()}.")
    if arguments.local_rank is not None:
        script_arguments.insert(0, f"--local_rank={arguments.local_rank}")
    patch_all()
    for patch in RERUN_PATCHES:
        patch.apply()
    # As under `python SCRIPT`, the script's folder comes first on the path.
    sys.argv = [script, *script_arguments]
    sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")
    return 0
