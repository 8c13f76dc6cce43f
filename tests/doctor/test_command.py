import json
import re
import sys

import pytest
import torch

from safestep.cli import main
from safestep.doctor import versions
from safestep.doctor.findings import NAMES
from tests.doctor import samples
from tests.harness import launch
from tests.harness.launchers import ROOT


@pytest.fixture
def model(tmp_path):
    """A folder with a config and a tokenizer, and no weights."""
    samples.gpt2_config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path / "model")
    samples.tokenizer(32).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_healthy_set_up_has_no_finding(doctor, model, tmp_path):
    config = samples.write_config(tmp_path, offload_optimizer={"device": "cpu"})
    report = doctor("--deepspeed", config, "--model", model, "--ranks", 2)
    assert (report["status"], report["findings"], report["not_checked"]) == (0, {}, [])
    assert report["setup"]["trained_parameters"] == samples.gpt2().num_parameters()


@pytest.mark.slow
def test_the_real_command_prints_only_json_and_fails_on_an_error(model, tmp_path):
    samples.tokenizer(40).save_pretrained(tmp_path / "larger")
    words = f"--deepspeed {samples.write_config(tmp_path)} --model model --tokenizer larger"
    script = f'"$0" -m safestep doctor --json {words} > report.json'
    assert launch(["sh", "-c", script, sys.executable], tmp_path).returncode == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["version"] == 1
    assert report["findings"][0]["measured"] == {"largest_id": 39, "rows": 32, "tokens_past": 8}


def test_the_text_gives_name_value_and_fix(model, tmp_path, capsys):
    samples.tokenizer(40).save_pretrained(model)
    assert main(["doctor", "--model", str(model)]) == 1
    text = capsys.readouterr().out
    assert "error: tokenizer-past-embedding\n  the tokenizer has ids up to 39" in text
    assert "model.resize_token_embeddings(40)" in text
    assert re.search(rf"torch +{re.escape(torch.__version__[:4])}\S* +active", text)
    assert "Not checked: LayerDrop under ZeRO: needs --deepspeed." in text


def test_a_silenced_error_does_not_fail_and_a_misspelt_name_is_told(doctor, model, monkeypatch):
    samples.tokenizer(40).save_pretrained(model)
    monkeypatch.setenv("SAFESTEP_SILENCE", "tokenizer-past-embedding,shm-to-small")
    report = doctor("--model", model)
    assert (report["status"], report["silenced"]) == (0, ["tokenizer-past-embedding"])
    assert report["findings"]["silence-unknown-name"]["fix"] == "Use 'shm-too-small'."


def test_a_pad_id_that_the_constructor_would_refuse_is_a_finding(doctor, tmp_path):
    samples.bart_config(pad_token_id=32).save_pretrained(tmp_path)
    report = doctor("--model", tmp_path)
    assert list(report["findings"]) == ["special-token-past-embedding"]
    assert "token ids and positions: needs --tokenizer" in report["not_checked"]


def test_each_unreadable_input_is_an_error(doctor, tmp_path):
    (tmp_path / "ds.json").write_text('{\n"zero_optimization": {"stage": 9}}')
    samples.gpt2_config().save_pretrained(tmp_path / "bare")
    report = doctor("--deepspeed", "ds.json", "--model", "./gone", "--tokenizer", "./bare")
    assert report["status"] == 1
    assert set(report["findings"]) == {f"{x}-unreadable" for x in ("config", "model", "tokenizer")}
    assert report["findings"]["config-unreadable"]["measured"] == {"path": "ds.json", "line": 2}
    assert "no such folder" in report["findings"]["model-unreadable"]["problem"]


@pytest.mark.parametrize("ranks", ["0", "-2", "eight", "1e99"])
def test_a_bad_rank_count_is_refused(ranks, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--ranks", ranks])
    assert "is not a number of ranks" in capsys.readouterr().err


def test_ranks_come_from_the_flag_or_else_the_accelerate_config(doctor, tmp_path):
    launch_config = "deepspeed_config: {zero_stage: 2}\nnum_processes: 12\nnum_machines: 3"
    (tmp_path / "a.yaml").write_text(launch_config)
    setup = doctor("--deepspeed", "a.yaml")["setup"]
    assert (setup["ranks"], setup["ranks_per_node"], setup["zero_stage"]) == (12, 4, 2)
    assert doctor("--deepspeed", "a.yaml", "--ranks", 64)["setup"]["ranks"] == 64


def test_the_checks_that_apply_run_on_a_config_that_accelerate_wrote(doctor, tmp_path):
    from accelerate.commands.config.config_args import ClusterConfig

    samples.bart_config(encoder_layerdrop=0.1).save_pretrained(tmp_path / "bart")
    samples.tokenizer(32).save_pretrained(tmp_path / "bart")
    for kind, findings in (("FSDP", ["layerdrop-diverges"]), ("MULTI_GPU", [])):
        config = ClusterConfig("LOCAL_MACHINE", kind, "bf16", False, False, 16, num_machines=4)
        config.to_yaml_file(tmp_path / "launch.yaml")
        report = doctor("launch.yaml", "--model", "bart")
        assert (list(report["findings"]), report["not_checked"]) == (findings, [])
        assert (report["setup"]["ranks"], report["setup"]["ranks_per_node"]) == (16, 4)
        assert doctor("--deepspeed", "launch.yaml", "--model", "bart") == report


def test_an_odd_path_stays_text(capsys):
    assert main(["doctor", "~nobody-at-all/\x1b[2J[red]\n\udcff"]) == 1
    assert "~nobody-at-all/\\x1b[2J[red]\\n\\udcff: No such file" in capsys.readouterr().out


def test_a_broken_framework_is_named_without_a_traceback(tmp_path, swallowed_errors):
    (tmp_path / "deepspeed.py").write_text("raise OSError('CUDA_HOME does not exist')")
    (tmp_path / "a.yaml").write_text("distributed_type: DEEPSPEED")
    done = launch([sys.executable, "-m", "safestep", "doctor", "a.yaml"], tmp_path)
    assert done.returncode == 2
    assert done.stdout.startswith("safestep: the doctor could not finish: OSError: CUDA_HOME")
    assert "CUDA_HOME" in swallowed_errors()


def test_the_timeouts_follow_the_environment(doctor, tmp_path, monkeypatch):
    def timeouts():
        report = doctor("--deepspeed", samples.write_config(tmp_path))
        return [(row["seconds"], row["without_safestep"]) for row in report["timeouts"]]

    assert timeouts() == [(1800, 1800), (1800, 600)]
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", "90")
    assert timeouts() == [(5400, 5400), (5400, 600)]
    monkeypatch.setenv("SAFESTEP_TIMEOUT", "7200")
    assert timeouts() == [(5400, 5400), (7200, 600)]
    monkeypatch.delenv("DEEPSPEED_TIMEOUT")
    assert timeouts() == [(7200, 1800), (7200, 600)]


def test_versions_are_placed_among_the_tested_ones(doctor, monkeypatch):
    placed = [versions.support("torch", each) for each in ("2.3.1+cu121", "2.5.0a0", "2.2", "9")]
    assert placed == ["tested", "between", "older", "newer"]
    monkeypatch.setitem(versions.TESTED, "torch", ("99",))
    assert "torch>=99" in doctor()["findings"]["unsupported-version"]["fix"]


def test_the_oldest_tested_versions_are_the_packages_bounds():
    declared = (ROOT / "pyproject.toml").read_text()
    for library, tested in versions.TESTED.items():
        assert f'"{library.removeprefix("pytorch-")}>={tested[0]}"' in declared


def test_every_finding_has_its_row_in_the_manual():
    manual = (ROOT / "docs" / "doctor.md").read_text()
    assert sorted(re.findall(r"^\| `([a-z]+-[a-z-]+)` \|", manual, re.M)) == sorted(NAMES)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "facebook/wav2vec2-base-960h"])
def test_published_models_raise_no_alarm(doctor, tmp_path, name):
    report = doctor("--deepspeed", samples.write_config(tmp_path), "--model", name, "--ranks", 8)
    assert (report["findings"], report["not_checked"]) == ({}, [])
