"""The examples and the demo, run as they are."""

import math
import re
import runpy
import sys

import pytest
import yaml

import safestep
from tests.contract.setups import older
from tests.harness import launch, run_job
from tests.harness.launchers import ROOT

# A script's globals live until the process ends. Freeing DDP sooner can hang within torch.
_globals = []


def run_example(name, patched=False):
    if patched:
        safestep.patch_all()
    sys.argv = [name]
    _globals.append(runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__"))


def final_losses(output):
    return [float(loss) for loss in re.findall(r"final loss (\S+)", output)]


@pytest.mark.parametrize("front", ["pytorch", "accelerate", "deepspeed", "lightning", "trainer"])
def test_each_front_ends_example_skips_its_bad_batch(front):
    job = run_job(run_example, f"with_{front}", backend=None)
    assert job.exit_codes == [0, 0], job.output
    assert re.findall(r"safestep: (\w+)", job.output) == ["guarding", "skipped"]
    assert [math.isfinite(loss) for loss in final_losses(job.output)] == [True, True]


def test_hubert_pretraining_hangs_on_the_stock_stack():
    job = run_job(run_example, "hubert_pretraining", backend=None, deadline_s=15)
    if older("lightning", "2.5.2"):  # ranks pair different steps, until one runs out of them
        assert job.timed_out or any(job.exit_codes)
    else:
        assert job.timed_out
        assert "in all_gather" in job.output  # the stacks at the deadline


def test_hubert_pretraining_finishes_unchanged():
    job = run_job(run_example, "hubert_pretraining", True, backend=None)
    assert job.exit_codes == [0, 0], job.output
    assert job.output.count("training_step returned early on rank") == 1
    assert [math.isfinite(loss) for loss in final_losses(job.output)] == [True, True]


@pytest.mark.slow
@pytest.mark.tooling
def test_dropping_beats_skipping_and_stock_is_lost(tmp_path):
    job = run_job(run_example, "corrupt_batches", world=1, backend=None, cwd=tmp_path)
    stock, skip, drop = final_losses(job.output)
    assert math.isnan(stock)
    assert drop < skip < 0.2
    assert (tmp_path / "corrupt-batches.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.tooling
def test_the_built_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    built = launch([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], tmp_path)
    assert built.returncode == 0, built.stdout
    launch([*pip, "install", "--no-deps", "--target", "site", *tmp_path.glob("*.whl")], tmp_path)
    assert (tmp_path / "site" / "safestep" / "py.typed").exists()
    outside = {"PYTHONPATH": str(tmp_path / "site"), "COLUMNS": "400"}
    done = launch([tmp_path / "site" / "bin" / "safestep", "demo"], tmp_path, 600, outside)
    assert done.returncode == 0, done.stdout
    for line in (
        r"safestep: skipped step 12 on all 2 ranks: the loss was NaN on rank 1",
        r"NaN weights: (\d+) of \1 ",
        r"NaN weights: 0 of",
        r"NaN weights in last.pt: 0 of",
        r"not finite after the update of step 1, whose gradients were finite",
        r"DDP has reduced no gradients of Linear in 8 steps",
        r"IndexError: index out of range in self",
        r"index 68 is out of range for transformer.wte, which has 64 rows",
        r"a clone of it: 1800 s .* a clone of it: 3600 s",
        r"hung, with no message.*\n.* training_step returned early on rank 1",
        r"hung, with no message.* safestep: deadlock at collective",
        r"Rank 1 ran fewer backward passes than rank 0",
        r"Mapped files that shrank: \S+/shard-1.bin",
        r"rank 1 got SIGTERM. All ranks saved step 12 to out/checkpoint-12",
        r"(?s)ran 30 steps, and the weights add up to (\S+) .*ran 18 steps, .* add up to \1 ",
        r"(?s)true targets: (?!0\.0)\d.*checkpoint-40.*true targets: 0\.0",
    ):
        assert re.search(line, done.stdout), done.stdout


@pytest.mark.tooling
def test_the_manual_shows_the_batch_script_as_it_is():
    script = (ROOT / "examples" / "trainer.sbatch").read_text()
    assert script in (ROOT / "docs" / "schedulers.md").read_text()


@pytest.mark.tooling
def test_the_kubernetes_job_fits_the_apis_schema():
    import kubernetes_validate

    resources = yaml.safe_load_all((ROOT / "examples" / "kubernetes.yaml").read_text())
    assert [kubernetes_validate.validate(each, "1.37", strict=True) for each in resources] == [
        "1.37",
        "1.37",
    ]
