"""Gives an adapter its models, optimizers and schedulers, and starts their training."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from safestep import job
from safestep.backends import deepspeed_engine, updates
from safestep.backends.fsdp import is_sharded
from safestep.backends.optimizers import parameters_of
from safestep.backends.wrappers import guarded_model, holds_any, watch_forward, wrappers_of
from safestep.comm.voters import ALONE, Voters, key_of
from safestep.errors import SetupError
from safestep.events import Event, Show, emit, notices
from safestep.health.monitor import Monitor, check_after_failure
from safestep.integrations import out_of_memory
from safestep.integrations.job_start import start_job
from safestep.integrations.preflight import run_preflight
from safestep.integrations.saving.patches import watch_saves
from safestep.patches import disable_dynamo
from safestep.policy import compared_options, require_one_policy
from safestep.recovery.resuming.restart_record import note_restart
from safestep.recovery.saving.torch_save import guard_own_saves
from safestep.recovery.stopping.stops import describe_deadline, listen_for_loop
from safestep.runtime import runtime
from safestep.samples.observer import observe_batches
from safestep.step.guard import Adapter, Guard, Guards
from safestep.step.history import History
from safestep.step.model import GuardedModel, Models
from safestep.step.names import is_a
from safestep.step.schedulers import hold_on_skips
from safestep.watch.lifecycle import watch_lone_process


def add_model(adapter: Adapter, module: nn.Module) -> GuardedModel:
    if not isinstance(module, nn.Module):
        kind = type(module).__name__
        raise SetupError(f"safestep: the model must be a torch.nn.Module, not {kind}.")
    watch_saves()
    observe_batches()
    model = guarded_model(module)
    if model not in adapter.models:
        # One Accelerator may serve a whole sweep.
        adapter.models = [*(each for each in adapter.models if not each.is_freed), model]
        adapter.histories = {k: v for k, v in adapter.histories.items() if not k[0].is_freed}
        model.adapters.append(adapter)
    return model


def add_optimizer(adapter: Adapter, optimizer: Any, voters: Voters | None = None) -> None:
    """Guard an optimizer of the added models, or an engine. Free of collectives.

    Without ``voters``, each step is decided by the ranks that reduced its gradients together.
    """
    if deepspeed_engine.is_engine(optimizer):
        guard, ids = deepspeed_engine.guard_of(optimizer), set()
    else:
        guard, ids = updates.guard_of(optimizer), set(map(id, parameters_of(optimizer)))
    rivals = adapter.models if len(adapter.models) > 1 else []  # a search walks a whole model
    holders = [m for m in rivals if m.module is not None and holds_any(m.module, ids)]
    models = holders or adapter.models[-1:]
    if not guard.adapters:
        guard.observer = Monitor()
        guard_own_saves()
        guard.on_start, guard.on_first_step = _start_with_latest_adapter, _note_restart
    # The outermost entry point's model comes first, since messages are about it.
    ordered = guard.models + models if adapter.is_implicit else models + guard.models
    guard.models = list(dict.fromkeys(ordered))
    key = models[0], guard.backend.name, hash(frozenset(ids))
    history = _history_to_share(guard, adapter) or adapter.histories.get(key) or History()
    adapter.histories[key] = history
    guard.join(adapter, history, voters)
    for model in models:
        is_first = not model.guards
        model.guards.add(guard)
        watch_forward(model)
        if not model.window_is_open and (is_first or not adapter.is_implicit):
            model.save_buffers()


def add_scheduler(adapter: Adapter, scheduler: Any) -> None:
    """Hold it still on a skip of its own optimizer or, if that is not known, of any."""
    own = runtime[Guards].by_optimizer.get(getattr(scheduler, "optimizer", None))
    hold_on_skips(scheduler, [guard.counts for guard in ([own] if own else adapter.guards)])


def start(adapter: Adapter, voters: Voters, optimizer: Any = None) -> None:
    """Compare policies, run the preflight checks and say what is guarded. A collective.

    The first vote does this if the adapter does not.
    """
    guard = runtime[Guards].by_optimizer.get(optimizer) or next(iter(adapter.guards))
    if voters.size > 1:
        adapter.all_ranks_step = True
        runtime[Models].generation += 1
    _start_training(adapter, guard, voters)
    if adapter.runs_forward:  # such a framework has loaded its checkpoint by now
        _note_restart(guard)


def check_for_later_saves(adapter: Adapter) -> Callable[[], None]:
    """Like ``Adapter.before_save``, for a save after a failure has closed the adapter."""
    return functools.partial(check_after_failure, list(adapter.guards))


def _history_to_share(guard: Guard, newcomer: Adapter) -> History | None:
    """A framework's run starts afresh, unless the user's own guard is counting already."""
    for adapter, (history, _) in guard.adapters.items():
        if adapter is not newcomer and not adapter.is_implicit:
            return history
    return None


def _note_restart(guard: Guard) -> None:
    note_restart(guard, framework_counts=guard.adapter.step_number() is not None)


def _start_with_latest_adapter(guard: Guard, voters: Voters | None) -> None:
    _start_training(guard.adapter, guard, voters)


@disable_dynamo
def _start_training(adapter: Adapter, guard: Guard, voters: Voters | None) -> None:
    """Every voter must call this. Only the first call for these voters and this policy counts."""
    model, plan = guard.models[0], guard.update_plan()
    policy = guard.policy
    occasion = key_of(voters), policy
    if occasion in guard.started:
        return
    # Ranks may free a model at different times, so no single model decides this.
    earlier = [*guard.started, *(each for known in guard.models for each in known.started)]
    guard.started.append(occasion)
    for known in guard.models:
        known.started += [] if occasion in known.started else [occasion]
    if occasion in earlier:
        return
    module = model.module if model.module is not None else nn.Module()
    start_job(policy)
    watch_lone_process()
    listen_for_loop(policy)
    gather = functools.partial((voters or ALONE).all_gather_json, device=plan.device)
    require_one_policy(gather([job.rank(), compared_options(policy)]))
    line = f"guarding {_describe(adapter, guard, voters)}."
    line = f"{line} {describe_deadline(policy)}" if policy.recover else line
    is_news = (not earlier or voters is not None) and emit(
        Event(line, notices.GUARDING, show=Show.INFO)
    )
    if voters is None:
        if plan.layout.name is None:
            emit(
                Event(
                    f"neither DDP nor FSDP reduces the gradients of {guard.describe()}, so "
                    "ranks do not vote on its steps. Each skips if its own gradients are not "
                    "finite. If they step together, call safestep.protect() to have losses and "
                    "indices checked too.",
                    notices.UNGUARDED,
                )
            )
        return
    if guard.step.is_pipelined:
        return  # the preflight checks compare ranks, and stages differ by design
    if voters.size == 1 and adapter.is_implicit and not is_news:
        return  # one more model of a sweep or an inner loop

    facts, sharded = adapter.facts(), is_sharded(module)
    model.note_tokenizer(facts.tokenizer)
    if policy.locate and not adapter.can_replay:
        emit(
            Event(
                "locate=True needs Trainer, or Lightning's automatic optimization.",
                notices.UNGUARDED,
            )
        )
    elif policy.locate and sharded:
        emit(
            Event(
                "with sharded parameters, locate=True replays the forward pass only.",
                notices.UNGUARDED,
            )
        )
    out_of_memory.note_obstacle(adapter, model, policy)
    run_preflight(
        policy,
        module,
        gather=gather,
        tokenizer=facts.tokenizer,
        loader=facts.loader,
        deepspeed_config=facts.deepspeed_config,
        sharded=sharded and facts.deepspeed_config is None,
    )


def _describe(adapter: Adapter, guard: Guard, voters: Voters | None) -> str:
    model = guard.models[0]
    if voters is None:
        where = "on each rank by itself"
    elif voters.size < job.world_size():
        where = f"on {job.describe_ranks(voters.ranks)}"
    else:
        where = f"on {voters.size} ranks" if voters.size > 1 else "in one process"
    is_fabric = any(is_a(each, "_FabricModule") for each in wrappers_of(model))
    optimizers = dict.fromkeys(
        each.backend.name for each in model.guards if isinstance(each, Guard)
    )
    parts = [
        "Fabric" if is_fabric else adapter.name,
        "pipeline" * guard.step.is_pipelined,
        guard.plan.layout.name,
        *optimizers,
    ]
    return f"{model.name} {where} ({', '.join(dict.fromkeys(filter(None, parts)))})"
