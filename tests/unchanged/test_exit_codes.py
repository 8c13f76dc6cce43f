"""`safestep run` before a launcher passes on the code that the ranks stopped with."""

import sys

import pytest

from tests.harness import launch, launcher_command

pytestmark = pytest.mark.slow

# Its arguments: "exit" or "signal", and each rank's code.
RANK = """
import os, pathlib, signal, sys, time

rank = int(os.environ.get("RANK", 0))
how, *codes = sys.argv[1:]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path(f"ready-{rank}").touch()
while len(list(pathlib.Path().glob("ready-*"))) < len(codes):
    time.sleep(0.05)
if how == "signal":
    if rank == 0:
        os.kill(os.getppid(), signal.SIGTERM)
    signal.sigwait([signal.SIGTERM])
sys.exit(int(codes[rank]))
"""
# A driver that outlives a stopped job, and then has an error of its own.
DRIVER = """
import sys, torch.distributed.run
try:
    torch.distributed.run.main(sys.argv[1:])
except Exception:
    raise KeyError("the driver's own")
"""


def run(words, folder, *arguments):
    (folder / "rank.py").write_text(RANK)
    return launch([sys.executable, "-m", "safestep", "run", *words, "rank.py", *arguments], folder)


@pytest.mark.parametrize(
    ("launcher", "arguments", "code", "has_summary"),
    [
        ("torchrun", "exit 75 75", 75, False),
        ("torchrun", "signal 75 75", 75, False),
        ("torchrun", "exit 140 140", 140, True),
        ("torchrun", "exit 75 1", 1, True),
        ("accelerate", "signal 75 75", 75, False),
    ],
)
def test_the_launcher_exits_with_the_code_of_all_its_ranks(
    launcher, arguments, code, has_summary, tmp_path
):
    done = run(launcher_command(launcher)[1:], tmp_path, *arguments.split())
    assert (done.returncode, "Traceback" in done.stdout) == (code, has_summary), done.stdout


def test_accelerate_with_one_process(tmp_path):
    done = run(["-m", "accelerate.commands.launch", "--num_processes=1"], tmp_path, "exit", "75")
    assert done.returncode == 75, done.stdout


def test_a_later_error_of_the_script_that_launched_is_not_taken_for_a_stop(tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    done = run(["driver.py", *launcher_command("torchrun")[3:]], tmp_path, "exit", "75", "75")
    assert (done.returncode, "the driver's own" in done.stdout) == (1, True), done.stdout
