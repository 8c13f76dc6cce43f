"""What one rank decides by itself takes effect on all: stopping, saving, running out of data."""

import collections
import os

import pytest
import torch
import torch.distributed as dist

from safestep.comm.voters import Voters
from tests.contract.fronts import Parts, loader_of, make_lightning, make_trainer
from tests.contract.setups import older
from tests.contract.toy import Plan, Setup
from tests.harness import run_job, run_ranks

PLAN = Plan(windows=tuple(range(1, 7)))


class Stream(torch.utils.data.IterableDataset):
    """Rank 1 has five micro-batches in each epoch, and the other ranks have twelve."""

    def __iter__(self):
        return iter(PLAN.batches()[: 5 if dist.get_rank() == 1 else None])


def stream():
    return torch.utils.data.DataLoader(Stream(), batch_size=None)


def trainer_with_requests(requests, asking_ranks, way_in="explicit"):
    import transformers

    events = []

    class Asking(transformers.TrainerCallback):
        def ask(self, event, state, control):
            if dist.get_rank() in asking_ranks and (event, state.global_step) in requests:
                setattr(control, requests[event, state.global_step], True)

        def on_step_end(self, args, state, control, **_):
            self.ask("step", state, control)

        def on_substep_end(self, args, state, control, **_):
            self.ask("substep", state, control)

        def on_log(self, args, state, control, **_):
            self.ask("log", state, control)

        def on_evaluate(self, args, state, control, **_):
            events.append(("evaluated", state.global_step))
            self.ask("evaluate", state, control)

        def on_save(self, args, state, control, **_):
            events.append(("saved", state.global_step))

    setup = Setup("trainer", "ddp")
    trainer = make_trainer(setup, PLAN.but(way_in=way_in), Parts(), callbacks=[Asking()])
    trainer.get_eval_dataloader = lambda *_: loader_of(Plan(windows=(9,)))
    trainer.args.prediction_loss_only = True
    trainer.train()
    return events, trainer.state.global_step


@pytest.mark.parametrize("asking_ranks", [(1,), (0, 1)])
def test_trainer_callbacks_on_one_rank_take_effect_on_all_at_that_step(asking_ranks):
    requests = {
        ("step", 1): "should_save",
        ("step", 2): "should_evaluate",
        ("evaluate", 2): "should_save",
        ("log", 3): "should_evaluate",
        ("step", 4): "should_training_stop",
    }
    expected = [("saved", 1), ("evaluated", 2), ("saved", 2), ("evaluated", 3)], 4
    assert run_ranks(trainer_with_requests, requests, asking_ranks) == [expected] * 2


def test_a_trainer_stop_within_a_window_is_shared():
    requests = {("substep", 2): "should_training_stop"}
    assert run_ranks(trainer_with_requests, requests, (0,)) == [([], 2)] * 2


def trainer_with_one_hook(hook, stops_at=None):
    """Returns the steps, the micro-batches and the roll calls. Rank 1 alone has the hook."""
    import transformers

    counts = collections.Counter()

    def ask(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == stops_at

    def micro_batch_begins(*_):
        counts["micro-batches"] += 1
        if hook == "on_save" and dist.get_rank() == 1:  # as a signal handler might, at any time
            ask(None, None, trainer.state, trainer.control)

    def counted(voters, flags, count=Voters.count):
        counts["roll calls"] += 1
        return count(voters, flags)

    Voters.count = counted
    callbacks = [type("Asking", (transformers.TrainerCallback,), {hook: ask})()] * dist.get_rank()
    plan = Plan(windows=(1, 2, 3), accumulation=4)
    setup, quiet = Setup("trainer", "ddp"), {"logging_strategy": "no"}
    trainer = make_trainer(setup, plan, Parts(), callbacks=callbacks, **quiet)
    trainer.model.register_forward_pre_hook(micro_batch_begins)
    trainer.train()
    return trainer.state.global_step, counts["micro-batches"], counts["roll calls"]


@pytest.mark.parametrize(
    ("hook", "for_each_step"), [("on_step_end", 1), ("on_step_begin", 2), ("on_substep_end", 4)]
)
def test_trainer_holds_roll_calls_only_where_a_callback_can_ask(hook, for_each_step):
    for steps, _, roll_calls in run_ranks(trainer_with_one_hook, hook):
        assert steps == 3
        assert 0 <= roll_calls - 3 * for_each_step <= 4  # the rest are the epoch's, and the end's


@pytest.mark.parametrize(
    ("hook", "stops_at", "expected"),
    [("on_epoch_begin", 0, (0, 1)), ("on_step_begin", 1, (1, 5)), ("on_save", 1, (2, 8))],
)
def test_a_trainer_stop_is_shared_without_a_roll_call_for_each_micro_batch(
    hook, stops_at, expected
):
    assert [each[:2] for each in run_ranks(trainer_with_one_hook, hook, stops_at)] == [expected] * 2


def test_stock_trainer_hangs_when_one_rank_stops():
    request = {("step", 2): "should_training_stop"}
    assert run_job(trainer_with_requests, request, (1,), None, deadline_s=6).timed_out


def trainer_on_stream(way_in):
    trainer = make_trainer(Setup("trainer", "ddp"), PLAN.but(way_in=way_in), Parts(), stream())
    trainer.train()
    return trainer.state.global_step, trainer.model.head.weight.tolist()


@pytest.mark.skipif(older("transformers", "4.46"), reason="Trainer has no get_batch_samples")
def test_trainer_ranks_end_the_epoch_where_the_first_runs_out_of_data():
    job = run_job(trainer_on_stream, "explicit")
    assert job.exit_codes == [0, 0], job.output
    assert job.results[0] == job.results[1]
    assert "rank 1 ran out of data first, so all ranks end the epoch here" in job.outputs[0]


@pytest.mark.skipif(not older("transformers", "4.46"), reason="Trainer has get_batch_samples")
def test_an_old_trainer_says_that_it_cannot_end_epochs_together():
    assert (
        "runs out of data ends no epoch"
        in run_job(trainer_on_stream, "explicit", deadline_s=15).output
    )


def lightning_with_request(hook, action, folder):
    import lightning.pytorch as pl

    def ask(self, trainer, *_):
        if trainer.global_rank == 1 and trainer.global_step == (6 if "epoch" in hook else 2):
            if action == "stop":
                trainer.should_stop = True
            elif not os.path.exists(f"{folder}/asked.ckpt"):
                trainer.save_checkpoint(f"{folder}/asked.ckpt")

    parts, callback = Parts(), type("Asking", (pl.Callback,), {hook: ask})()
    trainer = make_lightning(Setup("lightning", "ddp"), PLAN, parts, [callback], max_epochs=2)
    trainer.fit(parts.model, loader_of(PLAN))
    return trainer.global_step


@pytest.mark.parametrize(
    ("hook", "steps"),
    [("on_train_batch_end", 2), ("on_train_batch_start", 2), ("on_train_epoch_end", 6)],
)
def test_a_lightning_stop_on_one_rank_stops_all(hook, steps, tmp_path):
    assert run_ranks(lightning_with_request, hook, "stop", tmp_path) == [steps] * 2


def test_a_lightning_checkpoint_asked_for_on_one_rank_is_saved(tmp_path):
    assert run_ranks(lightning_with_request, "on_train_batch_end", "save", tmp_path) == [12] * 2
    assert torch.load(tmp_path / "asked.ckpt", weights_only=False)["global_step"] == 2


def lightning_on_stream():
    parts = Parts()
    trainer = make_lightning(Setup("lightning", "ddp"), PLAN, parts, max_epochs=2)
    trainer.fit(parts.model, stream())
    return trainer.global_step, parts.model.toy.head.weight.tolist()


def test_lightning_ranks_end_the_epoch_where_the_first_runs_out_of_data():
    job = run_job(lightning_on_stream)
    assert job.exit_codes == [0, 0], job.output
    assert job.results[0] == job.results[1]
    assert job.results[0][0] == 6
    assert job.output.count("rank 1 ran out of data first") == 2
