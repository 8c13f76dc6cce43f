"""What our control traffic costs one rank of a large job: ``python -m benchmarks.scale``.

One process runs the real code of one rank. A stand-in for the all_reduce gives it the sums that
the other ranks' data would, so the times leave out the network.
See docs/contributing/scale.md.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import json
import logging
import multiprocessing
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safestep.comm.json_gather import all_gather_json
from safestep.comm.pairwise import exchanges_of
from safestep.integrations.preflight import run_preflight
from safestep.policy import Policy

RANKS_IN_A_NODE = 8


def run_exchanges(values: list[int]) -> tuple[list[int], int]:
    """Each member's sum after the real schedule, and the longest chain of exchanges in series."""
    size, sums = len(values), list(values)
    ahead = [exchanges_of(member, size) for member in range(size)]
    in_series = 0
    while any(ahead):
        partners = {member: each[0].partner for member, each in enumerate(ahead) if each}
        meeting = [(a, b) for a, b in partners.items() if a < b and partners.get(b) == a]
        if not meeting:
            raise RuntimeError("the members wait for each other")
        for a, b in meeting:
            sums[a] = sums[b] = sum(sums[each] for each in (a, b) if ahead[each].pop(0).contributes)
        in_series += 1
    return sums, in_series


class _Reached(Exception):
    """Stops a member at an all_reduce whose sum is not known yet."""


def sums_of_a_gather(values: list[Any]) -> list[Tensor]:
    """Run every member's gather up to each all_reduce in turn, and add up what they send."""
    sums: list[Tensor] = []
    while True:
        known = len(sums)
        for member, value in enumerate(values):
            replies = iter(sums[:known])

            def all_reduce(sent: Tensor, replies: Any = replies, known: int = known) -> Tensor:
                if (reply := next(replies, None)) is not None:
                    return reply
                if len(sums) == known:
                    sums.append(torch.zeros_like(sent))
                sums[known] += sent
                raise _Reached

            with contextlib.suppress(_Reached):
                all_gather_json(value, member, len(values), all_reduce)
                return sums


def replay_gather(value: Any, size: int, sums: list[Tensor]) -> list[Any]:
    """The first member's gather."""
    replies = iter(sums)
    return all_gather_json(value, 0, size, lambda _: next(replies))


class Gathered(NamedTuple):
    values: list[Any]
    sizes: list[int]  # of each all_reduce, in bytes


def gather_in_one_process(values: list[Any]) -> Gathered:
    sums = sums_of_a_gather(values)
    return Gathered(replay_gather(values[0], len(values), sums), [each.nbytes for each in sums])


def padded_gather(texts: list[bytes]) -> list[Any]:
    """For comparison: an all_gather of texts padded to the longest, read through tolist()."""
    rows = torch.full((len(texts), max(map(len, texts))), ord(" "), dtype=torch.uint8)
    for row, text in zip(rows, texts, strict=True):
        row[: len(text)] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return [json.loads(bytes(row)) for row in rows.tolist()]


def incident_reports(size: int, faulty: int) -> list[Any]:
    """300 bytes from each rank, 5 kB from a faulty one, and 55 kB from the first."""
    reports: list[dict[str, Any]] = [
        {"rank": rank, "step": 412, "loss": rank / 7, "note": os.urandom(120).hex()}
        for rank in range(size)
    ]
    for report in reports[size - faulty :]:
        report["tensors"] = [
            {"name": f"model.layers.{layer}.{os.urandom(8).hex()}.weight", "bad": layer, "of": 4096}
            for layer in range(70)
        ]
    reports[0]["counters"] = [[step, step / 7] for step in range(2160)]
    return reports


def preflight_gathers(model: nn.Module, size: int) -> list[list[Any]]:
    """What all ranks send if every node has a finding of its own, and the last rank's model
    differs in a shape and in what it trains. It is made from what the real preflight sends."""
    gathers: list[list[Any]] = []

    def gather(value: Any) -> list[Any]:
        values = [json.loads(json.dumps(value)) for _ in range(size if len(gathers) < 2 else 2)]
        if len(gathers) == 0:
            for rank, sent in enumerate(values[1:], start=1):
                sent.update(rank=rank, random=os.urandom(8).hex())
                if node := rank // RANKS_IN_A_NODE:
                    sent["host"] = f"node{node}"
            values[-1]["digests"] |= {"ranks-differ-shapes": "0", "ranks-differ-trainable": "0"}
        elif len(gathers) == 1:
            for rank in range(1, size):
                finding = {"name": "shm", "severity": "warning", "fix": "fix " * 50}
                is_speaker = rank % RANKS_IN_A_NODE == 0
                values[rank] = [finding | {"problem": os.urandom(100).hex()}] * is_speaker
        else:
            for listing in values[1].values():
                listing[-1][1] = "other"
            values[1:1] = [{}] * (size - 2)
        gathers.append(values)
        return values

    run_preflight(Policy(), model, gather=gather)
    return gathers


def measure(run: Callable[[], Any]) -> str:
    """The time, and the rise of the peak of resident memory. Linux only."""

    def kib(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again, and go uncounted
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before, start = kib("VmRSS"), time.process_time()
    run()
    seconds = time.process_time() - start
    return f"{(kib('VmHWM') - before) / 1024:.1f} MiB, {seconds:.3f} s"


def compare(case: str, size: int) -> str:
    """A row of the table."""
    torch.set_num_threads(1)
    logging.getLogger("safestep").disabled = True
    run: Callable[[Callable[[Any], list[Any]]], Any]
    if case == "preflight":
        model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(1500)))
        gathers = preflight_gathers(model, size)
        run = lambda gather: run_preflight(Policy(), model, gather=gather)  # noqa: E731
    else:
        gathers = [incident_reports(size, 1 if case == "incident on one rank" else size)]
        run = lambda gather: gather(gathers[0][0])  # noqa: E731
    sums = [sums_of_a_gather(values) for values in gathers]
    texts = [[json.dumps(value).encode() for value in values] for values in gathers]
    rounds, padded_rounds = zip(gathers, sums, strict=True), iter(texts)

    def gather(_: Any) -> list[Any]:
        values, replies = next(rounds)
        return replay_gather(values[0], size, replies)

    ours = measure(lambda: run(gather))
    padded = measure(lambda: run(lambda _: padded_gather(next(padded_rounds))))
    sent = sum(reply.nbytes for replies in sums for reply in replies)
    sent_padded = sum(size * max(map(len, each)) for each in texts)
    return f"| {case} | {padded}, {sent_padded / 1e6:.1f} MB | {ours}, {sent / 1e6:.1f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    size = parser.parse_args().ranks
    sockets = max(len({partner for partner, _ in exchanges_of(n, size)}) for n in range(size))
    # gloo's all_reduce makes 2(N-1) hops, so that of a pair makes 2.
    hops = 2 * run_exchanges([1] * size)[1]
    print(f"| {size} ranks | One gloo group, a padded all_gather | safestep |\n|---|---|---|")
    print(f"| sockets to peers | {size - 1} | {sockets} |")
    print(f"| hops in series | {2 * (size - 1)} | {hops} |", flush=True)
    for case in ("incident on one rank", "incident on all ranks", "preflight"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(compare, (case, size)), flush=True)


if __name__ == "__main__":
    main()
