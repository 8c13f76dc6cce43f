"""Runs test code on real ranks, with a deadline, on loopback."""

from tests.harness.launchers import launch, launcher_command
from tests.harness.ranks import Job, run_job, run_ranks

__all__ = ["Job", "launch", "launcher_command", "run_job", "run_ranks"]
