"""What safestep adds to a healthy step, beside the alternatives. See docs/benchmarks.md."""

import argparse
import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a GPU must not spoil a later fork

from benchmarks import fixed_cost, growth, health_cost, one_job, separate_jobs, workloads
from tests.harness.devices import DEVICE

USUAL_CASES = [f"{front}:small" for front in workloads.WORKLOADS]
USUAL_PARTS = ["front-ends", "fixed", "shapes"]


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
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = DEVICE
    cases = [case.split(":") for case in arguments.cases]
    if "front-ends" in arguments.parts:
        one_job.report(cases, DEVICE, arguments.effort, arguments.busy)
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
