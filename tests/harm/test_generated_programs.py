"""Generates training programs, and runs each with and without safestep.

A healthy program ends bit-identical. A faulty one ends like the stock program with the faulty
steps left out, or raises.
"""

import copy
import io
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import safestep
from tests.harm.entry_points import ENTRY_POINTS, Loop

SKIPPED = ("nan_input", "nan_gradient", "nan_after_clipping", "nan_in_hook", "should_skip")
# Its gradients are finite, so each optimizer skips it twice in 100 steps, and then applies it.
RARE = "inf_loss"
# These look like faults. Stock trains on through them, and so must safestep.
HARMLESS = ("zero_loss", "norm_overflows", "hook_mends_nan", "caught_index_error")
BAD_INDICES = ("bad_index", "bad_label")
# The script notices these itself, before or after the backward pass, and leaves the step out.
NOTICED = ("own_check_of_loss", "own_check_after_backward")
CLEARS = ("after", "after, in place", "before backward", "by module", "by data")
INTERLUDES = ("evaluate", "average", "checkpoint", "new_optimizers", "inner_solver")


@dataclass(frozen=True)
class Round:
    """One step of each model. The fault is in one micro-batch of one model."""

    fault: str | None
    model: int
    micro_batch: int
    interlude: str | None
    interlude_is_within_window: bool


@dataclass(frozen=True)
class Program:
    entry_point: str
    on_bad_index: str
    optimizers_of_models: tuple
    interleaved: bool
    accumulation: int
    clipping: str | None
    clears: str
    calls_forward_directly: bool
    rounds: tuple

    def has_exact_buffers(self):
        """A skip may also undo the statistics of a step that the script left out just before."""
        faults = {turn.fault for turn in self.rounds}
        return not (faults & {*NOTICED} and faults & {*SKIPPED, RARE, *BAD_INDICES})


def rounds(faults):
    interludes = st.none() | st.sampled_from(INTERLUDES)
    one = st.builds(Round, faults, st.integers(0, 1), st.integers(0, 2), interludes, st.booleans())
    turns = st.lists(one, min_size=2, max_size=5).map(tuple)
    return turns.filter(lambda each: sum(turn.fault == RARE for turn in each) <= 2)


def programs(faults):
    return st.builds(
        Program,
        entry_point=st.sampled_from(ENTRY_POINTS),
        on_bad_index=st.sampled_from(["skip", "skip", "raise"]),
        optimizers_of_models=st.lists(st.integers(1, 2), min_size=1, max_size=2).map(tuple),
        interleaved=st.booleans(),
        accumulation=st.integers(1, 3),
        clipping=st.sampled_from([None, "norm", "value"]),
        clears=st.sampled_from(CLEARS),
        calls_forward_directly=st.booleans(),
        rounds=rounds(faults),
    )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.head = nn.Linear(4, 3)

    def forward(self, ids, factor):
        return self.head(self.body[1:](self.body[0](ids) * factor))


class Trainee:
    """One model, with its optimizers and schedulers."""

    def __init__(self, program, loop, number):
        self.program, self.loop, self.number, self.net = program, loop, number, Net()
        self.make_optimizers()
        self.wrapped, *self.optimizers = loop.set_up(
            self.net, *self.optimizers, schedulers=self.schedulers
        )

    def make_optimizers(self):
        is_split = self.program.optimizers_of_models[self.number] == 2
        parts = [self.net.body, self.net.head] if is_split else [self.net]
        self.optimizers = [torch.optim.AdamW(part.parameters(), lr=0.05) for part in parts]
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in self.optimizers]

    def clear(self, *when):
        if self.program.clears == "by module" and "after" in when:
            self.net.zero_grad()
        elif self.program.clears == "by data" and "after" in when:
            for parameter in self.net.parameters():
                if parameter.grad is not None:
                    parameter.grad.data.zero_()
        elif self.program.clears.partition(",")[0] in when:
            for optimizer in self.optimizers:
                optimizer.zero_grad(set_to_none="in place" not in self.program.clears)

    def step(self, seed, fault, faulty_micro_batch):
        """Yields between micro-batches, so that other models and interludes can come there."""
        for index in range(self.program.accumulation):
            own = fault if index == faulty_micro_batch % self.program.accumulation else None
            loss = self.loop.check(self.loss(seed + index, own), self.number)
            if own == "should_skip" and safestep.should_skip(loss):
                return
            if own == "own_check_of_loss":
                return self.clear("after", "before backward")
            if index == 0:
                self.clear("before backward")
            self.loop.backward(loss, self.number)
            yield
        if self.program.clipping == "norm":
            nn.utils.clip_grad_norm_(self.net.parameters(), 0.5)
        elif self.program.clipping == "value":
            nn.utils.clip_grad_value_(self.net.parameters(), 0.1)
        gradient = self.net.head.bias.grad.data
        if fault in ("nan_after_clipping", "hook_mends_nan"):
            gradient[0] = torch.nan
        elif fault == "norm_overflows":
            gradient.fill_(1e19)

        def edit_gradient(*_):
            gradient[0] = torch.nan if fault == "nan_in_hook" else 0.0

        edited = self.optimizers[:1] if fault in ("nan_in_hook", "hook_mends_nan") else []
        edited = [getattr(each, "optimizer", each) for each in edited]  # within Accelerate's
        hooks = [each.register_step_pre_hook(edit_gradient) for each in edited]
        if fault != "own_check_after_backward":
            for each in (*self.optimizers, *self.schedulers):
                each.step()
        for hook in hooks:
            hook.remove()
        return self.clear("after")

    def loss(self, seed, fault):
        torch.manual_seed(seed)
        ids, labels = torch.randint(7, (4,)), torch.randint(3, (4,))
        ids[2] = 7 if fault == "bad_index" else ids[2]
        labels[1] = -1 if fault == "bad_label" else labels[1]
        run = self.net.forward if self.program.calls_forward_directly else self.wrapped
        if fault == "caught_index_error" and self.program.on_bad_index == "raise":
            with pytest.raises(IndexError):
                run(ids + 7, 1.0)
        loss = nn.functional.cross_entropy(
            run(ids, torch.nan if fault == "nan_input" else 1.0), labels
        )
        if fault == "nan_gradient":
            loss = loss + (self.net.head.bias * 0).sqrt().sum()
        if fault == "zero_loss":
            loss = loss - loss.detach()
        return loss + torch.inf if fault in (RARE, "should_skip", *NOTICED) else loss

    def interlude(self, name, is_within_window):
        if name == "evaluate":
            with torch.no_grad():
                nn.functional.cross_entropy(
                    self.net.eval()(torch.arange(4), 1.0), torch.arange(4) % 3
                )
            self.net.train()
        elif name == "average":
            with pytest.raises(IndexError):
                copy.deepcopy(self.net)(torch.arange(4) + 7, 1.0)
        elif name == "inner_solver":
            solver = torch.optim.SGD([point := nn.Parameter(torch.ones(1))], lr=1.0)
            (point * torch.nan).sum().backward()
            solver.step()
        elif name == "checkpoint" and not is_within_window:
            torch.save(self.net.state_dict(), file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()))
            self.net.load_state_dict({key: value + 1 for key, value in saved.items()})
        elif name == "new_optimizers" and not is_within_window:
            self.make_optimizers()
            if self.loop.guards:  # nothing else tells an explicit guard of new schedulers
                safestep.protect(self.net, self.optimizers, self.schedulers)

    def state(self):
        moments = [each.state_dict()["state"] for each in self.optimizers]
        tensors = [t for each in moments for state in each.values() for t in state.values()]
        tensors += self.net.parameters()
        tensors += self.net.buffers() if self.program.has_exact_buffers() else []
        return [each.tolist() for each in tensors], [each.last_epoch for each in self.schedulers]


def run(program, is_guarded):
    """Without safestep, the steps that it would skip are left out."""
    loop = Loop(program.entry_point if is_guarded else None, on_bad_index=program.on_bad_index)
    try:
        count = len(program.optimizers_of_models)
        trainees = [Trainee(program, loop, number) for number in range(count)]
        for number, turn in enumerate(program.rounds):
            faults = [turn.fault if each == turn.model % count else None for each in range(count)]
            steps = [
                trainee.step(100 * number + 10 * trainee.number, fault, turn.micro_batch)
                for trainee, fault in zip(trainees, faults, strict=True)
                if is_guarded or fault not in (*SKIPPED, RARE, *BAD_INDICES)
            ]
            while steps:
                steps = steps[1:] if next(steps[0], "over") else steps
                steps = steps[1:] + steps[:1] if program.interleaved else steps
                if turn.interlude_is_within_window:
                    trainees[0].interlude(turn.interlude, is_within_window=True)
            trainees[-1].interlude(turn.interlude, is_within_window=False)
        return [trainee.state() for trainee in trainees]
    finally:
        safestep.unpatch_all()


quick = settings(max_examples=60, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


@pytest.mark.slow
@quick
@given(programs(st.sampled_from([None, *HARMLESS])))
def test_a_healthy_program_ends_bit_identical(program):
    assert (run(program, True), torch.rand(1)) == (run(program, False), torch.rand(1))


@quick
@given(programs(st.sampled_from([None, *SKIPPED, RARE, *BAD_INDICES, *NOTICED, *HARMLESS])))
@pytest.mark.slow
def test_a_faulty_program_ends_as_if_those_steps_were_left_out_or_raises(program):
    if program.on_bad_index == "raise" and any(
        turn.fault in BAD_INDICES for turn in program.rounds
    ):
        with pytest.raises(IndexError):
            run(program, True)
    else:
        assert run(program, True) == run(program, False)
