"""What launchers and srun do to a job on two hosts."""

import sys

import pytest

pytestmark = pytest.mark.cluster

LOOP = """
import os, signal, sys, torch, safestep

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
safestep.protect(model, optimizer, policy=safestep.Policy(recover=True))
for step in range(10**6):
    if step == 2 and os.environ["RANK"] == "1":
        if sys.argv[1] == "crash":
            raise KeyError
        os.kill(os.getppid(), signal.SIGTERM)
    model(torch.ones(1)).backward()
    optimizer.step()
    if safestep.should_stop():
        sys.exit(75)
"""


@pytest.mark.parametrize(("end", "code"), [("stop", 75), ("crash", 1)])
def test_each_hosts_torchrun_exits_with_the_code_of_the_job(cluster, tmp_path, end, code):
    """Only one of the two launchers gets a signal, as when one pod is evicted."""
    (tmp_path / "loop.py").write_text(LOOP)
    words = [sys.executable, "-m", "safestep", "run", "-m", "torch.distributed.run", "--nnodes=2"]
    words += ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "loop.py", end]
    launchers = [node.start(*words, cwd=tmp_path) for node in cluster.nodes]
    outputs = [launcher.communicate(timeout=240)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [code, code], "\n".join(outputs)
