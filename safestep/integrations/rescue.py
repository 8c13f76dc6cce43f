"""What Trainer's and Lightning's last saves share: whether one rank holds the whole state."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safestep.backends.deepspeed_engine import is_engine
from safestep.backends.fsdp import is_distributed_tensor, is_sharded
from safestep.backends.optimizers import parameters_of
from safestep.backends.wrappers import wrapper_chain
from safestep.comm import process_groups
from safestep.comm.voters import Voters
from safestep.integrations.handle import Handle
from safestep.recovery.rescue.last_step import LastStep
from safestep.recovery.rescue.rescue import Rescue
from safestep.recovery.rescue.survivor import Saver
from safestep.step.names import is_a


def start_rescue(
    saver: Saver,
    handle: Handle,
    voters: Voters,
    model: nn.Module,
    optimizers: list[Any],
    schedulers: Callable[[], Iterable[Any]],
) -> Rescue:
    """A collective. ``model`` is the outermost wrapper."""
    chain = wrapper_chain(model)
    sharding = _sharding_of(chain)
    last_step = LastStep(
        None if sharding else chain[-1],
        handle.models[0].device(),
        schedule=lambda: [getattr(each, "last_epoch", None) for each in schedulers()],
    )
    obstacle = sharding or (
        _why_ranks_differ(chain, optimizers, voters) if voters.size > 1 else None
    )
    rescue = Rescue(saver, last_step, voters, handle.policy, handle.before_save, obstacle)
    rescue.start((handle.step_number() or 1) - 1, handle.undo)
    return rescue


def _sharding_of(chain: list[nn.Module]) -> str | None:
    if any(map(is_engine, chain)):
        return "DeepSpeed's save needs every rank"
    if is_sharded(chain[0]) or any(map(is_distributed_tensor, chain[-1].parameters())):
        return "each rank holds only a shard of the model"
    return None


def _why_ranks_differ(chain: list[nn.Module], optimizers: list[Any], voters: Voters) -> str | None:
    ddp = next((each for each in chain if isinstance(each, DistributedDataParallel)), None)
    if ddp is None or ddp.process_group.size() != voters.size:
        return "the model is not under DDP on all ranks"
    if process_groups.unknown_backends([ddp.process_group]):
        return "this backend does not tell safestep whether a collective has failed"
    if any(hasattr(each, "consolidate_state_dict") for each in optimizers):
        return "each rank holds only a shard of the optimizer"
    if any(is_a(state, "PostLocalSGDState") for _, state in ddp._comm_hooks):
        return "under local SGD each rank has weights of its own"
    ignored = ddp.parameters_to_ignore
    shared = {id(each) for name, each in ddp.module.named_parameters() if name not in ignored}
    trained = (each for optimizer in optimizers for each in parameters_of(optimizer))
    if ignored or any(id(each) not in shared for each in trained):
        return "DDP does not keep all of the state equal on the ranks"
    return None
