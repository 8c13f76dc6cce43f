"""What release cbb11ff stored opens whole, and the commands' JSON has lost nothing since."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

from safestep.cli import main
from safestep.step import batches

RELEASED = Path(__file__).parent / "cbb11ff"
RUNS = sorted((RELEASED / "logs").iterdir())


def output(capsys, *words):
    main([str(word) for word in words])
    return capsys.readouterr().out


def with_keys_of(old, new):
    """`new`, without the keys that were added since."""
    if isinstance(old, dict):
        return {key: with_keys_of(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [with_keys_of(*pair) for pair in zip(old, new, strict=True)]
    return new


def lines_of(run):
    logs = run.glob("incidents.jsonl")
    return [json.loads(line) for log in logs for line in log.read_text().splitlines()]


def test_the_report_of_its_logs_says_all_that_its_own_did(capsys):
    old = json.loads((RELEASED / "report.json").read_text())
    new = json.loads(output(capsys, "report", RELEASED / "logs", "--json"))
    assert with_keys_of(old, new) == old
    assert [run["incidents"] for run in new["runs"]] == [lines_of(run) for run in RUNS]
    ends = [(run["end"]["cause"], run["end"]["step"]) for run in new["runs"]]
    causes = ["SIGBUS", None, "index", "hang", "ZeroDivisionError", "exit"]
    assert ends == list(zip(causes, [6, None, 3, 6, 6, 6], strict=True))


def test_the_text_has_every_message_and_batch(capsys):
    for run in RUNS:
        text = output(capsys, "report", run)
        failures = [json.loads(path.read_text()) for path in run.glob("failure-*")]
        for record in [*lines_of(run), *(each for each in failures if not each.get("victim"))]:
            for line in record["message"].removeprefix("safestep: ").splitlines():
                assert line in text
        assert all(path.name in text for path in run.glob("batch-*"))


def read_batch(path):
    with safe_open(path, "pt") as file:
        return file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def test_its_saved_batch_is_what_we_would_save(tmp_path):
    batch = torch.arange(6.0).reshape(3, 2)
    batch[1, 0] = torch.nan
    batches.save(batch, tmp_path / "batch")
    old_metadata, old = read_batch(RUNS[0] / "batch-step2-rank1-1.safetensors")
    new_metadata, new = read_batch(tmp_path / "batch")
    assert old_metadata.items() <= new_metadata.items()
    for tensors in (old, new):
        torch.testing.assert_close(tensors, {"input": batch}, equal_nan=True, rtol=0, atol=0)


def test_the_doctors_json_keeps_its_keys_and_figures(capsys, monkeypatch):
    monkeypatch.chdir(RELEASED)
    old = json.loads(Path("doctor.json").read_text())
    words = ["doctor", "--json", "--deepspeed", "zero3.json", "--model", "model", "--ranks", 8]
    text = output(capsys, *words)
    new = json.loads(text[text.index('{\n  "version"') :])
    assert old.keys() <= new.keys()
    for key in ("version", "setup", "timeouts", "silenced"):
        assert with_keys_of(old[key], new[key]) == old[key]
    # The rest depends on what is installed.
    for key in ("findings", "libraries"):
        by_name = {each["name"]: each for each in new[key]}
        assert all(each.keys() <= by_name[each["name"]].keys() for each in old[key])
    assert new["findings"][0]["measured"] == old["findings"][0]["measured"]
