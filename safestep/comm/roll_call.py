"""Asks all ranks a few questions on the CPU, without waiting for the device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from safestep.comm.side_channel import Channel


class Answers(NamedTuple):
    """One rank's yes or no, or how many ranks said yes. Every roll call asks all of these, so
    ranks that come to it for different reasons still meet."""

    waits: int = 0  # is within its step, before a collective
    has_left: int = 0  # is past its step
    gave_up: int = 0  # and has no loss
    stops: int = 0
    saves: int = 0


class RollCall:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.size = channel.size
        # The counts share an int64 as its digits, because gloo takes twice as long to add up two.
        self._bits = bits = channel.size.bit_length()
        digits = (divmod(index, 63 // bits) for index in range(len(Answers._fields)))
        self._places = [(word, digit * bits) for word, digit in digits]

    def ask(self, mine: Answers) -> Answers:
        return self._unpack(self._channel.all_reduce_sum(self._pack(mine)))

    def tally(self, *flags: bool) -> list[int]:
        """Where all ranks ask the same: up to five questions of the caller's own."""
        return list(self.ask(Answers(*flags))[: len(flags)])

    def _pack(self, mine: Answers) -> Tensor:
        words = [0] * (self._places[-1][0] + 1)
        for answer, (word, shift) in zip(mine, self._places, strict=True):
            words[word] += bool(answer) << shift
        return torch.tensor(words, dtype=torch.int64, device="cpu")

    def _unpack(self, words: list[int]) -> Answers:
        return Answers(*((words[word] >> shift) % 2**self._bits for word, shift in self._places))
