"""Runs one scene on two CPU ranks, over loopback, in a temporary folder."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol

import safestep

RANKS = 2
_DEADLINE_S = 120
_SAID = "demo: "


@dataclass
class Performance:
    """What a job left: its ranks' output and exit codes. A code is ``None`` for a hung rank."""

    output: str
    exit_codes: list[int | None]
    earlier_exit_codes: list[int | None] | None = None

    def said(self) -> list[str]:
        """What the scene's ranks passed to :func:`say`."""
        lines = self.output.splitlines()
        return [line.removeprefix(_SAID) for line in lines if line.startswith(_SAID)]

    def messages(self) -> list[str]:
        """safestep's own messages, each with its indented lines, and each once."""
        found: list[str] = []
        is_open = False
        for line in self.output.splitlines():
            if is_open and line.startswith("  "):
                found[-1] += "\n" + line
            elif is_open := "safestep: " in line:
                found.append(line[line.rindex("safestep: ") :])
        return list(dict.fromkeys(found))

    def with_exit_codes(self, lines: list[str]) -> str:
        return "\n".join([*lines, f"exit codes: {self.exit_codes}"])


class Scene(Protocol):
    """It may also set ``OPTIONS`` for ``patch_all()``, and ``STARTS`` to run more than once."""

    TITLE: str
    NEEDS: tuple[str, ...]  # modules. The first is also the name of the extra that installs them

    def play(self) -> None:
        """An ordinary script's body, on each rank, with the world group made."""

    def summarize(self, performance: Performance) -> str: ...


def load_scene(name: str) -> Scene:
    return importlib.import_module(f"safestep.cli.demos.{name}")


def say(text: str) -> None:
    """Report something that this rank has measured."""
    print(_SAID + text, flush=True)


def hang_after(seconds: float) -> None:
    """Tell the stage, from a rank, to count the job as hung if it runs this much longer."""
    Path("deadline").write_text(str(time.time() + seconds))


def describe_hang(seconds: float) -> str:
    return f"hung, with no message. The demo ended it after {seconds} s without progress."


def loopback_store(use_libuv: bool = False) -> Any:
    """Host a store on a free port. Left to itself, torch would listen on every interface."""
    import torch
    import torch.distributed as dist

    # Older releases' libuv server may refuse a listening socket. Since 2.16 there is no other.
    use_libuv = use_libuv or torch.__version__ >= "2.16"
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=use_libuv
    )


def perform(name: str, guarded: bool) -> Performance:
    # Ranks fork from a server that has paid for the imports once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["safestep.cli.demos.preload"])
    with tempfile.TemporaryDirectory() as folder:
        starts = getattr(load_scene(name), "STARTS", 1)
        *earlier, exit_codes = (_start(context, name, guarded, folder) for _ in range(starts))
        logs = sorted(Path(folder).glob("rank*.log"))
        output = "\n".join(log.read_text(errors="replace") for log in logs)
        return Performance(output, exit_codes, earlier[-1] if earlier else None)


def _start(context: Any, name: str, guarded: bool, folder: str) -> list[int | None]:
    store = loopback_store()
    ranks = [
        context.Process(target=_play, args=(name, guarded, rank, store.port, folder))
        for rank in range(RANKS)
    ]
    try:
        for process in ranks:
            process.start()
        _wait_for(ranks, Path(folder, "deadline"))
        return [process.exitcode for process in ranks]
    finally:
        for process in filter(lambda process: process.is_alive(), ranks):
            process.kill()
            process.join()
        del store


def _wait_for(ranks: list[Any], deadline_file: Path) -> None:
    deadline = time.time() + _DEADLINE_S
    while (running := [p.sentinel for p in ranks if p.is_alive()]) and time.time() < deadline:
        wait(running, timeout=0.2)
        if deadline_file.exists():
            deadline = float(deadline_file.read_text() or deadline)


def _play(name: str, guarded: bool, rank: int, port: int, folder: str) -> None:
    import torch.distributed as dist

    os.chdir(folder)
    log = os.open(f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # What torchrun would set. The store is outside the ranks there too.
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(RANKS),
        LOCAL_WORLD_SIZE=str(RANKS),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_RUN_ID="demo",
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        # An older Accelerate calls the device "cpu:0", to which Trainer cannot load a checkpoint.
        ACCELERATE_TORCH_DEVICE="cpu",
    )
    if guarded:
        safestep.patch_all(**getattr(load_scene(name), "OPTIONS", {}))
    dist.init_process_group("gloo", timeout=timedelta(seconds=3600))
    load_scene(name).play()
