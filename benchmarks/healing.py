"""Fine-tunes distilgpt2 on damaged data, with kills in between, with and without safestep.

    python -m benchmarks.healing

It downloads the model. Results are kept in build/healing, and a run that has one is not repeated.
Each run is started again whenever it fails, as a scheduler would do it.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import safestep

STEPS, BATCH_SIZE, LENGTH, SAVE_STEPS, HELD_OUT_ROWS = 320, 4, 16, 20, 128
TRAINED_BLOCKS = 2
# The steps whose rows are damaged. Rows are read in order.
POISONED = range(71, 161)
NOT_FINITE, UNREADABLE, OVERSIZED = (205, 250), (280,), (230, 300)
# One oversized row fits into memory. A batch that is padded to its length does not.
OVERSIZED_LENGTH, MOST_TOKENS = 96, 128
KILLS = {50: signal.SIGKILL, 195: signal.SIGTERM, 270: signal.SIGKILL}
MOST_STARTS_WITHOUT_PROGRESS = 2

HEALING = {
    "on_divergence": "rollback",
    "on_bad_sample": "skip",
    "on_out_of_memory": "split",
    "recover": True,
}
# Whether there are faults, and whether there is safestep.
RUNS = {
    "clean": (False, False),
    "stock": (True, False),
    "healing": (True, True),
    "clean-with-safestep": (False, True),
}


class Model(transformers.GPT2LMHeadModel):
    """A batch of tokens cannot hold a NaN, so each row also has a gain, which is 1."""

    def forward(self, input_ids, gain, labels=None, **kwargs):
        if self.training and input_ids.numel() > MOST_TOKENS:  # stands in for a small GPU
            raise torch.OutOfMemoryError("CUDA out of memory.")
        embedded = self.transformer.wte(input_ids) * gain[:, None, None]
        return super().forward(inputs_embeds=embedded, labels=labels, **kwargs)


class Rows(torch.utils.data.Dataset):
    def __init__(self, tokens: torch.Tensor, vocabulary: int, has_faults: bool) -> None:
        self.tokens, self.vocabulary, self.has_faults = tokens, vocabulary, has_faults

    def __len__(self) -> int:
        return STEPS * BATCH_SIZE

    def __getitem__(self, index: int) -> dict:
        step = index // BATCH_SIZE + 1 if self.has_faults else 0
        is_chosen = index % BATCH_SIZE == 1
        if is_chosen and step in UNREADABLE:
            raise OSError(f"row {index} is corrupt")
        length = OVERSIZED_LENGTH if is_chosen and step in OVERSIZED else LENGTH
        ids = self.tokens[index * LENGTH :][:length]
        if step in POISONED:
            generator = torch.Generator().manual_seed(index)
            ids = torch.randint(self.vocabulary, (LENGTH,), generator=generator)
        return {"input_ids": ids, "gain": torch.nan if is_chosen and step in NOT_FINITE else 1.0}


def collate(rows: list[dict]) -> dict:
    ids = [row["input_ids"] for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
    gain = torch.tensor([row["gain"] for row in rows])
    return {"input_ids": labels.clamp(min=0), "gain": gain, "labels": labels}


class LogAndKill(transformers.TrainerCallback):
    def __init__(self, has_faults: bool) -> None:
        self.kills = KILLS if has_faults else {}

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            with Path("losses.jsonl").open("a") as file:
                print(json.dumps([state.global_step, logs["loss"]]), file=file)

    def on_step_end(self, args, state, control, **_):
        mark = Path(f"killed-at-{state.global_step}")
        if state.global_step in self.kills and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), self.kills[state.global_step])


def read_tokens(model_name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Python's own documentation: the held-out rows, and the tokens to train on."""
    paragraphs = (each for text in topics.values() for each in text.split("\n\n"))
    unique = sorted({" ".join(each.split()) for each in paragraphs})
    random.Random(0).shuffle(unique)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    tokens = torch.tensor(tokenizer("\n".join(unique), verbose=False)["input_ids"])
    held_out = HELD_OUT_ROWS * LENGTH
    return tokens[:held_out].view(-1, LENGTH), tokens[held_out:]


@torch.no_grad()
def loss_on(model: Model, rows: torch.Tensor) -> float:
    model.eval()
    losses = [model(each, torch.ones(len(each)), labels=each).loss for each in rows.split(16)]
    return float(torch.stack(losses).mean())


def train(name: str, model_name: str, folder: Path) -> None:
    """One start of one run, in a process of its own."""
    has_faults, has_safestep = RUNS[name]
    os.chdir(folder)
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    if has_safestep:
        safestep.patch_all(**HEALING)
    held_out, tokens = read_tokens(model_name)
    model = Model.from_pretrained(model_name).requires_grad_(False)
    model.transformer.h[-TRAINED_BLOCKS:].requires_grad_(True)
    result = {"held_out_before": loss_on(model, held_out)} if name == "clean" else {}
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy="sequential",
        learning_rate=2e-4,
        save_steps=SAVE_STEPS,
        save_total_limit=2,
        logging_steps=1,
        logging_nan_inf_filter=False,
        report_to=[],
        disable_tqdm=True,
    )
    rows = Rows(tokens, model.config.vocab_size, has_faults)
    trainer = transformers.Trainer(
        model, arguments, collate, rows, callbacks=[LogAndKill(has_faults)]
    )
    resumes_by_hand = not has_safestep and any(Path("out").glob("checkpoint-*"))
    trainer.train(resume_from_checkpoint=resumes_by_hand or None)
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy())
    result |= {"held_out": loss_on(model, held_out), "weights": digest.hexdigest()}
    Path("end.json").write_text(json.dumps(result))


def read_losses(folder: Path) -> list[list]:
    path = folder / "losses.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(name: str, model_name: str, folder: Path) -> dict:
    if (path := folder / "result.json").exists():
        return json.loads(path.read_text())
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"]
    )
    exit_codes: list[int | None] = []
    furthest = without_progress = 0
    while 0 not in exit_codes and without_progress < MOST_STARTS_WITHOUT_PROGRESS:
        process = context.Process(target=train, args=(name, model_name, folder))
        process.start()
        process.join()
        exit_codes.append(process.exitcode)
        reached = max((step for step, _ in read_losses(folder)), default=0)
        furthest, without_progress = reached, 0 if reached > furthest else without_progress + 1
    shutil.rmtree(folder / "out", ignore_errors=True)
    result = {"exit_codes": exit_codes, "last_step": furthest, "losses": read_losses(folder)}
    if 0 in exit_codes:
        result |= json.loads((folder / "end.json").read_text())
    path.write_text(json.dumps(result))
    return result


def plot(results: dict[str, dict], path: Path) -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(8, 4.6), layout="constrained")
    titles = {"stock": "Without safestep", "healing": "With safestep"}
    for axes, name in zip(figure.subplots(2, sharex=True, sharey=True), titles, strict=True):
        axes.axvspan(POISONED[0], POISONED[-1], color="0.93", label="poisoned data")
        axes.plot(*zip(*results["clean"]["losses"], strict=True), "0.6", lw=0.8, label="clean run")
        kept, undone = sort_out(results[name]["losses"])
        last_step = results[name]["last_step"]
        steps, color = range(1, STEPS + 1), "C3" if name == "stock" else "C0"
        axes.plot(steps, [kept.get(step, torch.nan) for step in steps], color, lw=1, label="loss")
        if name == "healing":
            lost = [torch.nan if step in kept else undone.get(step, torch.nan) for step in steps]
            axes.plot(steps, lost, color, lw=0.8, ls=":", label="rolled back and left out")
        elif not_finite := [step for step, loss in kept.items() if loss != loss]:
            text = f"NaN from step {not_finite[0]}.\nNo start gets past step {last_step}."
            axes.text(not_finite[0], 7, text, color=color, fontsize=9)
        kills = [step for step in KILLS if step <= last_step]
        axes.plot(kills, [2] * len(kills), "kx", ms=5, label="killed")
        axes.set(ylabel="training loss", xlim=(0, STEPS))
        axes.set_title(titles[name], loc="left")
        axes.legend(loc="upper right", ncols=2, fontsize=8, frameon=False)
    axes.set_xlabel("step")
    figure.savefig(path, dpi=100)


def sort_out(losses: list[list]) -> tuple[dict[int, float], dict[int, float]]:
    """The steps that led to the final weights, and those that a resume or a rollback undid."""
    kept: dict[int, float] = {}
    undone: dict[int, float] = {}
    for step, loss in losses:
        undone |= {each: kept.pop(each) for each in list(kept) if each >= step}
        kept[step] = loss
    return kept, undone


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="any GPT-2")
    parser.add_argument("--folder", type=Path, default="build/healing")
    arguments = parser.parse_args()
    results = {}
    for name in arguments.only:
        results[name] = run(name, arguments.model, arguments.folder.resolve() / name)
        print(name, {key: value for key, value in results[name].items() if key != "losses"})
    if results.keys() != RUNS.keys():
        return 0
    plot(results, arguments.folder / "healing.png")
    clean, guarded = results["clean"], results["clean-with-safestep"]
    gap = results["healing"].get("held_out", torch.inf) / clean["held_out"] - 1
    is_identical = all(guarded.get(key) == clean[key] for key in ("weights", "losses"))
    print(
        f"Healing ends {gap:+.1%} from the clean run. Bit-identical with no fault: {is_identical}"
    )
    return 0 if gap < 0.05 and is_identical else 1


if __name__ == "__main__":
    sys.exit(main())
