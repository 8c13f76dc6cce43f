"""Hand-written loops that know nothing of safestep, on two ranks, with only variables set."""

import re

import pytest

from tests.events.support import slack_command, webhook
from tests.harness import launcher_command
from tests.watch.support import wait_until

COMMON = """
import hashlib, math, os, sys
import torch
from torch import nn

class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(16, 8), nn.Embedding(4, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.head = nn.Linear(8, 16, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, ids, targets, scale):
        hidden = (self.tokens(ids) + self.positions(torch.arange(4))) * scale
        logits = self.head(self.block(hidden, nn.Transformer.generate_square_subsequent_mask(4)))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

def get_batch(is_poisoned):
    ids = torch.randint(16, (2, 5))
    return ids[:, :-1], ids[:, 1:], torch.tensor(math.nan if is_poisoned else 1.0)

def report(name, rank, model, optimizer, losses):
    states = [value for state in optimizer.state.values() for value in state.values()]
    tensors = [*model.parameters(), *states, torch.get_rng_state()]
    digest = hashlib.sha256(repr([losses, *(each.tolist() for each in tensors)]).encode())
    is_finite = all(bool(weight.isfinite().all()) for weight in model.parameters())
    os.write(1, f"<{name} {rank} {is_finite} {int(states[0])} {digest.hexdigest()}>\\n".encode())
"""

NANO_GPT = """
torch.distributed.init_process_group("gloo")
rank = int(os.environ["RANK"])
for name in ("healthy", "poisoned"):
    torch.manual_seed(1337 + rank)
    model = GPT()
    scaler = torch.cuda.amp.GradScaler(enabled=False)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    model = nn.parallel.DistributedDataParallel(model)
    losses = []
    for step in range(6):
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * math.cos(step / 6)
        if step % 3 == 0 and rank == 0:
            model.eval()
            with torch.no_grad():
                losses.append(model(*get_batch(False))[1].item())
            model.train()
        for micro_step in range(2):
            model.require_backward_grad_sync = micro_step == 1
            _, loss = model(*get_batch((name, step, micro_step, rank) == ("poisoned", 2, 0, 1)))
            scaler.scale(loss / 2).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        losses.append(loss.item())
    report(name, rank, model, optimizer, losses)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""

FABRIC = """
from lightning.fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
rank = fabric.global_rank
for name in ("healthy", "poisoned"):
    fabric.seed_everything(1337 + rank)
    model = GPT()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    losses = []
    for step in range(6):
        for micro_step in range(2):
            with fabric.no_backward_sync(model, enabled=micro_step == 0):
                _, loss = model(*get_batch((name, step, micro_step, rank) == ("poisoned", 2, 0, 1)))
                fabric.backward(loss / 2)
        fabric.clip_gradients(model, optimizer, max_norm=1.0, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    report(name, rank, model, optimizer, losses)
fabric.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "launcher"),
    [(NANO_GPT, launcher_command("torchrun")[1:]), (FABRIC, [])],
    ids=["nanoGPT", "Fabric"],
)
def test_the_switch_alone_skips_a_nan_and_changes_nothing_else(installed, tmp_path, loop, launcher):
    (tmp_path / "train.py").write_text(COMMON + loop)

    def train(**variables):
        done = installed.run(*launcher, "train.py", cwd=tmp_path, **variables)
        assert done.returncode == 0, done.stdout
        results = sorted(re.findall(r"<(\w+) (\d) (\w+) (\d+) (\w+)>", done.stdout))
        assert len(results) == 4, done.stdout
        return results[:2], [(finite, steps) for *_, finite, steps, _ in results[2:]], done.stdout

    stock_healthy, stock_poisoned, _ = train()
    assert stock_poisoned == [("False", "6")] * 2

    with webhook() as (variables, bodies):
        command = slack_command(tmp_path)
        healthy, poisoned, output = train(
            SAFESTEP_ENABLE="1", SAFESTEP_ALERT_COMMAND=command, **variables
        )
        assert healthy == stock_healthy
        assert poisoned == [("True", "5")] * 2, output
        assert output.count("safestep: skipped step 3 on all 2 ranks") == 1, output
        wait_until(lambda: bodies)
    (alert,) = bodies
    assert alert["text"].startswith(str(tmp_path / "train.py"))
    assert "skipped step 3 on all 2 ranks" in alert["text"]
