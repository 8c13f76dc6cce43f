"""The manual's code runs, its links lead somewhere, and its lists are whole."""

import builtins
import dataclasses
import inspect
import re
import textwrap

import pytest
import torch

import safestep
from safestep import cli
from safestep.integrations.pytorch import Protection
from safestep.patches import applied_patches
from tests import tiny_models
from tests.harness import cpu_shims, run_ranks
from tests.harness.launchers import ROOT

pytestmark = pytest.mark.tooling

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCKS = {
    f"{page.name}:{number}": textwrap.dedent(code)
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def what_a_reader_has(code):
    """The names that the manual's snippets take for granted."""
    import lightning.pytorch as pl
    import transformers

    model, dataset = tiny_models.gpt2().train(), [tiny_models.example("gpt2", n) for n in range(8)]
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(dataset, batch_size=2)

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    names = {"model": model, "dataset": dataset, "optimizer": optimizer, "loader": loader}
    names |= {"module": module, "batch": next(iter(loader)), "pl": pl}
    names["scheduler"] = torch.optim.lr_scheduler.LinearLR(optimizer)
    if "zero3.json" in code:
        names["checkpoint"] = save_hubert_and_config()
    elif "args" in code:
        names["args"] = transformers.TrainingArguments("out", use_cpu=True, max_steps=2)
    if "engine" in code:
        import deepspeed

        config = cpu_shims.deepspeed_config(2)
        names["engine"] = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    return names


def save_hubert_and_config():
    import json

    import transformers

    cpu_shims.accelerate_deepspeed_on_cpu()
    size = tiny_models.wav2vec2().config.to_diff_dict()
    transformers.HubertModel(
        transformers.HubertConfig(**size | {"model_type": "hubert"})
    ).save_pretrained("hubert")
    with open("zero3.json", "w") as file:
        json.dump(cpu_shims.deepspeed_config(3), file)
    return "hubert"


def run_block(code):
    exec(compile(code, "the manual", "exec"), what_a_reader_has(code))
    return bool(applied_patches())


@pytest.mark.parametrize("name", BLOCKS)
def test_the_code_runs_and_turns_safestep_on(name):
    assert run_ranks(run_block, BLOCKS[name], world=1) == [True]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_page_is_in_the_sites_navigation():
    listed = re.findall(r'"(\S+\.md)"', (ROOT / "zensical.toml").read_text())
    assert sorted(ROOT / name for name in listed) == PAGES


def test_every_option_is_documented():
    options, policy = (ROOT / "docs" / "options.md").read_text(), safestep.Policy.__doc__
    assert [
        f.name for f in dataclasses.fields(safestep.Policy) if f"| `{f.name}` |" not in options
    ] == []
    assert [
        f.name for f in dataclasses.fields(safestep.Policy) if f" {f.name}: " not in policy
    ] == []


def api_as_it_is():
    """Each public name with its parameters, as docs/api.md writes them."""
    things = {name: getattr(safestep, name) for name in safestep.__all__}
    things |= {f"guard.{name}": f for name, f in vars(Protection).items() if name[0] != "_"}
    entries = []
    for name, thing in things.items():
        if name == "Policy" or name.endswith("Error"):  # options.md has the policy's parameters
            entries.append(name)
            continue
        parameters = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
        plain = [
            parameter.replace(annotation=parameter.empty)
            for parameter in parameters.parameters.values()
            if parameter.name != "self"
        ]
        entries.append(f"{name}{inspect.Signature(plain)}")
    return sorted(entries)


def test_the_api_page_has_every_public_name_with_its_parameters():
    page = (ROOT / "docs" / "api.md").read_text()
    entries = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    commands = [entry.split()[1] for entry in entries if entry.startswith("safestep ")]
    assert sorted(commands) == sorted(cli._COMMANDS)
    names = sorted(entry for entry in entries if not entry.startswith("safestep "))
    assert [names] == run_ranks(api_as_it_is, world=1, backend=None)
    for name, base in re.findall(r"^\| `(\w+Error)` \| `(\w+)` \|", page, re.MULTILINE):
        assert issubclass(getattr(safestep, name), getattr(builtins, base))


def undocumented_parts():
    """What each public function's docstring lacks."""
    functions = [getattr(safestep, name) for name in safestep.__all__]
    functions += [Protection.check, Protection.state_dict, Protection.load_state_dict]
    lacking = []
    for function in filter(inspect.isfunction, functions):
        signature, text = inspect.signature(function), inspect.getdoc(function)
        parts = [f"{name}: " for name in signature.parameters if name != "self"]
        parts += ["rank"] if signature.return_annotation == "None" else ["rank", "Returns:"]
        lacking += [(function.__name__, part) for part in parts if part not in text]
    return lacking


def test_docstrings_give_arguments_results_and_ranks():
    assert run_ranks(undocumented_parts, world=1, backend=None) == [[]]


def every_patch():
    from accelerate import Accelerator

    safestep.patch_all()
    model = torch.nn.Linear(1, 1)
    Accelerator(cpu=True).prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    # The manual names the method of a class that is known only at run time.
    return [
        patch.attribute.rpartition(".")[2] if patch.is_dynamic else patch.attribute
        for patch in applied_patches()
    ]


def test_every_patch_is_documented():
    page = (ROOT / "docs" / "contributing" / "patches.md").read_text()
    assert [name for name in run_ranks(every_patch, world=1)[0] if f"`{name}`" not in page] == []
