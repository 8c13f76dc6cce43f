"""Which checkpoint is the latest, on folders as saves, copies and people leave them."""

import contextlib
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import safestep
from safestep.checkpoints import marker
from safestep.checkpoints.file_formats import is_cut_short
from safestep.checkpoints.flaws import flaw_of
from safestep.recovery.saving.latest import LastUse, newest_complete_checkpoint
from safestep.recovery.saving.save import Writers, saving
from safestep.runtime import runtime

pytestmark = pytest.mark.usefixtures("in_this_process")

TRAINERS = "model.safetensors training_args.bin optimizer.pt rng_state_0.pth rng_state_1.pth"
TRAINERS += " trainer_state.json"
ACCELERATES = "model.safetensors optimizer.bin random_states_0.pkl"


def write(folder, names):
    for path in (Path(folder, name) for name in names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            safetensors.torch.save_file({"weight": torch.ones(9)}, path)
        elif path.suffix in (".json", ".txt", ".distcp", ""):
            path.write_text("{}")
        else:
            torch.save({"weight": torch.ones(9)}, path)


def save(folder, names=TRAINERS):
    with saving(folder, Writers.THIS_RANK):
        write(folder, names)


def die_in_save(folder, names):
    """As a kill leaves it: the block never ends."""
    with saving(folder, Writers.THIS_RANK):
        write(folder, names)
    marker.unmark_done(Path(folder), 0)
    runtime[LastUse].save = None


def latest():
    path = safestep.latest_checkpoint("out")
    return path and os.path.relpath(path, "out")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("step_9.pt step_10.pt best.pt", "step_10.pt"),
        ("loss=1.5-step=10.ckpt loss=0.9-step=20.ckpt", "loss=0.9-step=20.ckpt"),
        ("model_0.91_100.pt model_0.35_200.pt", "model_0.35_200.pt"),
        ("epoch1_step90.pt epoch2_step5.pt", "epoch2_step5.pt"),
        ("slot_1.pt slot_0.pt", "slot_0.pt"),
        ("epoch_1.pt checkpoint.pt model_ema.pt", "checkpoint.pt"),
        ("best.pt", "best.pt"),
        ("temp_0.7_step_1.pt 2.pt.partial 3.temp/model.pt", "temp_0.7_step_1.pt"),
        ("checkpoint-2/model.pt checkpoint-last/model.pt", "checkpoint-last"),
        ("step_1.pt last.pt", "last.pt"),
        ("last.pt step_1.pt", "step_1.pt"),
        ("model.pth.tar notes.txt logs/a.txt", "model.pth.tar"),
        ("1.pt 2.tmp.pt .3.pt tmp-4/model.pt", "1.pt"),
        ("9/model.pt 10/model.pt", "10"),
        ("step_10/model_10.pt step_20/model_20.pt", "step_20"),
        ("checkpoint-2/model.pt final/model.pt model.safetensors", "checkpoint-2"),
        ("1/model.pt 2/model.pt 2/export.pt 3/model.pt", "3"),
        ("1/model.pt 2/model.pt 1/export.pt 1/scores.json", "2"),
        ("notes.txt", None),
    ],
)
def test_the_newest_of_complete_ones(names, expected, caplog):
    for age, name in enumerate(names.split()):
        write("out", name)
        os.utime(Path("out", name), (1e9 + age, 1e9 + age))
    assert latest() == expected
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("complete", "incomplete", "why"),
    [
        (TRAINERS, "", "it is empty"),
        (TRAINERS, "training_args.bin optimizer.pt", "it lacks trainer_state.json"),
        (TRAINERS, TRAINERS + " checkpoint-is-incomplete.txt", "its save did not finish"),
        (ACCELERATES, "random_states_1.pkl", "it holds only random states"),
        ("__0_0.distcp .metadata", "__0_0.distcp", "it lacks .metadata"),
    ],
)
def test_an_incomplete_folder_without_a_marker_is_passed_over(complete, incomplete, why, caplog):
    write("out/checkpoint-2", complete)
    write("out/checkpoint-4", incomplete)
    os.makedirs("out/checkpoint-4", exist_ok=True)
    for path in Path("out/checkpoint-2").iterdir():
        os.utime(path, (1e9, 1e9))
    assert latest() == latest() == "checkpoint-2"
    assert caplog.messages == [
        f"safestep: passed over the checkpoint out/checkpoint-4 ({why}). "
        "The newest complete one is out/checkpoint-2."
    ]
    assert os.path.isdir("out/checkpoint-4")


@pytest.mark.parametrize(
    ("before", "newest"),
    [
        (TRAINERS + " rng_state_2.pth rng_state_3.pth", TRAINERS),
        (TRAINERS, "model.safetensors training_args.bin"),
        ("model.pt optimizer.pt", "model.pt"),
    ],
)
def test_without_a_marker_it_may_have_fewer_files_than_the_one_before(before, newest):
    write("out/checkpoint-2", before)
    write("out/checkpoint-4", newest)
    assert latest() == "checkpoint-4"


def test_a_missing_shard_is_named():
    save("out/1", "model-1-of-2.safetensors model-2-of-2.safetensors")
    os.remove("out/1/model-2-of-2.safetensors")
    assert flaw_of(Path("out/1")).text == "it lacks model-2-of-2.safetensors"


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "trainer_state.json"])
def test_a_file_is_cut_short_at_any_length(name):
    write(".", name)
    path = Path(name)
    assert not is_cut_short(path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert is_cut_short(path), size


def test_a_torch_save_that_raised_is_cut_short_though_its_archive_is_closed():
    class Interrupted:
        def __init__(self, writer, records):
            self.writer, self.left = writer, records

        def write_record(self, name, *args):
            self.left -= name.startswith("data")
            if self.left < 0:
                raise KeyboardInterrupt
            self.writer.write_record(name, *args)

    state = {"3": torch.ones(2), "2": torch.ones(3), "1": torch.ones(4)}
    for records in range(5):
        with (
            contextlib.suppress(KeyboardInterrupt),
            torch.serialization._open_zipfile_writer("a.pt") as writer,
        ):
            torch.serialization._save(state, Interrupted(writer, records), pickle, 2, False)
        assert is_cut_short(Path("a.pt")) == (records < 4), records


def test_files_of_other_formats_count_as_complete():
    torch.save(torch.ones(2), "old.pt", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile("exported.pt", "w") as archive:  # as torch.export writes one
        archive.writestr("model/archive_format", "pt2")
    Path("plain.pkl").write_bytes(pickle.dumps([1]))
    Path("pointer.safetensors").write_text("version 1 of a pointer to a large file")
    assert [path for path in Path().iterdir() if is_cut_short(path)] == []


def test_the_marker_tells_what_files_cannot(caplog):
    save("out/checkpoint-2")
    die_in_save("out/checkpoint-4", TRAINERS)
    assert latest() == "checkpoint-2"
    assert "checkpoint-4 (its save did not finish)" in caplog.text
    assert newest_complete_checkpoint() == os.path.abspath("out/checkpoint-2")
    save("out/checkpoint-4")
    assert latest() == "checkpoint-4"


def test_a_save_over_a_complete_one_tears_it_only_by_writing():
    save("out/last", "a.pt b.pt")
    die_in_save("out/last", "")
    assert latest() == "last"
    with saving("out/last", Writers.THIS_RANK):
        torch.save(torch.ones(99), "out/last/a.pt")
        assert latest() is None
    assert latest() == "last"


def test_an_error_before_the_first_write_leaves_things_as_they_were(caplog):
    save("out/checkpoint-2")
    for name in ("checkpoint-2", "checkpoint-4"):
        with pytest.raises(MemoryError), saving(f"out/{name}", Writers.THIS_RANK):
            raise MemoryError
    assert os.listdir("out") == ["checkpoint-2"]
    assert marker.read_marks(Path("out/checkpoint-2")).missing == set()
    assert (
        f"The newest complete checkpoint is {os.path.abspath('out/checkpoint-2')}." in caplog.text
    )


@pytest.mark.parametrize("left_out", ["", "optimizer.pt rng_state*"])
def test_a_copy_is_complete_even_if_pruned(left_out):
    for step in (2, 4):
        save(f"first/checkpoint-{step}")
    for step in (4, 2):  # so that the older one has the newer time
        ignore = shutil.ignore_patterns(*left_out.split()) if step == 4 else None
        shutil.copytree(
            f"first/checkpoint-{step}", f"out/checkpoint-{step}", False, ignore, shutil.copyfile
        )
    assert latest() == "checkpoint-4"


def test_a_marker_does_not_vouch_for_a_copy_that_was_cut_short():
    save("out/checkpoint-2")
    os.truncate("out/checkpoint-2/optimizer.pt", 100)
    assert latest() is None


@pytest.mark.parametrize("text", ["", "[]", '{"version": 3}', '{"version": 1, "ranks": "2"}', "\0"])
def test_a_damaged_or_later_marker_counts_as_none(text):
    die_in_save("out/checkpoint-2", TRAINERS)
    Path("out/checkpoint-2/safestep-save-0.json").write_text(text)
    assert latest() == "checkpoint-2"


@pytest.mark.parametrize("name", ["safestep-save-0.json", "safestep-done-0.json"])
def test_a_marker_that_cannot_be_written_fails_no_save(name):
    os.makedirs(f"out/checkpoint-2/{name}")
    save("out/checkpoint-2")
    assert latest() == "checkpoint-2"


def test_each_disk_answers_for_the_hosts_that_wrote_to_it():
    def host_saves(step, first_rank, done):
        folder = Path(f"out/checkpoint-{step}")
        write(folder, TRAINERS)
        marker.write_marker(folder, marker.Marker(4, first_rank, 2))
        for rank in done:
            marker.mark_done(folder, rank)

    host_saves(2, 0, done=[0, 1])
    host_saves(2, 2, done=[2, 3])  # copied here from the other host, to resume
    host_saves(4, 0, done=[0, 1])
    assert latest() == "checkpoint-4"
    host_saves(4, 2, done=[2])
    assert flaw_of(Path("out/checkpoint-4")).text == "its save did not finish on rank 3"


def test_a_url_gets_no_marker_and_no_folder():
    with saving("memory://bucket/checkpoint-2", Writers.EVERY_RANK):
        pass
    assert os.listdir() == []


def test_looking_writes_nothing():
    save("out/checkpoint-2")
    die_in_save("out/checkpoint-4", "model.safetensors")
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert latest() == "checkpoint-2"
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


def test_bad_folders():
    assert safestep.latest_checkpoint(Path("nowhere")) is None
    with pytest.raises(ValueError, match="mounted folder"):
        safestep.latest_checkpoint("s3://bucket/run")
    write(".", "a.pt")
    with pytest.raises(NotADirectoryError):
        safestep.latest_checkpoint("a.pt")


def test_names_stay_text(caplog):
    os.mkdir("out")
    Path("out/\x1b[2Jstep_1.pt").touch()
    assert latest() is None
    assert "\\x1b[2Jstep_1.pt (the file is cut short). None is complete." in caplog.messages[0]


@pytest.mark.parametrize("free", [10**5, 10**7])
def test_a_warning_comes_before_a_save_that_has_no_room(free, caplog, monkeypatch):
    with saving("out/step_1", Writers.THIS_RANK):
        torch.save(torch.ones(2**20), "out/step_1/a.pt")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 0, free))
    with saving("out/step_1", Writers.THIS_RANK):  # takes its own place
        assert caplog.text == ""
    with saving("out/step_2", Writers.THIS_RANK):
        assert ("step_2 needs about 4 MiB" in caplog.text) == (free == 10**5)


def test_a_first_torch_save_is_measured_by_its_tensors(caplog, monkeypatch):
    model = torch.nn.Linear(1024, 1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    safestep.protect(model, optimizer)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 0, 2**20))
    torch.save({"model": model.state_dict(), "tied": model.weight}, "a.pt")
    assert "a.pt needs about 4 MiB" in caplog.text
    assert "has 1 MiB free" in caplog.text
    assert os.listdir() == ["a.pt"]
