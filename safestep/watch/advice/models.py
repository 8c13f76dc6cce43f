"""What DDP and DeepSpeed keep anyway about the modules that this rank has run.

Only Python attributes and tensors' metadata are read, never a tensor's values.
"""

from __future__ import annotations

import itertools
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

from torch import nn

from safestep.runtime import runtime
from safestep.step.model import Models
from safestep.watch import source
from safestep.watch.snapshot import Replica, Runs

_RANKS_THAT_SEND_NAMES = 4


def find_wrapped_models() -> list[Any]:
    """Each live DDP model and DeepSpeed engine, which need not be on any stack."""
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)
    classes = (nn.parallel.DistributedDataParallel, *filter(None, [engine]))
    found = [each for each in runtime[Models].wrappers if isinstance(each, classes)]
    # One that is being built lacks these.
    return [each for each in found if not vars(each).keys().isdisjoint(("reducer", "optimizer"))]


def buffers_of(wrapped: Any) -> dict[str, Any]:
    """Those that DDP last broadcast."""
    return dict(vars(wrapped).get("named_module_buffers", {}))


def read_replica(wrapped: Any, rank: int) -> Replica:
    model = wrapped.module
    modules = dict(model.named_modules())
    units = dict(_units(modules))
    buffers = buffers_of(wrapped)
    optimizer = vars(wrapped).get("optimizer")
    reduced = _already_reduced(optimizer)
    users = Counter(id(each) for parameters in units.values() for each in parameters)
    is_ddp = isinstance(wrapped, nn.parallel.DistributedDataParallel)
    replica = Replica(
        wrapper="DDP" if is_ddp else "ZeRO",
        digest=zlib.crc32(repr((list(units), list(buffers))).encode()),
        is_training=model.training,
        allows_unused=is_ddp and (wrapped.find_unused_parameters or wrapped.static_graph),
        gradients=_runs(_has_gradient(each, reduced, users) for each in units.values()),
        has_reduced=bool(reduced),
        buffer_sizes=_runs(buffer.numel() for buffer in buffers.values()),
    )
    if not is_ddp and wrapped.zero_optimization_stage() == 3:
        replica = _with_forward_calls(replica, modules, units)
    if rank >= _RANKS_THAT_SEND_NAMES:
        return replica
    trace = _trace(optimizer)
    return replica._replace(
        forward_order=_forward_order(trace, [modules[name] for name in units]),
        recomputes=any(times > 2 for times in Counter(trace).values()),
        module_names=tuple(units),
        buffer_names=tuple(buffers),
        expert_lists=tuple(_expert_lists(modules)),
    )


def _units(modules: dict[str, nn.Module]) -> Iterator[tuple[str, list[nn.Parameter]]]:
    for name, module in modules.items():
        if parameters := list(module.parameters(recurse=False)):
            yield name, parameters


def _has_gradient(parameters: list[nn.Parameter], reduced: set[int], users: Counter[int]) -> int:
    # A tied weight gets one gradient, whichever of its modules ran.
    parameters = [each for each in parameters if each.requires_grad and users[id(each)] == 1]
    if not parameters:
        return -1
    return any(
        each.grad is not None or vars(each).get("grad_accum") is not None or id(each) in reduced
        for each in parameters
    )


def _already_reduced(optimizer: Any) -> set[int]:
    """ZeRO-2 frees a gradient once it is reduced, and notes that until the pass ends."""
    indices = getattr(optimizer, "param_id", {})
    flags = getattr(optimizer, "params_already_reduced", None)
    return {key for key, index in indices.items() if flags[index]} if type(flags) is list else set()


def _with_forward_calls(
    replica: Replica, modules: dict[str, nn.Module], units: dict[str, list[nn.Parameter]]
) -> Replica:
    # The stack also holds each engine's model once, for good.
    stack = list(sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK)
    under_way = Counter(map(id, stack))
    under_way[id(modules[""])] = max(0, under_way[id(modules[""])] - 1)
    names = {id(module): name for name, module in modules.items()}

    def calls(module: nn.Module) -> int:
        return vars(module).get("applied_pre_backward_ref_cnt", 0) + under_way[id(module)]

    def needs_gather(name: str) -> bool:
        # Small parameters stay whole, and a leaf block is gathered as one.
        is_hooked = not vars(modules[name]).keys().isdisjoint(("ds_id", "id"))  # new, old
        return is_hooked and not all(vars(each).get("ds_persist") for each in units[name])

    return replica._replace(
        forward_calls=_runs(calls(modules[name]) if needs_gather(name) else -1 for name in units),
        root_forward_calls=calls(modules[""]),
        is_in_forward=any(under_way[key] for key in names),
        inside=names.get(id(stack[-1]), "") if stack else "",
    )


def _trace(optimizer: Any) -> list[int]:
    """The modules of a whole step, by id. ZeRO-3 drops it on a rank that departs from it."""
    offload = getattr(getattr(optimizer, "parameter_offload", optimizer), "__dict__", {})
    coordinator = offload.get("param_coordinator") or offload.get("param_coordinators", {}).get(
        True
    )
    if coordinator is None or not coordinator.is_complete_trace():
        return []
    return list(map(id, coordinator._PartitionedParameterCoordinator__submodule_order))


def _forward_order(trace: list[int], units: list[nn.Module]) -> tuple[int, ...]:
    """Leaves out the modules that run more than once, which have no one place."""
    # The backward pass begins with the whole model again.
    forward = trace[:1] + list(itertools.takewhile(lambda each: each != trace[0], trace[1:]))
    indices = {id(module): index for index, module in enumerate(units)}
    return tuple(
        indices[each] for each, n in Counter(forward).items() if n == 1 and each in indices
    )


def _expert_lists(modules: dict[str, nn.Module]) -> Iterator[tuple[str, str]]:
    for name, module in modules.items():
        if name and isinstance(module, nn.ModuleList | nn.ModuleDict):
            parent, _, own_name = name.rpartition(".")
            if "expert" in own_name.lower():
                yield name, type(modules[parent]).__name__


def _runs(values: Iterable[int]) -> Runs:
    return tuple((int(value), len(list(run))) for value, run in itertools.groupby(values))


def gathering(frames: Sequence[FrameType]) -> str:
    """Name the module or parameter that ZeRO-3 or FSDP is gathering. Innermost frame first."""
    for frame in frames:
        for path, function, local in source.GATHERS:
            if source.is_frame(frame, path, function) and (
                name := _name_of(frame.f_locals.get(local), frames)
            ):
                return name
    return ""


def _name_of(subject: Any, frames: Sequence[FrameType]) -> str:
    if hasattr(subject, "_module_fqn"):  # FSDP2's parameter group
        return subject._module_fqn or "the root module"
    if isinstance(subject, nn.Module):
        for model in _models(frames):
            for name, module in model.named_modules():
                if module is subject and name:
                    return name.removeprefix("module.").replace("_fsdp_wrapped_module.", "")
        return type(subject).__name__
    for parameter in getattr(subject, "params", ())[:1]:  # DeepSpeed's GatheredParameters
        for model in _models(frames):
            for name, candidate in model.named_parameters():
                if candidate is parameter:
                    return name.removeprefix("module.")
        return f"a parameter of shape {list(parameter.ds_shape)}"
    return ""


def _models(frames: Sequence[FrameType]) -> Iterator[nn.Module]:
    for frame in reversed(frames):
        if frame.f_code.co_filename.endswith(source.MODEL_HOLDERS):
            holder = frame.f_locals.get("self")
            if isinstance(holder, nn.Module):
                yield holder
