"""What safestep adds to a healthy step, beside the alternatives. See docs/benchmarks.md."""

import argparse
import os
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a GPU must not spoil a later fork

from benchmarks import calls, fixed_cost, growth, health_cost, one_job, separate_jobs, workloads
from tests.harness.devices import DEVICE

USUAL_CASES = [f"{front}:small" for front in workloads.WORKLOADS]
USUAL_PARTS = ["calls", "front-ends", "fixed", "shapes"]


def checkout(text):
    path = Path(text).resolve()
    if not (path / "benchmarks" / "one_job.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is no checkout of safestep 0.2.0 or later")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--parts", nargs="+", choices=[*USUAL_PARTS, "separate-jobs", "health"], default=USUAL_PARTS
    )
    add("--cases", nargs="+", choices=[*USUAL_CASES, "trainer:distilgpt2"], default=USUAL_CASES)
    add("--shapes", nargs="+", choices=list(growth.SHAPES), default=list(growth.SHAPES))
    add("--effort", type=float, default=1.0, help="multiplies the number of rounds")
    add("--busy", action="store_true", help="on a busy machine: CPU time in place of wall time")
    add("--against", type=checkout, help="also time the front ends in this checkout of safestep")
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = DEVICE
    cases = [case.split(":") for case in arguments.cases]
    if "calls" in arguments.parts:
        calls.report()
    if "front-ends" in arguments.parts:
        one_job.report(cases, DEVICE, arguments.effort, arguments.busy, arguments.against)
    if "fixed" in arguments.parts:
        fixed_cost.report(DEVICE, arguments.effort, arguments.busy)
    if "shapes" in arguments.parts:
        growth.report(arguments.shapes, arguments.effort)
    if "separate-jobs" in arguments.parts:
        separate_jobs.report(cases, DEVICE, arguments.effort)
    if "health" in arguments.parts:
        health_cost.report(DEVICE)


if __name__ == "__main__":
    main()
