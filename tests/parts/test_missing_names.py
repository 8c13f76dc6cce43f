"""A release without one of the private names that we use, beside stock."""

import functools
import inspect
import math
import os
import re
import sys

import pytest
import torch.distributed as dist

from safestep.parts import table
from tests.harness import launch, run_job, run_ranks
from tests.parts import jobs
from tests.parts.renaming import SUFFIX, take_away, turn_on
from tests.parts.test_inventory import ALL, HARMLESS

LIGHTNING, OLD_LIGHTNING = table.LIGHTNING.values()
# A job of the kind that uses each part. Other parts are used by `plain`.
JOBS = {
    **dict.fromkeys([table.ACCELERATE, table.ACCELERATE_SAVES], "accelerate"),
    **dict.fromkeys([table.TRAINER, table.TRAINER_SAVES, table.TRAINER_RECOVERY], "trainer"),
    **dict.fromkeys(vars(LIGHTNING).values(), "lightning"),
    **dict.fromkeys(vars(OLD_LIGHTNING).values(), "pytorch_lightning"),
    table.DEEPSPEED: "deepspeed",
    table.ZERO3_LOADING: "pretrained",
    table.LOADER_WORKERS: "lightning",
    table.RECOVERY: "trainer",
    table.OUT_OF_MEMORY: "trainer",
    table.TRAINER_ROLLBACK: "trainer",
}
# The part without which a job's steps are as in stock.
GUARDS = {
    "accelerate": table.ACCELERATE,
    "trainer": table.TRAINER,
    "lightning": LIGHTNING.steps,
    "pytorch_lightning": OLD_LIGHTNING.steps,
    "deepspeed": table.DEEPSPEED,
    "zero2": table.DEEPSPEED,
}
RECOVERIES = table.RECOVERY, table.TRAINER_RECOVERY, LIGHTNING.recovery, OLD_LIGHTNING.recovery
RECOVER = {"SAFESTEP_RECOVER": "1"}
ROLLBACKS = table.TRAINER_ROLLBACK, LIGHTNING.rollback, OLD_LIGHTNING.rollback
_EXHAUSTIVE = pytest.mark.exhaustive


def private_names_of(part):
    """Either of two choices will do, and which one is there depends on the release."""
    paths = " ".join(name.partition("(")[0] for name in part.names if " or " not in name)
    # A torch without these bindings has no process groups, so their absence counts as no lack.
    return sorted(set(re.findall(r"\b_(?!_)\w+", paths)) - {"_distributed_c10d"})


def needs(part, name):
    return name in private_names_of(part) or any(needs(each, name) for each in part.requires)


def run_both(job):
    return [getattr(jobs, job)(spoiled) for spoiled in (False, True)]


def run_without(name, job, ranks=None, asked=False):
    if ranks is None or int(os.environ["RANK"]) in ranks:
        take_away(name)
    turn_on(asked)
    return run_both(job)


@functools.cache
def stock(job, world):
    return run_ranks(run_both, job, world=world, backend=None)


def assert_trains(done, job, is_guarded):
    """A healthy run is stock's. One with a NaN is stock's too, unless its guard is still on."""
    assert not done.timed_out and not any(done.exit_codes), done.output
    for (healthy, spoiled), theirs in zip(done.results, stock(job, len(done.results)), strict=True):
        assert healthy == theirs[0]
        if is_guarded:
            assert all(map(math.isfinite, spoiled)) and "skipped step" in done.output
        else:
            assert repr(spoiled) == repr(theirs[1])
            assert "guarding" not in done.output and "skipped step" not in done.output


def parts_said_to_be_off(done, name):
    said = re.findall(rf"safestep: (.*) is off, as .*{name}{SUFFIX}.*, which \w+ \d", done.output)
    assert len(said) == len(set(said)) == done.output.count(" is off, as "), done.output
    return said


def error_of(name, job, **options):
    try:
        run_without(name, job, **options)
    except Exception as error:  # of the copy of safestep that this rank has imported
        return f"{type(error).__name__}: {error}"
    return None


def check_without(name, job, world, ranks=None):
    done = run_job(run_without, name, job, ranks, world=world, backend=None, deadline_s=45)
    assert_trains(done, job, is_guarded=not needs(GUARDS.get(job, table.STEPS), name))
    return parts_said_to_be_off(done, name)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("part", "name"),
    [
        pytest.param(part, name, id=f"{JOBS.get(part, 'plain')}-{name}")
        for part in table.PARTS
        for name in private_names_of(part)
        if part is not table.PIPELINES  # it has a test of its own
    ],
)
def test_each_name_in_turn(part, name):
    job = JOBS.get(part, "plain")
    is_for_an_option = part in (*RECOVERIES, *ROLLBACKS, table.OUT_OF_MEMORY)
    assert check_without(name, job, world=2) or is_for_an_option
    if not part.is_extra:
        env = RECOVER if part in RECOVERIES else {}
        env = {"SAFESTEP_ON_DIVERGENCE": "rollback"} if part in ROLLBACKS else env
        env = {"SAFESTEP_ON_OUT_OF_MEMORY": "split"} if part is table.OUT_OF_MEMORY else env
        # With one rank, Lightning's handlers stay as they are.
        world = 2 if part in (LIGHTNING.stops, OLD_LIGHTNING.stops) else 1
        asking = functools.partial(error_of, asked=not env)
        for error in run_ranks(asking, name, job, world=world, backend=None, env=env):
            assert re.match(rf"SetupError: .*{name}{SUFFIX}.*, which \w+ \d", str(error))


@pytest.mark.exhaustive
@pytest.mark.parametrize("job", ["plain", "trainer", "lightning", "fabric"])
@pytest.mark.parametrize(
    "name", sorted({name for names, _ in HARMLESS.values() for name in names} - {ALL})
)
def test_each_harmless_name_in_turn(name, job):
    if any(name in private_names_of(part) for part in table.PARTS):
        pytest.skip("another module needs a name that is spelt alike")
    assert check_without(name, job, world=2) == []


@pytest.mark.parametrize(
    ("name", "job", "part"),
    [
        ("_disable_dynamo", "plain", table.BASE),
        ("_get_default_timeout", "plain", table.TIMEOUTS),
        ("_builtins", "plain", table.INDICES),
        ("_next_index", "plain", table.SAMPLES),
        ("_is_tracing", "trainer", table.STEPS),
        ("_globalstep_last_logged", "trainer", table.TRAINER),
        ("_push_from_checkpoint", "trainer", table.TRAINER_SAVES),
        ("_dataloaders", "accelerate", table.ACCELERATE),
        ("_batches_that_stepped", "lightning", LIGHTNING.steps),
        ("_take_model_step", "deepspeed", table.DEEPSPEED),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_only_the_part_that_needs_a_name_is_off(name, job, part):
    assert check_without(name, job, world=2) == [part.what]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "job", "rank"),
    [
        ("_is_tracing", "plain", 1),
        ("_disable_dynamo", "plain", 0),
        ("_update_default_pg", "plain", 1),
        ("_prepare_inputs", "trainer", 1),
        ("_schedulers", "accelerate", 0),
        ("_data_fetcher", "lightning", 1),
        ("_get_norm_groups", "zero2", 1),
    ],
)
def test_a_name_that_one_host_lacks_switches_the_part_off_on_all(name, job, rank):
    assert len(check_without(name, job, world=2, ranks=[rank])) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "_stage",
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("_stages", "_has_backward")),
    ],
)
def test_a_pipeline_trains_without_its_vote(name):
    pipelining = pytest.importorskip("torch.distributed.pipelining")
    inputs = inspect.signature(pipelining.PipelineStage).parameters["input_args"]
    if inputs.default is inputs.empty:
        pytest.skip("this torch cannot infer the shapes of a stage")
    done = run_job(run_without, name, "pipeline", backend=None)
    assert done.results == stock("pipeline", 2), done.output
    assert parts_said_to_be_off(done, name) == [table.PIPELINES.what]


@pytest.mark.slow
def test_a_name_that_has_a_public_twin_switches_nothing_off():
    if not hasattr(dist.ProcessGroup, "get_group_store"):
        pytest.skip("this torch has no other way to the store")
    assert check_without("_get_default_store", "plain", world=2) == []


def rename_in_trainer(old, new):
    """As a release would, so that Trainer itself still works."""
    from transformers import Trainer

    for function in map(inspect.unwrap, filter(inspect.isfunction, vars(Trainer).values())):
        names = tuple(new if each == old else each for each in function.__code__.co_names)
        function.__code__ = function.__code__.replace(co_names=names)
    if old in vars(Trainer):
        setattr(Trainer, new, vars(Trainer)[old])
        delattr(Trainer, old)


def rename_after_the_start(name):
    turn_on()
    make_world_and_wait()
    if dist.get_rank() == 1:
        rename_in_trainer(name, name + SUFFIX)
    return [jobs.trainer(False), jobs.trainer(True)]


def make_world_and_wait():
    jobs.make_world()
    dist.barrier()


@pytest.mark.slow
def test_a_lack_that_shows_after_the_world_group_is_made_reaches_all_ranks():
    """As for a framework that is imported later. Here the framework itself is changed."""
    done = run_job(rename_after_the_start, "_load_optimizer_and_scheduler", backend=None)
    assert_trains(done, "trainer", is_guarded=False)
    assert done.output.count("Trainer's steps is off, as on rank 1 it needs") == 1


def train_with_new_parameters():
    from transformers import Trainer

    source = "def _save_optimizer_and_scheduler(self, state, output_dir=None): pass"
    exec(source, vars(sys.modules[Trainer.__module__]), changed := {})
    Trainer._save_optimizer_and_scheduler = changed["_save_optimizer_and_scheduler"]
    turn_on()
    return [*run_both("trainer"), jobs.fabric(True)]


def test_changed_parameters_switch_a_part_off_and_other_loops_stay_guarded():
    done = run_job(train_with_new_parameters, world=1, backend=None)
    assert done.output.count("_save_optimizer_and_scheduler(output_dir, ...), which") == 1
    ((healthy, spoiled, other_loop),) = done.results
    assert repr([healthy, spoiled]) == repr(stock("trainer", 1)[0])
    assert all(map(math.isfinite, other_loop))


@pytest.mark.parametrize(
    ("name", "job", "asked", "env", "says"),
    [
        ("_builtins", "plain", True, {}, "cannot guard this run"),
        ("_prepare_inputs", "trainer", True, {}, "cannot guard this run"),
        ("_load_rng_state", "trainer", False, RECOVER, "the option recover cannot work"),
        ("_data_fetcher", "lightning", False, RECOVER, "the option recover cannot work"),
        ("_get_default_timeout", "plain", False, {"SAFESTEP_TIMEOUT": "99"}, "the option timeout"),
    ],
)
def test_asking_makes_it_an_error(name, job, asked, env, says):
    asking = functools.partial(error_of, asked=asked)
    (error,) = run_ranks(asking, name, job, world=1, backend=None, env=env)
    assert re.match(rf"SetupError: safestep: {says}.*{name}{SUFFIX}.*, which \w+ \d", str(error))


def name_protect_without(name):
    take_away(name)
    import safestep

    with pytest.raises(safestep.SetupError, match=f"needs torch.{name}{SUFFIX}, which torch 2"):
        safestep.protect  # noqa: B018


def test_an_entry_point_whose_import_would_fail_names_what_is_missing():
    run_ranks(name_protect_without, "_disable_dynamo", world=1, backend=None)


def test_the_warning_can_be_silenced_and_an_option_that_is_off_does_not_ask():
    env = {"SAFESTEP_SILENCE": "part-off", "SAFESTEP_RECOVER": "0"}
    done = run_job(run_without, "_prepare_inputs", "trainer", world=1, backend=None, env=env)
    assert_trains(done, "trainer", is_guarded=False)
    assert "safestep:" not in done.output


def test_a_script_that_asked_trains_without_an_extra():
    done = run_job(run_without, "_next_index", "plain", None, True, world=1, backend=None)
    assert_trains(done, "plain", is_guarded=True)
    assert parts_said_to_be_off(done, "_next_index") == [table.SAMPLES.what]


@pytest.mark.slow
def test_a_name_that_our_imports_need_does_not_break_the_import_of_torch(tmp_path):
    code = (
        "from tests.parts.renaming import *; take_away('_TorchDispatchModeKey'); turn_on();"
        "import torch; print('imported', flush=True);"
        "torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1).step(); print('finished')"
    )
    output = launch([sys.executable, "-c", code], tmp_path).stdout
    assert re.fullmatch(r"imported\nsafestep: all of safestep is off, .*\nfinished\n", output)
