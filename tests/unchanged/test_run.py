"""`safestep run` starts a program as Python does, and its ranks get safestep too."""

import py_compile
import re
import zipapp

import pytest

from tests.harness import launcher_command
from tests.unchanged.environments import Environment

RUN = ("-m", "safestep", "run")
WORDS = ("-m", "--", "--help", "run", "", "a b", "--local_rank=3")

PROBE = """
import atexit, pickle, sys, threading

class Config:
    rate: float = 0.1

def save(when):
    print(when, type(pickle.loads(pickle.dumps(Config()))) is Config, sys.argv)

def save_late():
    threading.main_thread().join()
    save("in a thread")

print(__name__, __file__, __package__, __cached__, __spec__ and __spec__.name, type(__loader__))
print(sorted(globals()), type(__builtins__), Config.__annotations__)
print(sys.argv, sys.orig_argv, sys.path, vars(sys.modules["__main__"]) is globals())
threading.Thread(target=save_late).start()
atexit.register(save, "at exit")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "package").mkdir()
    for name in ("train.py", "package/train.py", "package/__main__.py"):
        (folder / name).write_text(PROBE)
    (folder / "link.py").symlink_to("package/train.py")
    (folder / "windows.py").write_bytes(PROBE.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "latin.py").write_bytes(f"# coding: latin-1\nprint('é'){PROBE}".encode("latin-1"))
    py_compile.compile(folder / "train.py", folder / "compiled.pyc")
    zipapp.create_archive(folder / "package", folder / "app.pyz")
    return folder


@pytest.mark.parametrize(
    "target",
    [
        *("train.py", "./package/../train.py", "link.py", "windows.py", "latin.py"),
        *("compiled.pyc", "package", "app.pyz", "-m package.train", "-m package"),
    ],
)
def test_a_program_sees_what_it_sees_under_python(installed, project, target):
    stock = installed.run("-u", *target.split(), *WORDS, cwd=project)
    assert "in a thread True" in stock.stdout and "at exit True" in stock.stdout
    assert installed.run("-u", *RUN, *target.split(), *WORDS, cwd=project).stdout == stock.stdout


def test_an_isolated_interpreter_keeps_its_path(installed, project):
    stock = installed.run("-I", "train.py", cwd=project)
    assert installed.run("-I", *RUN, "train.py", cwd=project).stdout == stock.stdout


@pytest.mark.parametrize(
    "code",
    [
        "def divide():\n    1 / 0\nprint('first')\ndivide()",
        "import safestep; raise safestep.SetupError('its own')",
        "raise SystemExit('a message')",
        "raise KeyboardInterrupt",
        "def broken(:",
        "import sys; sys.excepthook = lambda *error: print(error[2].tb_frame.f_code.co_name); 1/0",
    ],
)
def test_a_program_ends_as_it_ends_under_python(installed, tmp_path, code):
    (tmp_path / "train.py").write_text(code)
    stock, ours = (installed.run(*start, "train.py", cwd=tmp_path) for start in ((), RUN))
    assert stock.returncode != 0
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)


def install_command(environment, name, text):
    path = environment.folder / "bin" / name
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_a_command_runs_as_its_file_does_and_hides_no_folder(installed, tmp_path):
    path = install_command(installed, "trainer", f"#!{installed.python}{PROBE}")
    (tmp_path / "trainer").mkdir()
    stock = installed.run(path, *WORDS, cwd=tmp_path)
    assert installed.run(*RUN, "trainer", *WORDS, cwd=tmp_path).stdout == stock.stdout


def test_what_cannot_be_run_is_named(installed, tmp_path):
    install_command(installed, "wrapper", "#!/bin/sh\n")
    for target, status, cause in [
        (["wrapper"], 2, "is not a Python script. Start it as: SAFESTEP_ENABLE=1 wrapper"),
        (["."], 2, "it has no __main__.py"),
        (["-m", "absent"], 1, "No module named absent"),
        ([], 2, "required: SCRIPT"),
    ]:
        done = installed.run(*RUN, *target, cwd=tmp_path)
        assert (done.returncode, cause in done.stdout) == (status, True), done.stdout
        assert "Traceback" not in done.stdout


REPORT = """
def report(rank):
    from safestep.patches import applied_patches
    print(f"<rank {rank}: {bool(applied_patches())}>", flush=True)
"""
FABRIC = """
from lightning.fabric import Fabric
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
report(fabric.global_rank)
fabric.barrier()
"""
TORCHRUN = launcher_command("torchrun")[1:]


def ranks_of(done):
    assert done.returncode == 0, done.stdout
    return sorted(re.findall(r"<rank (\d): (\w+)>", done.stdout))


@pytest.fixture(scope="module")
def without_switch(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("bare")).link_safestep(with_switch=False)


@pytest.mark.slow
def test_fabrics_launcher_reruns_a_module_under_safestep(without_switch, tmp_path):
    (tmp_path / "train.py").write_text(REPORT + FABRIC)
    done = without_switch.run(*RUN, "-m", "train", cwd=tmp_path)
    assert ranks_of(done) == [("0", "True"), ("1", "True")]


@pytest.mark.slow
def test_torchruns_ranks_get_the_switch_or_a_warning(installed, without_switch, tmp_path):
    # Only looks for torch, which triggers the switch and takes no time.
    find_torch = "import importlib.util, os; importlib.util.find_spec('torch')"
    (tmp_path / "train.py").write_text(f"{find_torch}{REPORT}report(os.environ['RANK'])")
    for environment, is_guarded in ((installed, True), (without_switch, False)):
        done = environment.run(*RUN, *TORCHRUN, "train.py", cwd=tmp_path)
        assert ranks_of(done) == [(rank, str(is_guarded)) for rank in "01"]
        assert ("will not be guarded" in done.stdout) is not is_guarded
