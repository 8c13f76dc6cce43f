"""Counts safestep's Python calls in one healthy step of a toy model on two DDP ranks.

Run it with `python -m benchmarks.calls`. Counts are steady on a busy machine.
"""

import collections
import sys

import torch
from torch import nn

import safestep
from benchmarks.figures import print_head, print_row
from tests.harness import run_ranks

# After the first update, and between two checkups.
COUNTED_STEP = 12


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)

    def forward(self, ids, labels):
        return {"loss": nn.functional.cross_entropy(self.head(self.table(ids)), labels)}


def plain(rows, step_ended):
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    for batch in torch.utils.data.DataLoader(rows, 4, shuffle=True):
        model(**batch)["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step_ended()


def trainer(rows, step_ended):
    import transformers

    class Scheduler(torch.optim.lr_scheduler.StepLR):
        """A callback of the script's would add a collective on the CPU to each step."""

        def get_lr(self):
            if self.last_epoch:
                step_ended()
            return super().get_lr()

    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        per_device_train_batch_size=4,
        max_steps=COUNTED_STEP + 1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizers = optimizer, Scheduler(optimizer, 100)
    transformers.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers).train()


def in_a_step(front):
    """By file and function. A generator counts each time that it is resumed."""
    calls, steps = collections.Counter(), 0

    def count(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith("safestep"):
            calls[module.removeprefix("safestep."), frame.f_code.co_name] += 1

    def step_ended():
        nonlocal steps
        steps += 1
        sys.setprofile(count if steps == COUNTED_STEP - 1 else None)

    safestep.patch_all()
    torch.manual_seed(torch.distributed.get_rank())
    rows = [{"ids": each, "labels": each} for each in torch.randint(50, (120,))]
    {"plain": plain, "trainer": trainer}[front](rows, step_ended)
    return calls


def report():
    print_head("one healthy step under", "safestep's Python calls")
    for front, name in (("plain", "A plain DDP loop"), ("trainer", "Trainer")):
        print_row(name, str(run_ranks(in_a_step, front)[0].total()))


def main():
    for front in ("plain", "trainer"):
        calls, by_module = run_ranks(in_a_step, front)[0], collections.defaultdict(list)
        print(f"{front}: {calls.total()} calls")
        for (module, name), number in calls.items():
            by_module[module].append(name if number == 1 else f"{name} x{number}")
        for module, names in sorted(by_module.items()):
            print(f"  {module}: {', '.join(names)}")


if __name__ == "__main__":
    from benchmarks.calls import main as importable_main  # the ranks unpickle in_a_step

    importable_main()
