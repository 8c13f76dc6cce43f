"""Runs a scene under the watchdog, at a pace that suits tests."""

import dataclasses
import inspect
import json
import os
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import safestep
from safestep.cli.demos.stage import loopback_store
from safestep.runtime import runtime
from tests.harness import run_job

HAS_RECORDER = hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")
needs_recorder = pytest.mark.skipif(not HAS_RECORDER, reason="needs gloo's Flight Recorder")

QUICK = {"tick_s": 0.1, "stall_s": 0.3, "answer_s": 1.0, "confirm_s": 0.2, "warn_s": 60}
IMPATIENT = QUICK | {"warn_s": 0.8}


def set_pace(pace=QUICK):
    runtime.timing = dataclasses.replace(runtime.timing, **pace)


def watch(pace=QUICK, **options):
    set_pace(pace)
    safestep.patch_all(**options)


def _watched(scene, pace, options, *args):
    watch(pace, **options)
    return scene(*args)


def run_watched(scene, *args, cwd, pace=QUICK, options=None, deadline_s=60, **job_options):
    call = (_watched, scene, pace, options or {}, *args)
    job = run_job(*call, cwd=cwd, deadline_s=deadline_s, **job_options)
    assert not job.timed_out, job.output
    return job


def init_with_the_store_on_rank_zero():
    """As under every launcher but torchrun. The harness's store only carries the port."""
    usual = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    rank = int(os.environ["RANK"])
    store = loopback_store() if rank == 0 else dist.TCPStore("127.0.0.1", int(usual.get("port")))
    if rank == 0:
        usual.set("port", str(store.port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)


def place(function, marker):
    """How a report names the line of `function` that ends in `# marker`."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [index for index, line in enumerate(lines) if line.rstrip().endswith(f"# {marker}")]
    return f"{os.path.basename(inspect.getsourcefile(function))}:{first + offset} in "


def reports(output):
    return re.findall(r"^safestep: (?!guarding ).*\n(?:  .*\n)*", output, re.MULTILINE)


def only_report(job):
    found = reports(job.output)
    assert len(found) == 1, job.output
    return found[0]


def row(report, ranks):
    (found,) = [line for line in report.splitlines() if line.startswith(f"  {ranks}  ")]
    return found


def incidents(cwd):
    logs = Path(cwd).glob("safestep-logs/*/incidents.jsonl")
    lines = [line for log in logs for line in log.read_text().splitlines(keepends=True)]
    return [json.loads(line) for line in lines if line.endswith("\n")]


def failures(cwd):
    records = [json.loads(path.read_text()) for path in Path(cwd).glob("safestep-logs/*/failure*")]
    return {record["rank"]: record for record in records}


def wait_until(condition, deadline_s=45):
    deadline = time.monotonic() + deadline_s
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
