"""One optimizer's accumulation window: all that one rank has seen since the last one ended."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safestep.comm.voters import Voters
from safestep.diagnostics import quietly
from safestep.step import batches
from safestep.step.evidence import BackwardPass, Batch, ForwardPass, Loss
from safestep.step.faults import Cause
from safestep.step.gradients import local_values, total_norm
from safestep.step.model import GuardedModel

# Batches are kept so that a bad one can be described. Past this, only their rows' flags are.
_MOST_KEPT_BYTES = 32 * 2**20
# The same, while save_batches wants whole ones.
_MOST_SAVED_BYTES = 512 * 2**20
_MOST_LOSSES_DESCRIBED = 4
# An optimizer that never steps must not gather evidence for ever.
_MOST_RECORDS = 4096
_MOST_LOOKUPS = 2**17
_MOST_FLAG_BYTES = 32 * 2**20
# A vote needs only the last pass's norms, but an earlier one may be another optimizer's last.
_PASSES_WITH_NORMS = 8

GradientMark = tuple[int, int] | None
_notes_of, _is_shared = operator.attrgetter("notes"), operator.attrgetter("is_shared")
_current_of, _gradient_of = operator.attrgetter("current"), operator.attrgetter("grad")


def marks_of(parameters: list[Tensor]) -> list[GradientMark]:
    """A mark changes whenever the gradient is replaced or written to, except through ``.data``."""
    marks: list[GradientMark] = []
    for gradient in map(_gradient_of, parameters):
        marks.append(None if gradient is None else (id(gradient), gradient._version))
    return marks


def have_changed(parameters: list[Tensor], marks: list[GradientMark]) -> bool:
    """The first parameter nearly always settles it."""
    for parameter, mark in zip(parameters, marks, strict=True):
        gradient = parameter.grad
        if mark != (None if gradient is None else (id(gradient), gradient._version)):
            return True
    return False


class _Sample(NamedTuple):
    """One parameter as the last backward pass left it. It stands for all of them."""

    parameter: Tensor
    mark: GradientMark
    weight_version: int


class Step:
    def __init__(self, checked: Iterable[Loss] = ()) -> None:
        self.forwards: list[ForwardPass] = []
        self.backwards: list[BackwardPass] = []
        self.losses: list[Loss] = []
        # Losses that went through check(), and wait for their backward pass.
        self.checked = list(checked)
        # The backward pass whose gradients are now in place.
        self.last_backward: BackwardPass | None = None
        self.reduced_over: Voters | None = None
        # Set when this window's fate is settled already, as by another optimizer on its loss.
        self.inherits_skip = False
        self.is_pipelined = False
        # Whether an early vote has carried all the losses and lookups that are here now.
        self.is_in_early_vote = False
        self.reduction_undos: Sequence[Callable[[], None]] = ()
        self._sample: _Sample | None = None
        self._kept_bytes = self._flag_bytes = self._lookups = 0
        # Before each later backward pass: how many losses there were, and whether their
        # gradients were still in place. The flags stay on the device.
        self._still_there: list[tuple[int, Tensor]] = []

    def add_check(self, loss: Loss) -> None:
        if self.checked and (earlier := self.checked[-1].batch) is not loss.batch:
            self._limit(earlier, _MOST_KEPT_BYTES)  # no backward pass has followed it
        self.checked.append(loss)
        if len(self.checked) > _MOST_RECORDS:
            del self.checked[0]

    def add_forwards(self, forwards: Iterable[ForwardPass | None]) -> None:
        for each in forwards:
            if each is not None and each not in self.forwards:
                self.forwards.append(each)
                self._lookups += len(each.indices.entries)
                self.is_in_early_vote = False

    def add_backward(
        self,
        backward: BackwardPass,
        models: list[GuardedModel],
        losses: list[Loss],
        parameters: list[Tensor],
    ) -> None:
        if len(self.backwards) >= _MOST_RECORDS or self._lookups >= _MOST_LOOKUPS:
            self._keep_only_faults()
        if len(self.backwards) >= _PASSES_WITH_NORMS:
            self.backwards[-_PASSES_WITH_NORMS].norms_before_clipping.clear()
        self.backwards.append(backward)
        self.last_backward, self.is_in_early_vote = backward, False
        self.add_forwards(map(_current_of, models))
        self.losses += losses
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                mark = id(gradient), gradient._version
                self._sample = _Sample(parameter, mark, parameter._version)
                break

    def limit_kept_batches(self, saves_them: bool) -> None:
        """Call it when the next micro-batch begins."""
        self._limit(self.forwards[-1].batch, _MOST_SAVED_BYTES if saves_them else _MOST_KEPT_BYTES)

    def gradients_were_cleared(self, parameters: Callable[[], list[Tensor]]) -> bool:
        """Reads from the device only if the script has edited gradients in place."""
        sample = self._sample
        if sample is None or not have_changed([sample.parameter], [sample.mark]):
            return False
        own = sample.parameter.grad
        if own is None or not local_values(own).any():
            gradients = [each.grad for each in parameters() if each.grad is not None]
            if not total_norm(gradients):
                return True
        self._sample = sample._replace(mark=marks_of([sample.parameter])[0])
        return False

    def look_for_cleared_gradients(self, parameters: list[Tensor]) -> None:
        """Call it before a backward pass. ``grad.data.zero_()`` leaves no mark on the host."""
        gradients = (each.grad for each in parameters if each.grad is not None)
        if self.losses and (smallest := min(gradients, key=Tensor.numel, default=None)) is not None:
            self._still_there.append((len(self.losses), local_values(smallest).any()))

    def forget_cleared_losses(self) -> None:
        """After an alarm: drop the losses whose gradients the script has cleared."""
        cleared = max((count for count, flag in self._still_there if not flag), default=0)
        self._still_there = []
        # A loss that was dropped, or that had no labels, left zeros by itself.
        kept = [
            loss
            for loss in self.losses[:cleared]
            if loss.dropped or loss.batch.flags().has_no_supervision()
        ]
        self.losses = kept + self.losses[cleared:]

    def weights_have_changed(self) -> bool:
        sample = self._sample
        return sample is not None and sample.parameter._version != sample.weight_version

    def seal(self, models: list[GuardedModel]) -> None:
        """Before the vote: add what has had no backward pass, or none that could be seen."""
        for model in models:
            if model.current is not None and model.current not in self.forwards:
                self.add_forwards([model.current])
        if self.checked:
            self.losses += [loss for loss in self.checked if not loss.passed_over]
            self.checked, self.is_in_early_vote = [], False

    def is_shared(self) -> bool:
        """Whether another optimizer's step was given any of its backward passes or losses."""
        return any(map(_is_shared, self.backwards)) or any(map(_is_shared, self.losses))

    def is_part_of(self, evidence: set[object]) -> bool:
        """Whether all of its backward passes and losses are among another step's."""
        own: list[object] = [*self.backwards, *self.losses]
        if self.checked:
            own += [loss for loss in self.checked if not loss.passed_over]
        return bool(own) and evidence.issuperset(own)

    def has_known_fault(self) -> bool:
        """Whether the host knows of one without reading from the device."""
        return self.inherits_skip or any(map(_notes_of, self.forwards))

    def notes(self) -> list[tuple[str, str]]:
        return [(cause.value, text) for each in self.forwards for cause, text in each.notes]

    def loss_magnitude(self, device: torch.device) -> Tensor | None:
        """The total of the losses' absolute values, as a new float32 on the device."""
        if len(self.losses) <= 1:
            return self.losses[0].scalar.to(device, torch.float32).abs() if self.losses else None
        scalars = [loss.scalar.to(device, torch.float32) for loss in self.losses]
        return torch.stack(scalars).abs().sum()

    def first_bad_index(self) -> dict[str, Any] | None:
        return next(filter(None, (each.indices.first_fault() for each in self.forwards)), None)

    def bad_batches(self) -> list[tuple[int, Batch]]:
        numbered = enumerate(self.losses, 1)
        return [(number, loss.batch) for number, loss in numbered if loss.is_bad()]

    def report(self, gradients_are_finite: bool) -> dict[str, Any]:
        """Read the evidence back from the device, as JSON."""
        values = [abs(float(loss.scalar)) for loss in self.losses]
        bad = [
            (number, value)
            for number, value in enumerate(values, 1)
            if not math.isfinite(value) and self.losses[number - 1].is_bad()
        ]
        is_unsupervised = (
            bool(values)
            and not any(value > 0 for value in values)
            and all(loss.batch.flags().has_no_supervision() for loss in self.losses)
        )
        return {
            "micro_batches": len(values),
            "dropped": sum(loss.dropped for loss in self.losses),
            "bad_losses": len(bad),
            "bad_losses_without_labels": sum(
                self._lacks_labels(self.losses[number - 1].batch, gradients_are_finite)
                for number, _ in bad
            ),
            "losses": [
                {
                    "micro_batch": number,
                    "value": "NaN" if math.isnan(value) else "infinite",
                    **self.losses[number - 1].batch.report(),
                }
                for number, value in bad[:_MOST_LOSSES_DESCRIBED]
            ],
            "unsupervised": is_unsupervised,
            "batch": self._suspect_batch(is_unsupervised),
            "notes": self.notes(),
            "index": self.first_bad_index(),
            "inherits_skip": self.inherits_skip,
        }

    def noted_batch(self) -> Batch | None:
        """The batch of the first fault that the host saw, if it is sure which that is."""
        noted = next((each for each in self.forwards if each.notes), None)
        if noted is not None and noted.batch.value is None and noted.notes[0][0] is Cause.LOSS:
            # should_skip(loss) is about the pass that waits for its backward pass.
            waiting = (each for each in self.forwards if not each.has_backward)
            noted = next((each for each in waiting if each.batch.value is not None), None)
        return None if noted is None or noted.batch.value is None else noted.batch

    def _lacks_labels(self, batch: Batch, gradients_are_finite: bool) -> bool:
        """A hand-written loop may give its labels to the loss alone, and ignore any value."""
        own = (each.indices for each in self.forwards if each.batch is batch)
        return batch.flags().has_no_supervision() or (
            gradients_are_finite and any(each.had_loss_without_labels() for each in own)
        )

    def _suspect_batch(self, is_unsupervised: bool) -> dict[str, Any] | None:
        """For the faults that come with no bad loss."""
        with quietly():
            for each in self.forwards:
                if fault := each.indices.first_fault():
                    return each.batch.origin(batches.rows_holding(each.batch.value, fault))
            if batch := self.noted_batch() or (is_unsupervised and self.losses[0].batch):
                return batch.report()
        return None

    def _limit(self, batch: Batch, most_bytes: int) -> None:
        if batch.value is None:
            return
        self._kept_bytes += batch.size()
        if self._kept_bytes > most_bytes:
            batch.keep_only_flags()
            self._flag_bytes += batch.size()
        if self._flag_bytes > _MOST_FLAG_BYTES:
            self._keep_only_faults()

    def _keep_only_faults(self) -> None:
        self._flag_bytes, self._lookups, self.checked = 0, 0, self.checked[-1:]
        self.backwards = self.backwards[-1:]
        self.forget_cleared_losses()
        self.losses = [loss for loss in self.losses if loss.is_bad()][:1]
        faulty = [each for each in self.forwards if each.notes or each.indices.first_fault()]
        self.forwards = faulty[:1]
