"""A Trainer script that never mentions safestep, under torchrun, with only variables set."""

import pytest
from safetensors.torch import load_file

from tests.harness import launcher_command
from tests.nccl.test_dead_peers import ACROSS_HOSTS
from tests.unchanged.conftest import installed  # noqa: F401
from tests.watch.support import incidents

pytestmark = pytest.mark.stand_in

SCRIPT = """
import tests.harness.stand_in.kernels
import math, os, signal, sys, time
import torch, transformers

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def forward(self, values):
        step = trainer.state.global_step + 1 if os.environ["RANK"] == "1" else None
        if step == 4:
            torch.cuda.synchronize()
            print(f"struck at {time.time()}", flush=True)
            if sys.argv[1] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            torch.distributed.barrier()
        return {"loss": self.linear(values).square().mean() * (math.nan if step == 2 else 1)}

arguments = transformers.TrainingArguments(
    "out", max_steps=6, per_device_train_batch_size=2, save_strategy="no", report_to=[],
    optim="adamw_torch", disable_tqdm=True,
)
rows = [{"values": torch.randn(4)} for _ in range(32)]
trainer = transformers.Trainer(Model(), arguments, train_dataset=rows)
trainer.train()
"""


@pytest.fixture
def run(installed, tmp_path):  # noqa: F811
    def run(mishap, **variables):
        (tmp_path / "train.py").write_text(SCRIPT)
        words = [*launcher_command("torchrun")[1:], "train.py", mishap]
        done = installed.run(*words, cwd=tmp_path, SAFESTEP_ENABLE="1", **variables)
        assert done.returncode != 0
        assert "skipped step 2 on all 2 ranks" in done.stdout, done.stdout
        return done.stdout

    return run


def test_it_skips_a_nan_step_and_gets_a_verdict_for_a_deadlock(run, tmp_path):
    output = run("deadlock")
    (hang,) = [each for each in incidents(tmp_path) if each["kind"] == "hang"]
    assert hang["cause"] == "mismatch"
    assert "safestep: deadlock at collective" in output
    struck_at = float(output.partition("struck at ")[2].split()[0])
    print(f"the verdict came after {hang['time'] - struck_at:.1f} s")


def test_with_recover_it_saves_after_its_peer_is_killed(run, tmp_path):
    output = run("kill", SAFESTEP_RECOVER="1", **ACROSS_HOSTS)
    assert "rank 0 saved step 3" in output, output
    weights = load_file(tmp_path / "out" / "checkpoint-3" / "model.safetensors")
    assert weights and all(each.isfinite().all() for each in weights.values())
