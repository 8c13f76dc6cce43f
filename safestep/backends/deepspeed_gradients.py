"""Where each of DeepSpeed's optimizers keeps its gradients, and how it is made to skip."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from safestep.backends.grad_scaler import SMALLEST_SCALE, hold_scale_once
from safestep.parts.names import lack_of
from safestep.parts.table import DEEPSPEED
from safestep.step.decision import Action
from safestep.step.gradients import Gradients, Skipped
from safestep.step.names import is_a

# What the optimizers of all ZeRO stages must have.
_ZERO_NEEDS = (
    *("averaged_gradients", "get_param_id", "check_overflow", "_update_scale", "dtype"),
    *("loss_scaler", "get_grad_norm_direct"),
)


class EngineGradients(Gradients):
    """Without ZeRO: each rank has all gradients, in the parameters."""

    needs: tuple[str, ...] = ()

    def __init__(self, engine: Any, take_step: Callable[[], None]) -> None:
        self._engine = engine
        self._optimizer = engine.optimizer
        self._take_step = take_step
        self._grad_scaler = getattr(engine, "torch_autocast_z0_gradscaler", None)
        self._scale, self._smallest_scale = self._loss_scale()

    def step(self, vote: Callable[[], Action]) -> None:
        """Take the engine's step, with one call of ``vote`` before anything is updated."""
        if vote() is not Action.SKIP:
            self._take_step()

    def by_parameter(self) -> list[tuple[Tensor, Tensor]]:
        return [(p, p.grad) for p in self._engine.module.parameters() if p.grad is not None]

    def norm(self) -> Tensor | None:
        norm = self._scaled_norm()
        return norm if norm is None or self._scale == 1 else norm.float() / self._scale

    def _scaled_norm(self) -> Tensor | None:
        return super().norm()

    def can_overflow(self) -> bool:
        return self._scale > self._smallest_scale

    def is_skipped_by_stock(self) -> bool:
        """Old releases look for an overflow only in fp16. New ones also look at their norm."""
        optimizer = self._optimizer
        modules = (sys.modules.get(kind.__module__) for kind in type(optimizer).__mro__)
        checks_norm = any(hasattr(each, "is_invalid_grad_norm") for each in modules)
        checks_elements = getattr(optimizer, "check_grad_overflow", None)
        is_off = checks_elements is False and optimizer.dtype == torch.bfloat16
        return self.loss_scale() is not None or bool(
            checks_elements or (checks_norm and not is_off)
        )

    def has_finite_elements(self) -> bool:
        return bool(self.by_parameter()) and super().has_finite_elements()

    def loss_scale(self) -> float | None:
        is_scaled = self._grad_scaler is not None or self._engine.fp16_enabled()
        return self._scale if is_scaled else None

    def _loss_scale(self) -> tuple[float, float]:
        """The scale, and how far it may fall."""
        if self._grad_scaler is not None:
            return self._grad_scaler.get_scale(), SMALLEST_SCALE
        # Three layouts: ZeRO's scaler, and the fp16 optimizers' of new and old releases.
        optimizer = self._optimizer
        scaler = getattr(
            optimizer, "loss_scaler", getattr(optimizer, "loss_scale_config", optimizer)
        )
        is_dynamic = getattr(scaler, "dynamic", getattr(scaler, "dynamic_loss_scale", False))
        scale = getattr(scaler, "cur_scale", 1)
        smallest = getattr(scaler, "min_scale", getattr(scaler, "min_loss_scale", 1))
        return scale, smallest if is_dynamic else scale

    def discard(self) -> None:
        # The engine still takes its step, for its counters, and sees an overflow.
        self._optimizer.overflow = True
        with self._no_update():
            self._take_step()

    @contextlib.contextmanager
    def _no_update(self) -> Iterator[None]:
        if self._grad_scaler is not None:
            hold_scale_once(self._grad_scaler)
        with _replaced(self._optimizer, step=lambda *_, **__: self._clear()):
            yield

    def _clear(self) -> None:
        self._engine.zero_grad()


class _Bf16Gradients(EngineGradients):
    """``BF16_Optimizer`` accumulates in float32 buffers of its own."""

    needs = ("bf16_groups", "fp32_groups_gradients", "clear_hp_grads", "clear_lp_grads")

    def by_parameter(self) -> list[tuple[Tensor, Tensor]]:
        groups = zip(
            self._optimizer.bf16_groups, self._optimizer.fp32_groups_gradients, strict=True
        )
        return [pair for group in groups for pair in zip(*group, strict=False)]

    def _clear(self) -> None:
        self._optimizer.clear_hp_grads()
        self._optimizer.clear_lp_grads()


class _ZeroGradients(EngineGradients):
    """ZeRO 1 and 2: each rank has a partition. With offload, it has each parameter's norm."""

    needs: tuple[str, ...] = (
        *_ZERO_NEEDS,
        "scaled_global_norm",
        "params_in_partition",
        "cpu_offload",
    )
    _all_norms = "scaled_global_norm"
    # One for each group, from DeepSpeed's own pass over the gradients.
    _norms: list[Tensor] | None = None

    def step(self, vote: Callable[[], Action]) -> None:
        """Vote within the optimizer's step, as soon as it has a norm or has seen an overflow."""
        optimizer = self._optimizer
        if not self._has_norm_before_any_change():
            return super().step(vote)
        norms = self._norms = []
        norm_of_group, update_scale = optimizer.get_grad_norm_direct, optimizer._update_scale
        all_norms = getattr(optimizer, self._all_norms)
        self._scaler_state = dict(vars(optimizer.loss_scaler))
        has_voted = False

        def vote_now() -> None:
            nonlocal has_voted
            has_voted = True
            hooks.close()
            if vote() is Action.SKIP:
                raise Skipped

        def note_norm(*args: Any, **kwargs: Any) -> Tensor:
            norms.append(norm_of_group(*args, **kwargs))
            return norms[-1]

        def vote_after_norms(*args: Any, **kwargs: Any) -> Any:
            result = all_norms(*args, **kwargs)
            vote_now()
            return result

        def vote_on_overflow(has_overflow: bool = False) -> None:
            if has_overflow:  # no norm will follow, and the gradients are about to be cleared
                norms.append(torch.tensor(torch.inf))
                vote_now()
            update_scale(has_overflow)

        replacements: dict[str, Any] = {
            "get_grad_norm_direct": note_norm,
            self._all_norms: vote_after_norms,
            "_update_scale": vote_on_overflow,
        }
        with contextlib.suppress(Skipped), contextlib.ExitStack() as hooks:
            hooks.enter_context(_replaced(optimizer, **replacements))
            self._take_step()
        if not has_voted:
            DEEPSPEED.switch_off(lack_of("deepspeed", f"a step() that calls {self._all_norms}"))
        return None

    def _has_norm_before_any_change(self) -> bool:
        optimizer = self._optimizer
        return (
            type(optimizer).__name__ in ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3")
            and not self._layout()[1]  # offload has each parameter's norm already
            and getattr(optimizer, "compute_grad_norm", True)
            and not getattr(optimizer, "use_muon", False)  # its momentum moves before the norm
        )

    def _scaled_norm(self) -> Tensor | None:
        if self._norms is None:
            return super()._scaled_norm()
        norms = torch.stack(self._norms)
        # DeepSpeed writes -1 for a norm that is not finite.
        return torch.linalg.vector_norm(norms.masked_fill_(norms < 0, torch.inf))

    def discard(self) -> None:
        if self._norms is not None:  # old releases count a good step before they take the norm
            vars(self._optimizer.loss_scaler).update(self._scaler_state)
        super().discard()

    def _layout(self) -> tuple[list[list[Tensor]], bool]:
        return self._optimizer.params_in_partition, self._optimizer.cpu_offload

    def by_parameter(self) -> list[tuple[Tensor, Tensor]]:
        optimizer, (groups, is_offloaded) = self._optimizer, self._layout()
        if is_offloaded:
            norms = optimizer.norm_for_param_grads
            pairs = ((p, norms.get(optimizer.get_param_id(p))) for group in groups for p in group)
            return [(p, torch.as_tensor(norm).float()) for p, norm in pairs if norm is not None]
        return [
            pair
            for index, group in enumerate(groups)
            for pair in zip(group, _unpadded(optimizer.averaged_gradients.get(index)), strict=False)
        ]

    @contextlib.contextmanager
    def _no_update(self) -> Iterator[None]:
        # Only the optimizer's own overflow branch clears all of its accumulation buffers, and
        # it looks for an overflow only in fp16.
        with _replaced(
            self._optimizer,
            dtype=torch.float16,
            check_grad_overflow=True,
            check_overflow=lambda *_, **__: setattr(self._optimizer, "overflow", True),
            _update_scale=lambda *_, **__: None,
        ):
            yield


class _Zero3Gradients(_ZeroGradients):
    needs = (*_ZERO_NEEDS, "_get_norm_groups", "fp16_groups", "offload_optimizer")
    _all_norms = "_get_norm_groups"

    def _layout(self) -> tuple[list[list[Tensor]], bool]:
        return self._optimizer.fp16_groups, self._optimizer.offload_optimizer


def gradients_kind(optimizer: Any) -> type[EngineGradients]:
    if is_a(optimizer, "DeepSpeedZeroOptimizer_Stage3"):
        return _Zero3Gradients
    if is_a(optimizer, "DeepSpeedZeroOptimizer"):
        return _ZeroGradients
    return _Bf16Gradients if is_a(optimizer, "BF16_Optimizer") else EngineGradients


def _unpadded(gradients: list[Tensor] | None) -> list[Tensor]:
    return [each for each in gradients or () if not getattr(each, "_zero_padding", False)]


@contextlib.contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)
