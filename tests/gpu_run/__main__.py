"""Runs the NCCL tests on the GPUs at hand, and prints their results and what a step costs.

Arguments that are not listed here go to pytest.
"""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec

import tests.conftest  # noqa: F401  # first, since it sets the variables that torch reads

# isort: split
import torch

from tests.harness.devices import ON_STAND_IN
from tests.harness.launchers import ROOT
from tests.harness.ranks import start_fork_server


def parse_arguments(gpus):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    # Each test keeps two ranks busy.
    workers = min(8, os.cpu_count() // 2) if find_spec("xdist") else 1
    parser.add_argument("--workers", type=int, default=workers)
    parser.add_argument(
        "--minutes", type=float, help="start no test after this (3, or 7 with one worker)"
    )
    parser.add_argument(
        "--cost-ranks",
        type=int,
        nargs="*",
        default=[min(2, gpus)],  # ranks that share a GPU mostly wait for their turn
        help="measure costs on so many ranks, or with no number not at all",
    )
    parser.add_argument("--cost-steps", type=int, default=30, help="timed steps in each training")
    return parser.parse_known_args()


def run_tests(arguments, for_pytest):
    is_parallel = arguments.workers > 1
    command = [sys.executable, "-m", "pytest", "-p", "tests.gpu_run.plugin", "-m", "nccl or cuda"]
    command += ["-q", "--tb=short", f"--minutes={arguments.minutes or (3 if is_parallel else 7)}"]
    command += [f"--numprocesses={arguments.workers}"] if is_parallel else []
    return subprocess.run([*command, *for_pytest], cwd=ROOT).returncode


def print_costs(arguments):
    if not find_spec("transformers"):
        return print("No costs: their model needs transformers, which is not installed.")
    from benchmarks import gpu_step

    for ranks in arguments.cost_ranks:
        gpu_step.report(ranks, arguments.cost_steps)


def main():
    gpus = int(os.environ["STAND_IN_GPUS"]) if ON_STAND_IN else torch.cuda.device_count()
    arguments, for_pytest = parse_arguments(gpus)
    if not gpus:
        sys.exit(f"torch {torch.__version__} in {sys.executable} sees no GPU. Set PYTHON.")
    # safestep need not be installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    start_fork_server()  # for the costs. It is ready by the end of the tests
    exit_code = run_tests(arguments, for_pytest)
    if ON_STAND_IN:
        print("\nThis was a rehearsal on the stand-in. Its times say nothing about a GPU.")
    else:
        print(f"\nThis ran on {gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}.")
    print_costs(arguments)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
