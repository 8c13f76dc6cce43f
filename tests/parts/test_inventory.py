"""The table of parts has every private name that the package uses, and only names that exist."""

import importlib.util
import re
from pathlib import Path

import pytest

from safestep.parts.names import first_lack
from safestep.parts.table import PARTS, PIPELINES
from tests.harness import run_ranks
from tests.harness.launchers import ROOT
from tests.parts.scan import private_names, private_names_in

ALL = "*"
# By module or package of safestep: names whose loss cannot harm a job, and why.
HARMLESS = {
    "cli.demos": ([ALL], "a demo is no user's job"),
    "checkpoints.listing": (["_diverged"], "our own folder"),
    "backends.clipping": (["_get_total_norm", "_get_grad_norm"], "the vote takes its own norm"),
    "backends.updates": (["_init_optim_state"], "its step() then counts as a healthy one"),
    "backends.wrappers": (["_FabricModule", "_forward_module"], "the wrapper counts as the model"),
    "backends.zero_loss": (
        ["_fsdp_flattened", "_local_tensor", "_post_backward_called"],
        "only asked for, or written",
    ),
    "recovery.saving.torch_save": (["_flatten", "_flatten_as_ptr"], "safetensors', and optional"),
    "cli.launchers": (
        ["_basic_subprocess_cmd", "_hydra_subprocess_cmd"],
        "the switch reaches the ranks, or else the patch is not optional",
    ),
    "integrations.deepspeed.zero3_loading": (
        ["_metadata", "_is_hf_initialized", "_initialize_missing_keys"],
        "only written, or a fix for a function that only some releases have",
    ),
    "health.ddp_errors": (["_get_ddp_logging_data"], "its caller is quiet"),
    "integrations.splitting.loss_terms": (
        ["_to_copy", "_unsafe_view", "_like"],
        "names of operators. With an unknown one, a batch is skipped and not split",
    ),
    "step.random_states": (["_sampler"], "read with a default"),
    "recovery.stopping.loader_workers": (["_popen", "_forkserver", "_preload_modules"], "Python's"),
    "comm.part_agreement": (
        ["_update_default_pg", "_create_c10d_store", "_new_process_group_helper"],
        "the first patch has a fallback, and the others only give warnings",
    ),
    "recovery.resuming.fingerprint": (["_data", "_indices"], "the data is then not compared"),
    "recovery.resuming.identity": (["_hparams", "_value_"], "only asked for, or Python's"),
    "recovery.stopping.stops": (["_Stops"], "our own"),
    "samples.datasets": (["_indices"], "the datasets library's, and its callers are quiet"),
    "samples.patches": (["_remove_unused_columns"], "a sample is then named by its row alone"),
    "step.announce": (["_voters"], "our own"),
    "indices.functional": (["_inductor"], "compared with the names of frames"),
    "step.names": ([ALL], "they only shorten the names in messages"),
    "comm.pairwise": (
        ["_Options", "_devices", "_threads", "_timeout"],
        "the ranks agree to do without pairs",
    ),
    "watch.collectives": (["_all_gather_base", "_reduce_scatter_base"], "they word a report"),
    "watch.recorder": (
        ["_dump_fr_trace", "_dump_nccl_trace"],
        "read with a default",
    ),
    "watch.source": ([ALL], "names of frames, which only word a report"),
    "watch.stuck_workers": (["_MultiProcessingDataLoaderIter"], "its patch is optional"),
    "watch.advice": ([ALL], "the watchdog gathers evidence quietly"),
}


def names_declared_for(module):
    """Those of the parts whose home is nearest to the module, and of the parts they require."""
    homes = [(len(home), part) for part in PARTS for home in part.homes if module.startswith(home)]
    waiting = [part for length, part in homes if length == max(n for n, _ in homes)]
    parts = waiting.copy()
    for part in parts:
        parts += [each for each in part.requires if each not in parts]
    return waiting, {word for part in parts for word in re.findall(r"\w+", " ".join(part.names))}


def is_harmless(module, name):
    lists = (names for home, (names, _) in HARMLESS.items() if module.startswith(home))
    return any(ALL in names or name in names for names in lists)


def test_every_private_name_is_declared_or_harmless():
    missing = []
    for module, line, name in private_names():
        parts, declared = names_declared_for(module)
        if name not in declared and not is_harmless(module, name):
            path = f"safestep/{module.replace('.', '/')}.py"
            missing.append(f"{path}:{line}: {name}, in the part {parts[0].what!r}")
    if missing:
        pytest.fail(
            "A framework's next release may drop these private names:\n"
            + "\n".join(dict.fromkeys(missing))
            + "\nAdd each to its part's `names` in safestep/parts/table.py, as 'module:Class.name'."
            "\nOr read it with a default, or within `with quietly():`."
            "\nIf it is our own, or its loss cannot harm a job, add it to HARMLESS in this file.",
            pytrace=False,
        )


def test_no_harmless_name_is_out_of_use():
    used = list(private_names())
    unused = {}
    for home, (names, _) in HARMLESS.items():
        found = {name for module, _, name in used if module.startswith(home)}
        unused[home] = set(names) - found - ({ALL} if found else set())
    assert {home: names for home, names in unused.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from torch._a import b, _c", ["_a", "_c"]),
        ("import torch._a", ["_a"]),
        ("@torch._a\ndef f(): self.trainer._b = 1", ["_a", "_b"]),
        ("Patch('torch._a', 'B._c.__init__', f, 'Why.')", ["_a", "_c"]),
        ("getattr(x, '_a'); getattr(x._b, '_c', None); hasattr(x, '_d')", ["_a", "_b"]),
        ("with quietly(): x._a", []),
        ("class A:\n def f(self, other): self._a = other._a; sys._getframe()", []),
    ],
)
def test_the_scan_finds_each_kind_of_use(source, found):
    assert sorted(name for _, name in private_names_in(source)) == found


def lacks_with_every_module_imported():
    has_pipelines = importlib.util.find_spec("torch.distributed.pipelining") is not None
    parts = [part for part in PARTS if has_pipelines or part is not PIPELINES]
    for module in re.findall(r"([\w.]+):", " ".join(" ".join(part.names) for part in parts)):
        importlib.import_module(module)
    return [lack for part in parts for name in part.names if (lack := first_lack([name]))]


def test_the_installed_releases_have_every_name():
    (lacks,) = run_ranks(lacks_with_every_module_imported, world=1, backend=None)
    assert not lacks, "\n".join(lacks)


def test_every_home_is_a_module():
    """A patch whose module has moved would belong to another part, without a word."""
    homes = {home for part in PARTS for home in part.homes} - {""}
    paths = {home: ROOT.joinpath("safestep", *home.split(".")) for home in homes}
    files = {home: (path / "__init__.py", path.with_suffix(".py")) for home, path in paths.items()}
    assert [home for home in homes if not any(map(Path.is_file, files[home]))] == []


def test_no_two_parts_have_one_title():
    assert len({part.what for part in PARTS}) == len(PARTS)
