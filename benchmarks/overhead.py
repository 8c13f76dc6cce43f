"""What safestep adds to a healthy step, beside the alternatives. See docs/benchmarks.md."""

import argparse
import os

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a GPU must not spoil a later fork

from benchmarks import fixed_cost, one_job, separate_jobs, workloads
from tests.harness.devices import DEVICE

CASES = [f"{front}:small" for front in workloads.WORKLOADS] + ["trainer:distilgpt2"]
PARTS = ["one-job", "separate-jobs", "fixed"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--effort", type=float, default=1.0, help="0.1 is quick, and noisy")
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = DEVICE
    cases = [case.split(":") for case in arguments.cases]
    if "one-job" in arguments.parts:
        one_job.report(cases, DEVICE, arguments.effort)
    if "separate-jobs" in arguments.parts:
        separate_jobs.report(cases, DEVICE, arguments.effort)
    if "fixed" in arguments.parts:
        fixed_cost.report(DEVICE)


if __name__ == "__main__":
    main()
