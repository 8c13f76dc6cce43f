"""The entry points for a loop written in plain PyTorch."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from safestep import job
from safestep.backends.deepspeed_engine import is_engine
from safestep.backends.wrappers import wrapper_chain
from safestep.comm.voters import Voters
from safestep.errors import SetupError
from safestep.integrations import attach
from safestep.integrations.accelerate import unwrapped
from safestep.integrations.job_start import start_job
from safestep.integrations.plain_loops import watch_optimizers
from safestep.patches import disable_dynamo
from safestep.policy import Policy, is_switched_off
from safestep.runtime import effective_policy, job_has_started, runtime
from safestep.step.backward import check_loss
from safestep.step.guard import Adapter
from safestep.step.history import saved_state
from safestep.step.model import Models
from safestep.step.requested_skips import agree_to_skip, objection


class _ProtectedLoop(Adapter):
    records_losses = False  # the script says which losses count


class Protection:
    """The guard that `protect` returns. You do not make one yourself."""

    def __init__(self, adapter: Adapter | None) -> None:
        self._adapter = adapter
        # With SAFESTEP_ENABLE=0, a checkpoint's counters pass through as they are.
        self._inert_state = saved_state([])

    @disable_dynamo
    def check(self, loss: Tensor) -> Tensor:
        """Record whether ``loss`` is finite. Call it before each backward pass.

        It runs no collective and decides nothing. Whatever the loss is, go on to `backward()` and
        `optimizer.step()` on every rank.

        Args:
            loss: The loss of one micro-batch, before a `GradScaler` has scaled it.

        Returns:
            `loss` itself.

        Raises:
            TypeError: If `loss` is not a tensor.
        """
        if self._adapter is None:
            return loss
        if not isinstance(loss, Tensor):
            kind = type(loss).__name__
            raise TypeError(f"safestep: check() takes the loss tensor, not a {kind}.")
        check_loss(self._adapter.guards, loss)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Get the guard's state, to keep in a checkpoint. Any rank may call it alone.

        Returns:
            The skip counters and the spike history, as plain numbers that JSON can hold.
        """
        return dict(self._inert_state) if self._adapter is None else self._adapter.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state. Calling it on the first of the voting ranks is enough.

        Args:
            state: What `state_dict` returned. If it cannot be read, there is a warning, and the
                counters are not loaded.
        """
        if self._adapter is None:
            self._inert_state = state
        else:
            self._adapter.load_state_dict(state)


def protect(
    model: nn.Module,
    optimizer: Any,
    scheduler: Any = None,
    *,
    policy: Policy | None = None,
    group: Any = None,
) -> Protection:
    """Guard one model in a hand-written loop.

    From now on, the ranks vote in each `optimizer.step()`, and all skip the update if any of them
    has met a fault. Where the policy says to stop, `optimizer.step()` raises on all of them.

    It is a collective: every rank of `group` must call it at the same point, and must then call
    `optimizer.step()` as often as the others.

    Args:
        model: The model. If it has a DDP, FSDP or `torch.compile` wrapper, pass that.
        optimizer: Its optimizer, or a list of them.
        scheduler: A learning-rate scheduler to hold still on a skip, or a list of them.
        policy: The options. By default those of `patch_all()`, or else of the environment.
        group: The process group whose ranks step together. By default, all ranks.

    Returns:
        The guard. Pass each loss through its `check` before the backward pass.

    Raises:
        SetupError: If an argument is of the wrong kind, if this rank is not in `group`, or if
            DDP spans only some ranks and there is no `group`.
        PolicyError: If `policy` is no `Policy`, or the ranks have different policies.
    """
    if is_switched_off():
        return Protection(None)
    optimizers = [unwrapped(each, "optimizer") for each in _as_list(optimizer)]
    schedulers = [unwrapped(each, "scheduler") for each in _as_list(scheduler)]
    _check_arguments(model, optimizers, schedulers, group)
    start_job(effective_policy(policy))
    voters, adapter = Voters(group), _adapter_of(model)
    adapter.choose_policy(policy)
    attach.add_model(adapter, model)
    watch_optimizers()
    for each in optimizers:
        attach.add_optimizer(adapter, each, voters)
    for each in schedulers:
        attach.add_scheduler(adapter, each)
    attach.start(adapter, voters, optimizers[0])
    return Protection(adapter)


@disable_dynamo
def should_skip(value: Tensor | float | bool, *, group: Any = None) -> bool:
    """Have all ranks agree on whether to leave a step out.

    It is a collective: every rank of `group` must call it at the same point. A skip is logged and
    counts towards the budget. If there is a guard, the step's gradients are cleared too.

    Args:
        value: A loss, which asks for a skip if it is not finite, or a bool, which asks if true.
        group: The process group whose ranks decide together. By default, all ranks.

    Returns:
        True on every rank if any rank asked for a skip.

    Raises:
        SkipBudgetError: On every rank, if this is one skip too many.
        InvalidStepError: On every rank, for a non-finite loss under `on_invalid="raise"`.
        TypeError: If `value` is neither floating-point nor a bool.
    """
    if not job_has_started():
        if is_switched_off():
            return bool(objection(value)[0])
        start_job(effective_policy())
    return agree_to_skip(value, Voters(group))


def _adapter_of(model: nn.Module) -> Adapter:
    """A second protect() of one model goes on with the first one's policy and counters."""
    known = runtime[Models].by_module.get(wrapper_chain(model)[-1])
    adapters = known.adapters if known else ()
    found = next((each for each in adapters if isinstance(each, _ProtectedLoop)), None)
    return found or _ProtectedLoop()


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _check_arguments(model: Any, optimizers: list[Any], schedulers: list[Any], group: Any) -> None:
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise SetupError("safestep: protect() needs a torch optimizer as its second argument.")
    if not all(hasattr(each, "step") and not hasattr(each, "param_groups") for each in schedulers):
        raise SetupError(
            "safestep: the third argument of protect() is a scheduler. "
            "Pass several optimizers as a list."
        )
    for wrapper in wrapper_chain(model):
        if is_engine(wrapper):
            raise SetupError("safestep: for a DeepSpeed engine, call safestep.wrap_engine(engine).")
        if (
            isinstance(wrapper, nn.parallel.DistributedDataParallel)
            and group is None
            and wrapper.process_group.size() < job.world_size()
        ):
            raise SetupError(
                "safestep: this DDP model spans only some ranks, so protect() cannot tell who "
                "should vote. Pass group=, with all the ranks that step together."
            )
