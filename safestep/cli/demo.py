"""``safestep demo``: each failure on two real ranks, with and without safestep."""

from __future__ import annotations

import argparse
import importlib.util
import os

from safestep.errors import SetupError, require_framework

# Each is a module in safestep.cli.demos. See Scene there.
SCENES = (
    *("nan", "update", "replicas", "token", "timeouts", "lightning", "hang", "sigbus"),
    *("preemption", "rollback"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=f"of {', '.join(SCENES)} (all)")


def main(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from safestep.cli.demos.stage import load_scene, perform

    for name in arguments.scenes:
        if name not in SCENES:
            raise SetupError(f"safestep: there is no demo {name!r}. Use {', '.join(SCENES)}.")
    # The ranks would inherit these: no run would be without safestep, and people would be alerted.
    for variable in ("SAFESTEP_ENABLE", "SAFESTEP_ALERT_COMMAND"):
        os.environ.pop(variable, None)
    console = Console()
    for name in arguments.scenes or SCENES:
        scene = load_scene(name)
        missing = [module for module in scene.NEEDS if not importlib.util.find_spec(module)]
        if missing and arguments.scenes:
            require_framework(missing[0], extra=scene.NEEDS[0], needed_by=f"the {name} demo")
        if missing:
            console.print(Text(f"{scene.TITLE}: left out. It needs safestep[{scene.NEEDS[0]}].\n"))
            continue
        table = Table(
            "without safestep",
            "with safestep",
            title=scene.TITLE,
            title_justify="left",
            expand=True,
        )
        for column, ratio in zip(table.columns, (2, 3), strict=True):
            column.ratio, column.overflow = ratio, "fold"
        with console.status(f"{scene.TITLE}: running on two ranks"):
            table.add_row(
                *(Text(scene.summarize(perform(name, guarded))) for guarded in (False, True))
            )
        console.print(table)
    return 0
