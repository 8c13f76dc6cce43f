"""Nothing of ours stays in a model, keeps it alive, or undoes what the script has done."""

import copy
import dataclasses
import gc
import inspect
import io
import logging
import sys
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import safestep
from safestep.runtime import job_options
from tests.harm.entry_points import NAN, Loop, X, has_moved, is_finite, sgd, snapshot
from tests.harness import launch


def trained(entry_point, model):
    loop = Loop(entry_point)
    wrapped, optimizer = loop.set_up(model, sgd(model))
    loop.step(wrapped(X).sum(), optimizer)
    return loop, wrapped, optimizer


def test_a_guarded_model_scripts_traces_copies_and_loads_with_weights_only(entry_point):
    model = nn.Sequential(nn.Linear(2, 1))
    _kept = trained(entry_point, model)
    torch.save(model, file := io.BytesIO())
    assert b"safestep" not in file.getvalue()
    copies = [traced := torch.fx.symbolic_trace(nn.Sequential(model)), copy.deepcopy(model)]
    if hasattr(torch.jit, "script"):  # gone in torch 2.16
        copies += [torch.jit.script(model), torch.jit.script(copy.deepcopy(model))]
        copies.append(torch.jit.trace(model, X))
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    if hasattr(torch.serialization, "safe_globals"):
        with torch.serialization.safe_globals([nn.Sequential, nn.Linear]):
            copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert all(torch.equal(each(X), model(X)) for each in copies)


def test_a_guarded_model_is_traced_and_exported_without_our_operators(entry_point):
    from torch.fx.experimental.proxy_tensor import make_fx

    model, ids = nn.Sequential(nn.Embedding(5, 2)), torch.tensor([1, 2])
    _kept = Loop(entry_point).set_up(model, sgd(model))
    for mode in (model.train, model.eval):
        for graph in (make_fx(mode())(ids), torch.export.export(model, (ids,)).graph_module):
            assert "embedding" in graph.code
            assert "clamp" not in graph.code


def test_a_shallow_clone_runs_its_own_weights(entry_point):
    model = nn.Linear(2, 1, bias=False)
    _kept = trained(entry_point, model)
    clone = object.__new__(nn.Linear)
    clone.__dict__ = vars(model) | {"_parameters": {"weight": torch.ones(1, 2), "bias": None}}
    assert clone(X).tolist() == [[3], [8]]


@pytest.mark.parametrize("entry_point", ["protect", "patch_all"])
@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_sweeps_models_are_freed_without_the_garbage_collector(entry_point, has_scheduler):
    def trial():
        loop, model = Loop(entry_point), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizer = sgd(model)
        schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1)] * has_scheduler
        loop.set_up(model, optimizer, schedulers=schedulers)
        for batch in (X, NAN, X):
            loop.step(model(batch).sum(), optimizer)
        loop.backward(model(X).sum())
        parts = model, optimizer, model[0].weight, model[1].running_mean
        return loop, list(map(weakref.ref, parts))

    trial()  # imports keep the frames that made them
    gc.disable()
    try:
        _guard_is_kept, references = trial()
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(2), nn.Linear(2, 1)
        self.register_buffer("codebook", torch.zeros(2))

    def forward(self, x):
        return self.head(self.norm(x) + self.codebook).sum()


@pytest.mark.parametrize("loads_into", ["the model", "its parts"])
@pytest.mark.parametrize("calls", ["the model", "a method"])
def test_a_skip_keeps_the_buffers_that_a_checkpoint_has_loaded(entry_point, calls, loads_into):
    loop, model = Loop(entry_point), Quantizer()
    _kept, optimizer = loop.set_up(model, sgd(model))
    run = model if calls == "the model" else model.forward
    run(X)  # a look at the shapes
    part = model if loads_into == "the model" else model.norm
    part.load_state_dict({name: value * 0 + 7 for name, value in part.state_dict().items()})
    before = snapshot(part)
    loop.step(run(NAN), optimizer)
    assert not has_moved(part, before)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("kind", ["expanded", "read-only", "NaN", "rare types"])
def test_a_skip_does_not_write_to_a_constant_buffer(entry_point, kind):
    model = nn.Linear(2, 1)
    numpy.save("table.npy", numpy.ones((9, 4), "float32"))
    mapped = numpy.load("table.npy", mmap_mode="r")
    buffers = {
        "expanded": [torch.arange(16).expand(8, -1)],
        "read-only": [torch.from_numpy(mapped)],
        "NaN": [torch.full((1,), torch.nan).expand(4)],
        "rare types": [torch.ones(3).to(each) for each in (torch.uint16, torch.bool, torch.cfloat)],
    }[kind]
    for number, buffer in enumerate(buffers):
        model.register_buffer(f"constant{number}", buffer, persistent=False)
    places = [buffer.data_ptr() for buffer in model.buffers()]
    loop, wrapped, optimizer = trained(entry_point, model)
    loop.step(wrapped(NAN).sum(), optimizer)
    assert is_finite(model)
    assert [buffer.data_ptr() for buffer in model.buffers()] == places


@pytest.mark.parametrize("changes", [False, True])
def test_a_large_buffer_is_copied_only_once_it_has_changed(changes):
    class Model(nn.Linear):
        def forward(self, x):
            if changes:
                self.memory[0] = x.sum()
            return super().forward(x)

    model = Model(2, 1)
    model.register_buffer("memory", torch.zeros(2**23))
    loop, _, optimizer = trained("protect", model)
    with torch.profiler.profile(profile_memory=True) as profile:
        loop.step(model(NAN).sum(), optimizer)
    assert is_finite(model)
    assert any(each.cpu_memory_usage >= 2**25 for each in profile.events()) == changes


def test_a_guards_policy_does_not_turn_the_watchdog_back_on():
    safestep.patch_all(watchdog="off", log_dir="the job's")
    model = nn.Linear(2, 1)
    safestep.protect(model, sgd(model), policy=safestep.Policy(on_invalid="drop"))
    assert (job_options().watchdog, job_options().log_dir) == ("off", "the job's")
    safestep.patch_all()
    assert (job_options().watchdog, job_options().log_dir) == ("stop", "safestep-logs")


def test_a_scheduler_misses_one_call_for_a_skip_and_may_be_a_dataclass(entry_point):
    @dataclasses.dataclass
    class Constant(torch.optim.lr_scheduler.LRScheduler):
        optimizer: torch.optim.Optimizer

        def __post_init__(self):
            super().__init__(self.optimizer)

        def get_lr(self):
            return self.base_lrs

    loop, model = Loop(entry_point), nn.Linear(2, 1)
    scheduler = Constant(optimizer := sgd(model))
    model, optimizer = loop.set_up(model, optimizer, schedulers=[scheduler])
    optimizer.step()  # with no gradients, to make its state
    loop.step(model(NAN).sum(), optimizer)
    for _ in range(5):
        scheduler.step()
    assert scheduler.last_epoch == 4


def test_a_copy_of_an_optimizers_wrapper_steps_itself():
    class Counting:
        def __init__(self, inner):
            self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0

        def step(self):
            self.steps += 1
            self.inner.step()

    model = nn.Linear(2, 1)
    guard = safestep.protect(model, optimizer := Counting(sgd(model)))
    (twin := copy.deepcopy(optimizer)).step()
    for batch in (NAN, X):
        guard.check(model(batch).sum()).backward()
        optimizer.step()
    assert (optimizer.steps, twin.steps, guard.state_dict()["steps"]) == (1, 1, 2)


def test_a_second_accelerator_on_one_model_reports_skips_and_logs_the_counters():
    from accelerate import Accelerator
    from accelerate.tracking import GeneralTracker

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def store_init_configuration(self, values):
            pass

        def log(self, values, step=None):
            logged.append((step, values))

    model, logged = nn.Linear(2, 1), []
    _kept = trained("accelerate", model)
    accelerator = Accelerator(cpu=True, log_with=Tracker())
    accelerator.init_trackers("run")
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for step, batch in enumerate((X, NAN)):
        accelerator.backward(model(batch).sum())
        optimizer.step()
        accelerator.log({"skipped": accelerator.optimizer_step_was_skipped}, step=step)
    assert logged == [(0, {"skipped": False}), (1, {"skipped": True, "safestep/skipped_steps": 1})]


def test_a_fit_leaves_the_users_own_guard_and_policy_in_place():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    safestep.patch_all()
    optimizer = sgd(module := Module())
    guard = safestep.protect(module, optimizer, policy=safestep.Policy(max_consecutive_skips=2))
    for _ in range(2):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        pl.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(module, DataLoader(NAN[:1]))
    guard.check(module.training_step(NAN)).backward()
    with pytest.raises(safestep.SkipBudgetError, match="max_consecutive_skips is 2"):
        optimizer.step()


def test_classes_that_are_pickled_whole_come_back_without_their_patches():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Model(nn.Linear):
        pass

    class Descent(torch.optim.SGD):
        def step(self):
            return super().step()

    loop, model = Loop("patch_all"), Model(2, 1)
    _, optimizer = loop.set_up(model, Descent(model.parameters(), lr=0.1))
    loop.step(model(X).sum(), optimizer)
    code = """
import pickle, sys, torch
sys.modules["safestep"] = None
model, optimizer = pickle.load(open("both", "rb"))
model(torch.ones(2)).backward()
optimizer.step()
"""
    Path("both").write_bytes(cloudpickle.dumps((model, optimizer)))
    done = launch([sys.executable, "-c", code], Path.cwd())
    assert done.returncode == 0, done.stdout


def test_a_guarded_model_keeps_its_signature_and_takes_any_keyword(entry_point):
    class Model(nn.Linear):
        def forward(self, module):
            return super().forward(module)

    signature = inspect.signature(model := Model(2, 1))
    _kept = Loop(entry_point).set_up(model, sgd(model))
    assert inspect.signature(model) == signature
    assert torch.equal(model(module=X), model.forward(X))


@pytest.mark.parametrize("holder", [nn.ModuleList, lambda parts: nn.Sequential(*parts)])
def test_a_container_that_only_lists_parameters_does_not_take_the_guard_with_it(holder):
    loop, parts = Loop("patch_all"), [nn.Linear(2, 2), nn.BatchNorm1d(2)]
    optimizer = sgd(holder(parts))
    for batch in (X, NAN):
        loop.step(parts[1](parts[0](batch)).sum(), optimizer)
    assert all(map(is_finite, parts))


def test_a_model_whose_hooks_were_cleared_by_hand_is_guarded(entry_point):
    loop, model = Loop(entry_point, on_bad_index="skip"), nn.Sequential(nn.Embedding(5, 2))
    model[0]._forward_hooks = {}
    _kept, optimizer = loop.set_up(model, sgd(model))
    before = snapshot(model)
    loop.step(model[0](torch.tensor([99])).sum(), optimizer)
    assert not has_moved(model, before)


def test_a_step_on_the_meta_device_runs():
    Loop("patch_all")
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to("meta")
    optimizer = torch.optim.Adam(model.parameters())
    model(X.to("meta")).sum().backward()
    optimizer.step()
    assert len(optimizer.state) == 4


def test_a_sweeps_earlier_optimizers_do_not_count_as_several(caplog):
    loop, kept = Loop("patch_all"), []
    for batch in (X, X, NAN):
        model = nn.Linear(2, 1)
        kept.append((model, optimizer := sgd(model)))
        loop.step(model(batch).sum(), optimizer)
    assert "skipped step 1" in caplog.text and "Optimizer:" not in caplog.text
