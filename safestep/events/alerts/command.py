"""Runs ``alert_command`` in a process that outlives the job.

Launchers kill a failed job's process groups and trees within moments, so this file is also run
as a script, which leaves both. It needs the standard library only. The command may hold a secret:
it travels through a pipe, and its output, which may quote it, is discarded.
"""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence


def run_command(
    words: Sequence[str], line: str, limit_s: float, patience_s: float | None = None
) -> str:
    """Returns what went wrong, or an empty text. After ``patience_s`` it runs on unobserved."""
    environment = {**os.environ, "SAFESTEP_ENABLE": "0"}
    environment.pop("SAFESTEP_ALERT_COMMAND", None)
    try:
        with subprocess.Popen(
            [sys.executable, "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        ) as runner:
            assert runner.stdin is not None and runner.stdout is not None
            # A line, since a loader worker that is forked now would keep the pipe from closing.
            runner.stdin.write(json.dumps([list(words), line, limit_s]).encode() + b"\n")
            runner.stdin.flush()
            outcome = select.poll()
            outcome.register(runner.stdout, select.POLLIN)
            if not outcome.poll(1000 * (patience_s or 2 * limit_s)):
                return ""
            return runner.stdout.readline().decode().strip()
    except OSError as error:
        return f"could not be started ({error.strerror})"


def _run(words: list[str], line: str, limit_s: float) -> str:
    try:
        command = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )
    except (OSError, ValueError) as error:
        return f"could not be started ({getattr(error, 'strerror', 'it has a null character')})"
    try:
        command.communicate(f"{line}\n".encode(), limit_s)
    except subprocess.TimeoutExpired:
        os.killpg(command.pid, signal.SIGKILL)
        command.wait()
        return f"was killed after {limit_s:g} s"
    return f"exited with code {command.returncode}" if command.returncode else ""


if __name__ == "__main__":
    request = json.loads(sys.stdin.readline())
    if os.fork() == 0:
        print(_run(*request))
