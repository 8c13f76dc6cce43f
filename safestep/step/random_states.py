"""The state of every random stream, in plain values that ``torch.load`` takes as weights."""

from __future__ import annotations

import random
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

State = dict[str, Any]

_PARTS_OF_A_LOADER = ("sampler", "batch_sampler", "_sampler", "base_dataloader")


def capture(loaders: Sequence[Any] = (), device: torch.device | None = None) -> State:
    """The CPU's global streams, and those of ``device`` and of the loaders' own generators."""
    state: State = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    if device is not None and device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    if loaders:
        state["generators"] = [each.get_state() for each in _generators(loaders)]
    return state


def restore(state: State, loaders: Sequence[Any] = (), device: torch.device | None = None) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if device is not None and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
    for generator, saved in zip(_generators(loaders), state.get("generators", ()), strict=False):
        generator.set_state(saved)


def checksum(device: torch.device) -> int:
    """Equal on ranks that draw the same numbers. A GPU's offset depends on the batch's shape."""
    state = without_arrays(capture())
    state["torch"] = state["torch"].tolist()
    seed = torch.cuda.initial_seed() if device.type == "cuda" else None
    return zlib.crc32(repr([state, seed]).encode())


def without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_arrays(each) for key, each in value.items()}
    return value.tolist() if type(value).__module__ == "numpy" else value


def _generators(parts: Sequence[Any]) -> Iterator[torch.Generator]:
    for part in parts:
        attributes = getattr(part, "__dict__", {})
        if isinstance(generator := attributes.get("generator"), torch.Generator):
            yield generator
        inner = (attributes.get(name) for name in _PARTS_OF_A_LOADER)
        yield from _generators([each for each in inner if each is not None and each is not part])
