"""The recipes of docs/recipes.md."""

import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from safestep import Policy
from tests.harness import launch, run_job
from tests.harness.launchers import ROOT, launcher_command

pytestmark = pytest.mark.tooling

STOP_AT_ONCE = {"SAFESTEP_DEADLINE": "0.01"}
PAGE = (ROOT / "docs" / "recipes.md").read_text()


def test_the_teams_settings_are_valid_options(monkeypatch):
    settings = dict(re.findall(r'^export (\w+)="?([^"\n]*)', PAGE, re.MULTILINE))
    for variable, value in settings.items():
        monkeypatch.setenv(variable, value)
    policy = Policy()
    assert settings.pop("SAFESTEP_ENABLE") == "1"
    for variable in settings:
        monkeypatch.delenv(variable)
    changed = [name for name, value in vars(Policy()).items() if getattr(policy, name) != value]
    assert {f"SAFESTEP_{name.upper()}" for name in changed} == set(settings)


def test_the_page_quotes_the_hydra_example():
    for language, file in [("yaml", "with_hydra.yaml"), ("py", "with_hydra.py")]:
        (quoted,) = re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)
        assert quoted in (ROOT / "examples" / file).read_text()


def run_hydra(*overrides):
    sys.argv = [str(ROOT / "examples" / "with_hydra.py"), *overrides]
    runpy.run_path(sys.argv[0], run_name="__main__")


@pytest.mark.slow
def test_a_hydra_job_resumes_from_an_earlier_days_folder(tmp_path):
    pytest.importorskip("hydra")

    def start(*overrides, **options):
        return run_job(run_hydra, *overrides, world=1, backend=None, **options)

    stopped = start(cwd=tmp_path, env=STOP_AT_ONCE)
    assert stopped.exit_codes == [75], stopped.output
    (day,) = (tmp_path / "outputs").iterdir()
    day.rename(day.with_name("2020-01-01"))
    resumed, unbroken = start(cwd=tmp_path), start("+safestep.silence=guarding")
    assert "safestep: guarding" in resumed.output
    assert "safestep: guarding" not in unbroken.output
    assert re.search(r"resuming after step 1, from \S*outputs/2020-01-01/", resumed.output)
    assert "safestep: skipped step 6" in resumed.output
    (result,) = re.findall(r"After 20 steps, the bias is [\d.]+", unbroken.output)
    assert result in resumed.output


def save_tiny_llama_and_data(folder):
    import tokenizers
    import transformers

    letters = ["<pad>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.ByteLevelBPETokenizer({word: n for n, word in enumerate(letters)}, [])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, pad_token="<pad>", eos_token="</s>"
    ).save_pretrained(folder / "tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(letters), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "tiny")
    rows = [{"instruction": f"{n} + {n}?", "input": "", "output": str(2 * n)} for n in range(16)]
    (folder / "data").mkdir()
    (folder / "data" / "sums.json").write_text(json.dumps(rows))
    listing = {"alpaca_en_demo": {"file_name": "sums.json"}}
    (folder / "data" / "dataset_info.json").write_text(json.dumps(listing))


@pytest.mark.slow
def test_a_llama_factory_job_stops_and_resumes_to_the_same_weights(tmp_path):
    """LLaMA-Factory pins older frameworks, so run this in an environment of its own."""
    pytest.importorskip("llamafactory")
    save_tiny_llama_and_data(tmp_path)
    shutil.copy(ROOT / "examples" / "llamafactory.yaml", tmp_path)
    arguments = ["llamafactory.yaml", "model_name_or_path=tiny", "use_cpu=true"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    # Otherwise this Accelerate calls the device "cpu:0", to which Trainer cannot load a checkpoint.
    variables["ACCELERATE_TORCH_DEVICE"] = "cpu"

    torchrun = ["torchrun", *launcher_command("torchrun", module=True)[3:]]
    command = ["safestep", "run", *torchrun, "llamafactory.launcher", *arguments]
    recover = variables | {"SAFESTEP_RECOVER": "1"}
    stopped = launch(command, tmp_path, env=recover | STOP_AT_ONCE)
    assert stopped.returncode == 75, stopped.stdout
    resumed = launch(command, tmp_path, env=recover)
    assert resumed.returncode == 0, resumed.stdout
    assert "safestep: resuming after step 1" in resumed.stdout

    # Without GPUs, it starts several ranks only when it is told to.
    variables |= {"SAFESTEP_ENABLE": "1", "FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}
    command = ["llamafactory-cli", "train", *arguments, "output_dir=unbroken"]
    unbroken = launch(command, tmp_path, env=variables)
    assert unbroken.returncode == 0, unbroken.stdout
    assert re.search(r"safestep: guarding \w+ on 2 ranks", unbroken.stdout)
    weights = [tmp_path / name / "adapter_model.safetensors" for name in ("out", "unbroken")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    print(*re.findall(r"safestep: .*", stopped.stdout + resumed.stdout + unbroken.stdout), sep="\n")
