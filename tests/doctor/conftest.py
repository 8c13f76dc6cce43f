import json

import pytest

from safestep.cli import main


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path):
    """Runs `safestep doctor --json`. Returns the report, with findings by name and the status."""
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "no-datasets"))
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        status = main(["doctor", "--json", *map(str, words)])
        output = capsys.readouterr().out
        report = json.loads(output[output.index('{\n  "version"') :])
        # This one depends on the machine that runs the tests, and has tests of its own.
        findings = [each for each in report["findings"] if each["name"] != "shm-too-small"]
        return report | {"findings": {each["name"]: each for each in findings}, "status": status}

    return run
