import contextlib
import json
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from safestep.doctor.config_file import ConfigError, read_config

PLAIN = """{
  "fp16": {"enabled": false},
  "zero_optimization": {
    "stage": 3,
    "sub_group_size": 1e12,
    "offload_optimizer": {"device": "cpu"}
  }
}
"""
COMMENTED = PLAIN.replace("3,", "3, // ZeRO-3\n    /* was 2 */ # and 1")
LAUNCH = """compute_environment: LOCAL_MACHINE
deepspeed_config:
  deepspeed_config_file: {}
num_machines: 2
num_processes: 16
"""


def read(folder, content, name="ds.json"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(path)


def essentials(config):
    return config.zero.stage, config.zero.sub_group_size, config.zero.optimizer_device


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN,
        COMMENTED,
        COMMENTED.replace("\n", "\r\n"),
        COMMENTED.replace("\n", "\r"),
        PLAIN.replace('"stage"', "stage").replace('"cpu"}', '"cpu",},'),
        PLAIN.replace("1e12", "1000000000000"),
        PLAIN.replace("false", '"auto"').replace('"cpu"', '"cpu", "pin_memory": "auto"'),
    ],
)
def test_every_spelling_gives_the_same_settings(tmp_path, content):
    config = read(tmp_path, content)
    assert (essentials(config), config.findings) == ((3, 10**12, "cpu"), ())


def test_auto_means_deepspeeds_default_but_leaves_the_stage_open(tmp_path):
    assert read(tmp_path, PLAIN.replace("1e12", '"auto"')).zero.sub_group_size == 10**9
    assert read(tmp_path, PLAIN.replace("3", '"auto"')).stage_unknown


@pytest.mark.parametrize(("content", "line"), [("\ufeff" + PLAIN, 1), (COMMENTED, 4)])
def test_what_only_deepspeed_can_parse_is_flagged_if_meant_for_accelerate(tmp_path, content, line):
    from accelerate.utils.deepspeed import HfDeepSpeedConfig

    (finding,) = read(tmp_path, content.replace("false", '"auto"')).findings
    assert (finding.name, finding.measured["line"]) == ("config-not-strict-json", line)
    with pytest.raises(json.JSONDecodeError):
        HfDeepSpeedConfig(str(tmp_path / "ds.json"))
    (finding,) = read(tmp_path, LAUNCH.format("ds.json"), "launch.yaml").findings
    assert finding.severity == "error"


@pytest.mark.parametrize("name", ["launch.yaml", "launch"])
def test_an_accelerate_config_gives_its_file_and_its_ranks(tmp_path, name):
    read(tmp_path, PLAIN)
    config = read(tmp_path, "\ufeff" + LAUNCH.format("ds.json").replace("\n", "\r\n"), name)
    assert (essentials(config), config.ranks, config.nodes) == ((3, 10**12, "cpu"), 16, 2)


def test_an_accelerate_config_may_hold_the_settings_itself(tmp_path):
    inline = "deepspeed_config:\n  zero_stage: 3\n  offload_optimizer_device: cpu\n"
    assert read(tmp_path, f"{inline}num_processes: '8'", "launch.yml").ranks == 8
    assert essentials(read(tmp_path, inline, "launch.yml")) == (3, 10**9, "cpu")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("distributed_type: MULTI_GPU\ndeepspeed_config: {}\nfsdp_config: {}", (8, False, True)),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}", (8, True, True)),
        ("distributed_type: FSDP\ndeepspeed_config: {zero_stage: 3}", (8, True, True)),
        ("distributed_type: MULTI_CPU", (8, False, False)),
        ("distributed_type: 'NO'", (1, False, True)),
        ("distributed_type: NO\nuse_cpu: true", (1, False, False)),
    ],
)
@pytest.mark.parametrize("name", ["launch.yaml", "launch.json"])
def test_an_accelerate_config_needs_no_deepspeed(tmp_path, monkeypatch, lines, expected, name):
    monkeypatch.setitem(sys.modules, "deepspeed", None)  # how Python marks a module as absent
    text = f"compute_environment: LOCAL_MACHINE\n{lines}\nnum_processes: 8"
    as_json = json.dumps(yaml.safe_load(text), indent="\t")
    config = read(tmp_path, as_json if name.endswith("json") else text, name)
    assert (config.zero, (config.ranks, config.fsdp, config.nccl)) == (None, expected)


FACTORY = """### model
model_name_or_path: Qwen/Qwen2.5-7B
### method
stage: sft
deepspeed: {}  # or ds_z2_config.json
per_device_train_batch_size: 2
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sft.yaml", FACTORY.format("ds.json")),
        ("sft", "\ufeff" + FACTORY.format("'ds.json'").replace("\n", "\r\n")),
        ("sft.yaml", FACTORY.format(json.dumps(json.loads(PLAIN)))),
        ("sft.json", json.dumps(yaml.safe_load(FACTORY.format("ds.json")))),
        ("sft.json", json.dumps(yaml.safe_load(FACTORY.format("ds.json")), indent=2)),
    ],
)
def test_trainers_arguments_lead_to_their_deepspeed_config(tmp_path, name, content):
    read(tmp_path, PLAIN)
    assert essentials(read(tmp_path, content, name)) == (3, 10**12, "cpu")


@pytest.mark.parametrize(("line", "fsdp"), [("", False), ("fsdp: full_shard auto_wrap", True)])
def test_trainers_arguments_need_no_deepspeed(tmp_path, line, fsdp):
    config = read(tmp_path, FACTORY.format("null") + line, "sft.yaml")
    assert (config.zero, config.fsdp) == (None, fsdp)


BROKEN = {
    "unclosed": (PLAIN.replace('"cpu"', '"cpu'), "ds.json", "line 6: a string lacks its closing"),
    "twice": (PLAIN.replace("1e12,", '1e12,\n"stage": 2,'), "ds.json", "line 6: 'stage' is given"),
    "misspelt": (PLAIN.replace("sub_", "sup_"), "ds.json", "line 5: .* zero_optimization.sup_"),
    "not a size": (PLAIN.replace("1e12", '"lots"'), "ds.json", "line 5: .*sub_group_size"),
    "no stage 5": (PLAIN.replace("3", "5"), "ds.json", "line 4: .*stage"),
    "no such device": (PLAIN.replace("cpu", "gpu"), "ds.json", "line 6: .*device"),
    "not a section": ('{\n"optimizer": "Adam"}', "ds.json", "line 2: optimizer must be a section"),
    "a list": ("[1]", "ds.json", "holds no settings"),
    "empty": ("", "ds.json", "holds no settings"),
    "latin-1": (b'{\n"a": "\xe9"}', "ds.json", "is not UTF-8"),
    "utf-16": (PLAIN.encode("utf-16"), "ds.json", "is not UTF-8"),
    "large": (PLAIN + " " * 2**20, "ds.json", "too large"),
    "deep": ('{"a":' * 40 + "1" + "}" * 40, "ds.json", "nested more than 32"),
    "very deep": ("[" * 200_000, "ds.json", "nested more than 32"),
    "deep yaml": ("[" * 200_000, "a.yaml", "nested more than 32"),
    "aliases": ("a: &a [1]\nb: [" + "*a," * 99 + "]", "a.yaml", "aliases"),
    "tab": ("deepspeed_config:\n\tzero_stage: 3", "a.yaml", "line 2: found character"),
    "other yaml": ("learning_rate: 1", "a.yaml", "has no such key as distributed_type"),
    "no such type": ("\ndistributed_type: fsdp", "a.yaml", "line 2: distributed_type is 'fsdp'"),
    "template": ("num_processes: $GPUS", "a.yaml", "line 1: num_processes must be a whole"),
    "endless ranks": (f"num_processes: {10**400}", "a.yaml", "must be a whole number"),
    "bad tag": ("use_cpu: !!bool maybe", "a.yaml", "parser fails on it: 'maybe'"),
    "bad date": ("a: !!timestamp x", "a.yaml", "parser fails"),
    "null in a path": (LAUNCH.format('"\\0"'), "a.yaml", "there is no file"),
    "long path": (LAUNCH.format("x" * 5000), "a.yaml", "there is no file"),
    "loose json": ('{"distributed_type": "NO",\n}', "a.json", "strict JSON"),
    "dangling": (LAUNCH.format("gone.json"), "a.yaml", "line 3: there is no file gone.json"),
    "no such file": ("stage: sft\ndeepspeed: gone.json", "a.yaml", "line 2: there is no file"),
    "no path": ("deepspeed: [ds.json]", "a.yaml", "line 1: deepspeed must be a path"),
    "inline stage": ("deepspeed_config:\n  zero_stage: 7", "a.yaml", "line 2: .*stage"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_gets_its_line_and_cause(tmp_path, case):
    content, name, message = BROKEN[case]
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize("path", ["missing.json", ".", "/dev/zero"])
def test_what_is_no_config_file_is_refused(tmp_path, path):
    with pytest.raises(ConfigError, match=r"No such file|Is a directory|too large"):
        read_config(tmp_path / path)


@given(
    sample=st.sampled_from([(PLAIN, "ds.json"), (LAUNCH.format("ds.json"), "a.yaml")]),
    start=st.integers(0, len(PLAIN)),
    length=st.integers(0, 30),
    inserted=st.text('{}[]":,#/*\\\n -1e.nul&!', max_size=6),
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(
    tmp_path_factory, sample, start, length, inserted
):
    text, name = sample
    damaged = text[:start] + inserted + text[start + length :]
    with contextlib.suppress(ConfigError):
        zero = read(tmp_path_factory.getbasetemp(), damaged, name).zero
        assert name == "a.yaml" if zero is None else zero.stage in range(4)


values = st.sampled_from([None, True, -1, 0.5, 1e999, 10**400, "", "auto", "cpu", [], [1], {}])
ZERO_KEYS = ["stage", "sub_group_size", "offload_optimizer", "cpu_offload", "reduce_bucket_size"]
sections = values | st.dictionaries(
    st.sampled_from([*ZERO_KEYS, "type", "params", "enabled"]),
    values | st.dictionaries(st.sampled_from(["device", "ratio", "torch_adam"]), values),
    max_size=2,
)


@given(
    config=st.dictionaries(st.sampled_from(["zero_optimization", "fp16", "optimizer"]), sections)
)
def test_any_value_is_read_or_refused(tmp_path_factory, config):
    with contextlib.suppress(ConfigError):
        assert read(tmp_path_factory.getbasetemp(), json.dumps(config)).zero.stage in range(4)
