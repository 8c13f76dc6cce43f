"""Real launchers, for what only they can show. Each start costs seconds: prefer run_ranks."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]


def launcher_command(launcher, world=2, module=False):
    """The words that come before a script (or a module's name) under this launcher."""
    if launcher == "torchrun":
        words = ["torch.distributed.run", f"--nproc-per-node={world}", "--local-addr=127.0.0.1"]
        words += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    elif launcher == "deepspeed":
        words = ["deepspeed.launcher.runner", f"--num_gpus={world}", "--master_addr=127.0.0.1"]
        words += [f"--master_port={_unused_port()}"]
    elif launcher == "accelerate":
        # --multi_gpu is the mode that starts ranks, and it works without a GPU.
        words = ["accelerate.commands.launch", "--multi_gpu", f"--num_processes={world}"]
        words += ["--main_process_ip=127.0.0.1", f"--main_process_port={_unused_port()}"]
    else:
        raise ValueError(launcher)
    return [sys.executable, "-m", *words, *(["--module"] if module else [])]


def launch(command, cwd, deadline_s=400, env=None):
    """Run a command to its end, with stderr merged into stdout. Fails past the deadline."""
    process = subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    try:
        output, _ = process.communicate(timeout=deadline_s)
    except subprocess.TimeoutExpired:
        kill_tree(process.pid)
        output, _ = process.communicate(timeout=10)
        raise AssertionError(f"{command} missed its deadline\n{output}") from None
    return subprocess.CompletedProcess(command, process.returncode, output)


def kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _unused_port():
    # These two launchers cannot be told to pick a port themselves.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
