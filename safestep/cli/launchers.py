"""What ``safestep run`` does for a target that only starts the ranks, such as torchrun."""

from __future__ import annotations

import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from safestep import autostart, exits
from safestep.events import Event, emit
from safestep.patches import Patch
from safestep.runtime import job_options, runtime

_THROUGH_SAFESTEP = ["-m", "safestep", "run"]


class _Torchrun:
    def __init__(self) -> None:
        # torchrun's PContext of this host's ranks, since their last restart.
        self.ranks: Any = None
        # The error that its agent ended with.
        self.error: BaseException | None = None


def pass_on_exit_code(run_target: Callable[[], None]) -> None:
    """Launchers exit with 1 for any code of their ranks, so a scheduler cannot tell a stop."""
    try:
        run_target()
    except BaseException as error:
        code = _exit_code_behind(exits.fatal_error(error))
        if code is None:
            raise
        # A scheduler may end this task as soon as another host's has exited.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if code != job_options().stop_exit_code and not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(code) from None


def _exit_code_behind(error: BaseException | None) -> int | None:
    """The code that all ranks of this host exited with, if that is what ends the launcher."""
    if isinstance(error, subprocess.CalledProcessError):  # `accelerate launch` with one process
        return error.returncode if error.returncode == job_options().stop_exit_code else None
    torchrun = runtime[_Torchrun]
    if error is None or error is not torchrun.error:
        return None
    handlers = getattr(torchrun.ranks, "subprocess_handlers", {}).values()
    codes = {handler.proc.poll() if hasattr(handler, "proc") else None for handler in handlers}
    code = codes.pop() if len(codes) == 1 else None
    return code if code is not None and code > 1 else None


def _launch_ranks(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not autostart.is_installed():
        message = (
            f"the ranks that torchrun starts will not be guarded, since {autostart.PTH_FILE} is "
            "not in site-packages. Install safestep with pip, or use: torchrun -m safestep run"
        )
        emit(Event(message, once=True))
    torchrun = runtime[_Torchrun]
    torchrun.ranks = None
    try:
        return wrapped(*args, **kwargs)
    except BaseException as error:
        torchrun.error = error
        raise


def _start_ranks(wrapped: Any, ranks: Any, args: Any, kwargs: Any) -> Any:
    runtime[_Torchrun].ranks = ranks
    return wrapped(*args, **kwargs)


def _rerun_command(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    command = result[0] if isinstance(result, tuple) else result  # Hydra's comes with a folder
    # Lightning's Trainer imports these functions from Fabric, patched or not yet.
    if command[1:4] != _THROUGH_SAFESTEP:
        command[1:1] = _THROUGH_SAFESTEP
    return result


# A script that calls patch_all() itself needs none of these: it does so again when it is rerun.
_RERUN_PATCHES = tuple(
    Patch(
        f"{namespace}.strategies.launchers.subprocess_script",
        function,
        _rerun_command,
        "Lightning starts the other ranks by running the script again.",
        # Without the switch, the other ranks would run unguarded, and this one must too.
        optional=autostart.is_installed(),
    )
    for namespace in (
        "lightning.pytorch",
        "lightning.fabric",
        "pytorch_lightning",
        "lightning_fabric",
    )
    for function in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd")
)
PATCHES = (
    *_RERUN_PATCHES,
    Patch(
        "torch.distributed.launcher.api",
        "launch_agent",
        _launch_ranks,
        "Says so if SAFESTEP_ENABLE cannot reach the ranks, and notes how it ends.",
        optional=True,
    ),
    Patch(
        "torch.distributed.elastic.multiprocessing.api",
        "PContext.start",
        _start_ranks,
        "To read the ranks' exit codes.",
        optional=True,
    ),
)
