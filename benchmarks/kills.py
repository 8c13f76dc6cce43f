"""A Trainer job under `torchrun --max-restarts`, whose ranks are killed at seeded points."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

RANKS, ACCUMULATION, STEPS_FOR_EACH_KILL, SAVE_STEPS = 2, 2, 10, 25
PHASES = ("loading", "forward", "backward", "before the update", "after the update", "saving")


def plan_kills(count, seed):
    """One in each stretch of steps, so that no two fall on one step."""
    dice, kills = random.Random(seed), []
    for first in range(0, count * STEPS_FOR_EACH_KILL, STEPS_FOR_EACH_KILL):
        steps = range(first + 3, first + STEPS_FOR_EACH_KILL + 1)
        saves = [step for step in steps if step % SAVE_STEPS == 0]
        is_in_a_save = bool(saves) and dice.random() < 0.5
        step = saves[0] if is_in_a_save else dice.choice(steps)
        phase = "saving" if is_in_a_save else dice.choice(PHASES[:-1])
        kills.append([step, phase, dice.randrange(RANKS)])
    return kills


def train(steps, kills):
    """The job: an ordinary script, apart from what kills it and what counts its steps."""
    import torch
    import transformers

    import safestep
    from tests.harness.cpu_shims import load_to_indexed_cpu

    load_to_indexed_cpu()
    rank = int(os.environ["RANK"])

    def reach(phase):
        step = trainer.state.global_step + (phase != "saving")
        if phase == "loading" and rank == 0:
            with open("begun", "a") as file:
                print(step, file=file)
        if [step, phase, rank] in kills and not Path(f"killed-{step}").exists():
            Path(f"killed-{step}").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    class Mortal(safestep.SafeTrainerMixin, transformers.Trainer):
        def get_batch_samples(self, *args):
            reach("loading")
            return super().get_batch_samples(*args)

        def _save_optimizer_and_scheduler(self, folder):
            if ".rescue-" not in folder:
                reach("saving")
            super()._save_optimizer_and_scheduler(folder)

    class Updates(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            reach("before the update")

        def on_optimizer_step(self, *_, **__):
            reach("after the update")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)
            self.first.weight.register_hook(lambda _: reach("backward"))

        def forward(self, features, labels):
            hidden = torch.nn.functional.dropout(self.first(features).relu(), 0.1)
            reach("forward")
            return {"loss": (self.last(hidden).squeeze(-1) - labels).square().mean()}

    torch.manual_seed(0)
    rows = [{"features": row, "labels": row.sum()} for row in torch.randn(296, 8)]
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=steps,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=ACCUMULATION,
        save_steps=SAVE_STEPS,
        save_total_limit=2,
        report_to=[],
        disable_tqdm=True,
    )
    policy = safestep.Policy(recover=True)
    trainer = Mortal(Model(), arguments, train_dataset=rows, callbacks=[Updates()], policy=policy)
    trainer.train()
    if rank == 0:
        weights = [parameter.tolist() for parameter in trainer.model.parameters()]
        Path("weights.json").write_text(json.dumps(weights))


def run(folder, steps, kills):
    from tests.harness import launch, launcher_command

    folder.mkdir()
    command = [*launcher_command("torchrun", RANKS), f"--max-restarts={len(kills)}"]
    # Or a restart can read the addresses that the ranks before it left in the store.
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    job = launch([*command, __file__, json.dumps([steps, kills])], folder, 7200, variables)
    (folder / "output").write_text(job.stdout)
    assert job.returncode == 0, job.stdout[-8000:]
    return (folder / "weights.json").read_text()


def soak(count, seed, folder):
    """Prints its figures, and returns its checks."""
    from safestep.events.run_log import read_runs
    from safestep.watch.restarts import join_restarts

    kills, steps = plan_kills(count, seed), count * STEPS_FOR_EACH_KILL + 5
    started = time.monotonic()
    weights = run(folder / "killed", steps, kills)
    seconds = time.monotonic() - started
    begun = list(map(int, (folder / "killed" / "begun").read_text().split()))
    runs = read_runs(folder / "killed" / "safestep-logs")
    (history,) = join_restarts(runs)
    lost = [attempt.steps_lost for attempt in history.attempts[:-1]]
    resumed = [attempt.resumed_from for attempt in history.attempts[1:]]
    print(f"{count} kills in {steps} steps on {RANKS} ranks, in {seconds:.0f} s")
    for (step, phase, rank), start, told in zip(kills, resumed, lost, strict=False):
        print(f"  rank {rank} in step {step} ({phase}): resumed from {start}, {told} lost")
    print(f"steps that rank 0 began twice: {len(begun) - len(set(begun))}")
    return {
        "each kill is one restart in the report": len(lost) == count,
        "the report has at most one step lost for each": all(each in (0, 1) for each in lost),
        "each restart began at the step of its kill, or the next": all(
            step - start in (0, 1) for (step, _, _), start in zip(kills, resumed, strict=False)
        ),
        "no step was left out": set(begun) >= set(range(1, steps + 1)),
        "the weights equal the unbroken run's": weights == run(folder / "unbroken", steps, []),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="an empty folder for the job's files")
    arguments, _ = parser.parse_known_args()  # `make soak` has one ARGS for two programs
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as scratch:
        checks = soak(arguments.kills, arguments.seed, arguments.keep or Path(scratch))
    for name, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {name}")
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        train(*json.loads(sys.argv[1]))
    else:
        main()
