"""What mypy and editors see of the public names."""

import ast
import re
import sys

import pytest

import safestep
from tests.harness import launch
from tests.harness.launchers import ROOT


def test_checkers_and_python_find_each_name_in_the_same_module():
    source = ast.parse((ROOT / "safestep" / "__init__.py").read_text())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: node.module for node in imports for alias in node.names}
    assert homes == {name: f"safestep.{home}" for name, home in safestep._HOMES.items()}
    assert sorted(homes) == safestep.__all__


def test_the_import_loads_no_other_module(tmp_path):
    code = "import sys; before = {*sys.modules}; import safestep; print({*sys.modules} - before)"
    assert launch([sys.executable, "-c", code], tmp_path).stdout == "{'safestep'}\n"


MISUSES = [
    "safestep.patch_al()",
    "safestep.Policy(max_consecutive_skips='many')",
    "safestep.on_incident(3)",
    "safestep.should_skip()",
    "safestep.protect(model, optimizer).chek",
    "safestep.SafeStepCallback(policy=3)",
    "safestep.group_timeouts().upper()",
]
USES = """
import datetime, pathlib, torch, safestep
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
policy = safestep.Policy(on_invalid="drop", alert_command=["notify"], timeout=60)
safestep.Policy(silence=["guarding"], timeout=datetime.timedelta(hours=1), log_dir=pathlib.Path())
guard = safestep.protect(model, optimizer, policy=policy)
guard.load_state_dict(guard.state_dict())
guard.check(torch.ones(1)).backward()
is_skipped: bool = safestep.should_skip(torch.ones(1))
safestep.set_timeout(datetime.timedelta(hours=1))
safestep.on_incident(lambda incident: print(incident["message"]))
"""


@pytest.mark.slow
@pytest.mark.tooling
def test_mypy_knows_every_name_and_finds_each_misuse(tmp_path):
    reveals = [f"reveal_type(safestep.{name})" for name in safestep.__all__]
    (tmp_path / "script.py").write_text("\n".join([*MISUSES, *reveals]).join([USES, "\n"]))
    # With the project's settings, to share the cache of `make lint`.
    words = ["--no-pretty", tmp_path / "script.py"]
    output = launch([sys.executable, "-m", "mypy", *words], ROOT, deadline_s=900).stdout
    types = re.findall(r'Revealed type is "(.*)"', output)
    assert len(types) == len(safestep.__all__), output
    assert [kind for kind in types if not kind.startswith("def ") or kind.endswith("-> Any")] == []
    first = USES.count("\n") + 1
    lines = {int(line) for line in re.findall(r"script.py:(\d+): error", output)}
    assert lines == set(range(first, first + len(MISUSES))), output
