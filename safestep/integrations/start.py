"""What happens once, when a model starts to train under guard."""

from __future__ import annotations

import functools

import torch
from torch import nn

from safestep import job
from safestep.backends.fsdp import is_sharded
from safestep.backends.wrappers import wrappers_of
from safestep.comm.voters import ALONE, Voters, key_of
from safestep.events.notices import say_guarding, say_unguarded
from safestep.integrations import out_of_memory
from safestep.integrations.adapter import Adapter
from safestep.integrations.job_start import start_job
from safestep.integrations.preflight import run_preflight
from safestep.policy import compared_options, require_one_policy
from safestep.recovery.stopping.runs import listen_for_loop
from safestep.step.guard import Guard
from safestep.step.names import is_a
from safestep.watch.lifecycle import watch_lone_process


@torch._disable_dynamo
def start_training(adapter: Adapter, guard: Guard, voters: Voters | None) -> None:
    """Every voter must call this. Only the first call for these voters and this policy counts."""
    model, policy = guard.models[0], guard.policy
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
    gather = functools.partial((voters or ALONE).all_gather_json, device=guard.backend.device())
    require_one_policy(gather([job.rank(), compared_options(policy)]))
    is_news = (not earlier or voters is not None) and say_guarding(
        _describe(adapter, guard, voters)
    )
    if voters is None:
        if guard.backend.layout().name is None:
            say_unguarded(
                f"neither DDP nor FSDP reduces the gradients of {guard.describe()}, so ranks do "
                "not vote on its steps. Each skips if its own gradients are not finite. If they "
                "step together, call safestep.protect() to have losses and indices checked too"
            )
        return
    if guard.step.is_pipelined:
        return  # the preflight checks compare ranks, and stages differ by design
    if voters.size == 1 and adapter.is_implicit and not is_news:
        return  # one more model of a sweep or an inner loop

    facts, sharded = adapter.facts(), is_sharded(module)
    model.note_tokenizer(facts.tokenizer)
    if policy.locate and not adapter.can_replay:
        say_unguarded("locate=True needs Trainer, or Lightning's automatic optimization")
    elif policy.locate and sharded:
        say_unguarded("with sharded parameters, locate=True replays the forward pass only")
    if policy.on_out_of_memory == "skip" and (obstacle := out_of_memory.obstacle(adapter, module)):
        say_unguarded(f'on_out_of_memory="skip" has no effect here, as {obstacle}')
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
        guard.backend.layout().name,
        *optimizers,
    ]
    return f"{model.name} {where} ({', '.join(dict.fromkeys(filter(None, parts)))})"
