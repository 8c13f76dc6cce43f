"""Nothing happens on import; patches are idempotent, listed and reversible."""

import importlib.util
import inspect
import sys
import types

import pytest
import torch

import safestep
from safestep.patches import Patch, applied_patches
from safestep.runtime import runtime
from tests.harness import launch, launcher_command, run_ranks

FRAMEWORKS = ("torch", "transformers", "accelerate", "deepspeed", "lightning", "pytorch_lightning")


def python(code, cwd, *flags):
    return launch([sys.executable, *flags, "-c", code], cwd)


def test_neither_the_import_nor_patch_all_loads_a_framework(tmp_path):
    code = (
        f"import safestep, sys; safestep.patch_all(); print({set(FRAMEWORKS)} & set(sys.modules))"
    )
    assert python(code, tmp_path).stdout == "set()\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "hidden", "extra"),
    [
        ("SafeTrainer", FRAMEWORKS[1:2], "transformers"),
        ("SafeStepCallback", FRAMEWORKS[4:], "lightning"),
    ],
)
def test_a_missing_framework_names_the_extra(name, hidden, extra):
    (message,) = run_ranks(import_without, name, hidden, world=1, backend=None)
    assert f"safestep[{extra}]" in message


def import_without(name, hidden):
    sys.modules.update(dict.fromkeys(hidden))  # how Python marks a module as absent
    with pytest.raises(ImportError) as error:
        getattr(safestep, name)
    return str(error.value)


def everything_in(modules):
    """Each attribute of these modules, and of the classes that they define."""
    # Listed first, since looking at a lazy attribute can add others to its module.
    attributes = [value for module in modules for value in vars(module).values()]
    owners = [*modules, *filter(inspect.isclass, attributes)]
    return {
        (id(o), name): value for o in owners for name, value in vars(o).items() if callable(value)
    }


def patches_for_this_torch():
    has_pipelines = importlib.util.find_spec("torch.distributed.pipelining") is not None
    return [each for each in applied_patches() if has_pipelines or "pipelining" not in each.module]


def patch_and_unpatch():
    """Returns the names that differ afterwards from what they were."""

    def guard_everything():
        safestep.patch_all()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        safestep.protect(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
        return model, optimizer

    torch.optim.SGD([torch.zeros(1)], lr=1)  # torch wraps a class's step on its first use
    guard_everything()
    modules = [importlib.import_module(patch.module) for patch in patches_for_this_torch()]
    safestep.unpatch_all()

    before = everything_in(modules)
    model, optimizer = guard_everything()
    patches, patched = patches_for_this_torch(), everything_in(modules)
    assert all(patch.reason and (patch._site or patch.optional) for patch in patches)
    changed = {key for key, value in patched.items() if before.get(key) is not value}
    assert len(changed) == len({patch.target for patch in patches if patch._site}) > 30
    safestep.patch_all(max_consecutive_skips=1)
    assert all(value is patched[key] for key, value in everything_in(modules).items())

    safestep.unpatch_all()
    assert applied_patches() == []
    assert getattr(optimizer.step, "__code__", None).co_filename.endswith("lr_scheduler.py")
    assert not getattr(getattr(torch.compiler, "config", None), "cache_key_tag", "")
    assert not torch.nn.modules.module._global_module_registration_hooks
    assert not model._forward_pre_hooks
    after = everything_in(modules)
    return [key[1] for key in before | after if before.get(key) is not after.get(key)]


def test_every_patch_finds_its_name_applies_once_and_comes_off():
    assert run_ranks(patch_and_unpatch, world=1) == [[]]


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("some_library")
    module.__version__, module.answer = "1.2", lambda: 1
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_a_patch_under_somebody_elses_goes_inert(library):
    patch = Patch("some_library", "answer", lambda wrapped, *_: wrapped() + 10, "To test.")
    patch.apply()
    ours = library.answer
    library.answer = lambda: ours() + 100
    patch.remove()
    assert library.answer() == 101
    patch.apply()
    assert library.answer() == 111
    patch.remove()


def test_a_missing_private_name_is_reported_with_the_version(library):
    with pytest.raises(
        safestep.SetupError, match=r"needs some_library._gone, which some_library 1.2"
    ):
        Patch("some_library", "_gone", lambda *_: None, "To test.").apply()


def test_in_a_script_that_never_asked_a_missing_name_is_a_warning(library, monkeypatch, caplog):
    monkeypatch.setattr(runtime, "has_asked", False)
    Patch("some_library", "_gone", lambda *_: None, "To test.").apply()
    assert "is off, as it needs some_library._gone" in caplog.text


SCRIPT = """
import sys, torch, transformers
from helper import SIZE

class Spoiled(transformers.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        bad = self.state.global_step == 1 and self.args.process_index == 1
        return model(inputs["input"]).sum() * (torch.nan if bad else 1)

if __name__ == "__main__":
    arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=3, report_to=[])
    model = torch.nn.Linear(SIZE, 1)
    Spoiled(model, arguments, train_dataset=[{"input": torch.ones(SIZE)}] * 64).train()
    print("finite:", bool(model.weight.isfinite().all()), sys.argv[1:])
    torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_run_patches_an_unchanged_script_before_it_imports_transformers(launcher, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(SCRIPT)
    (tmp_path / "code" / "helper.py").write_text("SIZE = 2")
    command = [*launcher_command(launcher, module=True), "safestep", "run", "code/train.py"]
    done = launch([*command, "--version", "-h", "x"], tmp_path)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("skipped step 2 on all 2 ranks: the loss was NaN on rank 1") == 1
    assert "finite: True ['--version', '-h', 'x']" in done.stdout


def test_run_names_a_missing_script_and_a_wrong_variable(tmp_path):
    command = [sys.executable, "-m", "safestep", "run", "train.py"]
    done = launch(command, tmp_path)
    assert (done.returncode, "cannot run train.py" in done.stdout) == (2, True)
    (tmp_path / "train.py").write_text("raise SystemExit(7)")
    assert launch(command, tmp_path).returncode == 7
    done = launch(command, tmp_path, env={"SAFESTEP_ON_INVALID": "x"})
    assert (done.returncode, "Use one of 'skip', 'drop', 'raise'" in done.stdout) == (2, True)


def report_policy(index, path):
    from safestep.runtime import effective_policy

    path.write_text(f"{effective_policy().max_consecutive_skips} {bool(applied_patches())}")


def spawn_after_patch_all(path):
    safestep.patch_all(max_consecutive_skips=4)
    torch.multiprocessing.spawn(report_policy, (path,))


@pytest.mark.slow
def test_spawned_ranks_are_patched_with_the_same_policy(tmp_path):
    run_ranks(spawn_after_patch_all, tmp_path / "seen", world=1, backend=None)
    assert (tmp_path / "seen").read_text() == "4 True"
