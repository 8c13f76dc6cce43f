"""SAFESTEP_ENABLE, in environments that have its .pth file."""

import shutil

import pytest

from tests.harness import launch
from tests.harness.launchers import ROOT
from tests.unchanged.environments import Environment

MODULES = "import sys; print(*sorted(sys.modules))"
# Asking where torch is goes through the same finders as importing it, at no cost.
FIND_TORCH = "import importlib.util; importlib.util.find_spec('torch')\n"
IS_ON = "from safestep.patches import applied_patches; print(bool(applied_patches()))\n"
# By way of the source distribution, as a release is built.
BUILD_WHEEL = """
import os, shutil, sys
from hatchling.build import build_sdist, build_wheel

source, output = sys.argv[1:]
os.chdir(source)
name = build_sdist(output)
shutil.unpack_archive(f"{output}/{name}", output)
os.chdir(f"{output}/{name.removesuffix('.tar.gz')}")
build_wheel(output)
"""


def test_it_loads_nothing_when_off_and_two_modules_when_on(installed, tmp_path):
    def modules(value):
        return set(installed.run("-c", MODULES, cwd=tmp_path, SAFESTEP_ENABLE=value).stdout.split())

    stock = modules("")
    assert "sys" in stock and "safestep" not in stock
    assert modules("0") == modules(" Off") == stock
    assert modules("1") - stock == modules("true") - stock == {"safestep", "safestep.autostart"}


def test_it_patches_what_the_script_imports(installed, tmp_path):
    code = """
import os
os.environ["SAFESTEP_TIMEOUT"] = "777"
import torch.distributed as dist, safestep
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(set(safestep.group_timeouts().values()))
"""
    assert installed.run("-c", code, cwd=tmp_path, SAFESTEP_ENABLE="1").stdout == "{777.0}\n"
    assert list(tmp_path.iterdir()) == []


def test_a_script_that_only_infers_gets_no_compiler_and_keeps_no_worker(installed, tmp_path):
    code = """
import gc, multiprocessing, sys, torch
gc.disable()
model = torch.nn.Embedding(4, 2)
loader = torch.utils.data.DataLoader(range(4), num_workers=1)
model(next(iter(loader)))
torch.save(model.state_dict(), "model.pt")
print("torch._dynamo" in sys.modules, multiprocessing.active_children())
"""
    assert installed.run("-c", code, cwd=tmp_path, SAFESTEP_ENABLE="1").stdout == "False []\n"


def test_the_scripts_own_calls_come_after_it(installed, tmp_path):
    def output(code):
        return installed.run("-c", code, cwd=tmp_path, SAFESTEP_ENABLE="1").stdout

    assert output(f"import safestep; safestep.unpatch_all()\n{FIND_TORCH}{IS_ON}") == "False\n"
    budget = "print(safestep.runtime.effective_policy().max_consecutive_skips)"
    patch = "import safestep; safestep.patch_all(max_consecutive_skips=3)"
    assert output(f"{patch}\n{FIND_TORCH}{budget}") == "3\n"


@pytest.mark.parametrize("variable", ["SAFESTEP_ENABLE", "SAFESTEP_ON_INVALID"])
def test_a_wrong_value_is_named_and_the_process_goes_on(installed, tmp_path, variable):
    variables = {"SAFESTEP_ENABLE": "1", variable: "maybe"}
    warning, is_on = installed.run(
        "-c", FIND_TORCH + IS_ON, cwd=tmp_path, **variables
    ).stdout.splitlines()
    assert f"is not guarded: PolicyError: {variable}='maybe' is not valid" in warning
    assert is_on == "False"


def test_switched_off_run_patches_nothing_and_no_hook_is_added(installed, tmp_path):
    hook = "import safestep; safestep.on_incident(print)\n"
    hook += "print(safestep.runtime.runtime[safestep.events.alerts.hooks.Functions])"
    (tmp_path / "train.py").write_text(IS_ON + hook)
    done = installed.run("-m", "safestep", "run", "train.py", cwd=tmp_path, SAFESTEP_ENABLE="0")
    assert done.stdout == "False\n[]\n"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "safestep", folder / "safestep", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "LICENSE", "safestep-enable.pth", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*author, "commit", "--message=All"]):
        done = launch(["git", *words], folder)
        assert done.returncode == 0, done.stdout
    return folder


@pytest.mark.tooling
@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
@pytest.mark.slow
def test_each_kind_of_install_has_the_switch_and_takes_it_away(clone, tmp_path, source):
    environment = Environment(tmp_path / "environment")

    def output(*words, **variables):
        done = environment.run(*words, cwd=tmp_path, **variables)
        assert done.returncode == 0, done.stdout
        return done.stdout

    what = {"git": [f"git+{clone.as_uri()}"], "editable": ["--editable", clone]}.get(source)
    if source == "wheel":
        output("-c", BUILD_WHEEL, clone, tmp_path)
        what = list(tmp_path.glob("*.whl"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    output("-m", "pip", "install", *offline, *what)

    where = "import safestep; print(safestep.__path__[0])"
    home = clone if source == "editable" else environment.site_packages
    on = output("-c", FIND_TORCH + IS_ON + where, SAFESTEP_ENABLE="1")
    assert on == f"True\n{home / 'safestep'}\n"
    assert output("-c", FIND_TORCH + IS_ON) == "False\n"
    (tmp_path / "train.py").write_text(IS_ON)
    assert output(environment.folder / "bin" / "safestep", "run", "train.py") == "True\n"

    output("-m", "pip", "uninstall", "--yes", "safestep", SAFESTEP_ENABLE="1")
    assert output("-c", FIND_TORCH, SAFESTEP_ENABLE="1") == ""
