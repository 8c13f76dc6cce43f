"""Alerts reach a library that closes in an exit handler of its own, as W&B does."""

import re
import sys

import pytest

from tests.harness import launch

SCRIPT = """
import atexit, os, sys, threading
import torch.distributed as dist
import safestep

safestep.patch_all(max_consecutive_skips=99)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
closed = threading.Event()

@safestep.on_incident
def tell(incident):
    os.write(1, f"{incident['cause']} {'LOST' if closed.is_set() else 'SENT'};".encode())

for _ in range(int(sys.argv[1])):
    safestep.should_skip(True)
atexit.register(closed.set)
atexit.register(dist.destroy_process_group)
if sys.argv[1] == "0":
    raise RuntimeError
"""


@pytest.mark.slow
@pytest.mark.parametrize(("skips", "sent"), [(0, ["RuntimeError"]), (8, ["requested"] * 6)])
def test_the_last_alert_comes_before_later_exit_handlers(tmp_path, skips, sent):
    output = launch([sys.executable, "-c", SCRIPT, skips], tmp_path).stdout
    told = re.findall(r"(\w+) (SENT|LOST);", output)
    assert told == [(cause, "SENT") for cause in sent], output
