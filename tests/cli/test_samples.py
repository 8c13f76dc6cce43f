"""`safestep report --samples`."""

import json

from tests.cli.jobs import output, run, train


def samples(capsys, folder):
    return list(map(json.loads, output(capsys, "report", folder, "--samples").splitlines()))


def test_a_sample_that_spoils_a_step_in_each_epoch_is_printed_once(tmp_path, state, capsys):
    assert run(tmp_path, train, 12, [3]).exit_codes == [0]
    (sample,) = samples(capsys, tmp_path / "safestep-logs")
    assert (sample["dataset_row"], sample["fields"]) == (3, {"path": "clips/3.flac"})
    assert (sample["split"], sample["causes"], sample["count"]) == ("train", ["loss"], 3)
    assert "Leave out 1 bad sample: safestep" in output(
        capsys, "report", tmp_path / "safestep-logs"
    )


def test_what_counts_as_one_sample(tmp_path, capsys):
    def batch(*named):
        return [{"dataset_rows": [0, 1, 2], "samples": [{"row": 0, **each} for each in named]}]

    shard, name = {"file": "shard-0"}, {"id": "a\n\x1b"}
    incidents = [
        {"kind": "step", "losses": batch({"fields": name}, {"fields": {}})},
        {"kind": "step", "batches": batch({"dataset_row": 0, "fields": name})},
        {"kind": "sample", "dataset_row": 0, "fields": {}},
        {"kind": "sample", "dataset_row": 9, "action": "retry"},
        {"kind": "step", "losses": batch(*({"dataset_row": n, "fields": shard} for n in (1, 2)))},
        {"kind": "evaluation", "batches": batch({"dataset_row": 0})},
    ]
    lines = (json.dumps({"version": 1, **each}) for each in incidents)
    (tmp_path / "incidents.jsonl").write_text("\n".join(lines))
    keys = "split", "dataset_row", "fields", "count"
    assert [[each[key] for key in keys] for each in samples(capsys, tmp_path)] == [
        ["train", 0, name, 3],
        ["train", 1, shard, 1],
        ["train", 2, shard, 1],
        ["evaluation", 0, {}, 1],
    ]
