"""One DDP job meets five faults under each of five tools. docs/comparison.md has the results.

Each tool gets the same loop, four CPU ranks, and the same time limit for a rank that makes no
progress. That page says what to install.
"""

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

RANKS, STEPS, SAVE_STEPS = 4, 140, 25
FAULT_RANK, FAULT_STEP = 1, 48
LIMIT_S, GROUP_TIMEOUT_S, DEADLINE_S = 30, 75, 200
FAULTS = ("nan", "bit-flip", "deadlock", "stuck", "kill")
# For each tool, what marks a line in which it tells of a fault.
TOOLS = {
    "stock": r"Timed out|Connection (closed|reset)|exitcode: -9",
    "safestep": r"safestep: (?!guarding)",
    "lm-resiliency": r"lm-resiliency: ",
    "torchft": r"got exception|got error",
    "nvidia": r"Did not get subsequent heartbeat|exitcode: -9",
}


class Stock:
    """Plain DDP. Rank 0 saves every SAVE_STEPS, and a restart goes on from there."""

    def __init__(self, network, optimizer):
        import torch

        torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=GROUP_TIMEOUT_S))
        self.rank, self.step, self.optimizer = torch.distributed.get_rank(), 0, optimizer
        if Path("checkpoint.pt").exists():
            weights, state, self.step = torch.load("checkpoint.pt")
            network.load_state_dict(weights)
            optimizer.load_state_dict(state)
        self.model = torch.nn.parallel.DistributedDataParallel(network)

    def update(self):
        import torch

        self.optimizer.step()
        self.step += 1
        if self.rank == 0 and self.step % SAVE_STEPS == 0:
            state = [self.model.module.state_dict(), self.optimizer.state_dict(), self.step]
            torch.save(state, "checkpoint.pt")

    def barrier(self):
        import torch

        torch.distributed.barrier()

    def close(self):
        import torch

        torch.distributed.destroy_process_group()


class Safestep(Stock):
    def __init__(self, network, optimizer):
        import safestep

        safestep.patch_all(stall_limit=LIMIT_S)
        super().__init__(network, optimizer)


class LmResiliency(Stock):
    def __init__(self, network, optimizer):
        import lm_resiliency as lm
        import torch

        def on_replay(result):
            if any(result.sdc_bitmap):
                print(f"lm-resiliency: corrupt ranks {result.sdc_bitmap}, {result.sdc_sources}")

        torch.cuda.synchronize = lambda device=None: None  # its replay calls this on a CPU too
        super().__init__(network, optimizer)
        self.session = lm.enable_resiliency(
            self.model,
            optimizer,
            device=torch.device("cpu"),
            group=torch.distributed.new_group(),
            nccl_group=torch.distributed.new_group(),  # on gloo: by itself it would ask for NCCL
            checkpoint=lm.InMemoryCkptConfig(disk_flush_interval=10, run_id="a", pin_memory=False),
            replay=lm.ReplayHarnessConfig(
                embedding_check_interval=0,  # the model has no embedding and no head
                output_check_interval=0,
                straggler_min_slowdown_ms=1e6,  # on shared cores, stragglers are only noise
                enable_temporal=False,
                hang_stall_threshold_s=LIMIT_S,
            ),
            fault_callback=on_replay,
            oob_fault_callback=lambda report: print(f"lm-resiliency: {report}"),
        )
        self.step = self.session.step_count or self.step

    def close(self):
        self.session.close()
        super().close()


class Nvidia(Stock):
    def __init__(self, network, optimizer):
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        super().__init__(network, optimizer)
        self.monitor = RankMonitorClient()
        self.monitor.init_workload_monitoring()

    def update(self):
        super().update()
        self.monitor.send_heartbeat()

    def close(self):
        self.monitor.shutdown_workload_monitoring()
        super().close()


class Torchft:
    """Each process is a replica of its own, and the job goes on while all but one are alive."""

    def __init__(self, network, optimizer):
        import torch
        import torchft

        def load(state):
            network.load_state_dict(state["network"])
            optimizer.load_state_dict(state["optimizer"])

        self.rank, self.step = int(os.environ["REPLICA"]), 0
        self.store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
        self.group = torchft.ProcessGroupGloo(timeout=timedelta(seconds=LIMIT_S))
        Path(f"ready-{self.rank}").touch()
        while len(list(Path().glob("ready-*"))) < RANKS:  # or three would finish without the last
            time.sleep(0.01)
        self.manager = torchft.Manager(
            pg=self.group,
            load_state_dict=load,
            state_dict=lambda: {
                "network": network.state_dict(),
                "optimizer": optimizer.state_dict(),
            },
            min_replica_size=RANKS - 1,
            timeout=timedelta(seconds=LIMIT_S),
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=self.store.port,
            hostname="127.0.0.1",
            replica_id=str(self.rank),
        )
        self.model, self.optimizer = network, torchft.Optimizer(self.manager, optimizer)

    def update(self):
        # Its own DDP wrapper fails an assertion after an error on gloo, in release 0.2.0.
        for parameter in self.model.parameters():
            self.manager.allreduce(parameter.grad).wait()
        self.optimizer.step()
        self.step = self.manager.current_step()

    def barrier(self):
        import torch

        self.manager.wait_quorum()
        self.group.barrier(torch.distributed.BarrierOptions()).wait()

    def close(self):
        self.manager.shutdown(wait=False)


def train(tool, fault):
    import torch

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(2))

        def forward(self, inputs):
            return self.layers[1](self.layers[0](inputs).tanh())

    torch.manual_seed(0)
    network = Network()
    loops = dict(zip(TOOLS, (Stock, Safestep, LmResiliency, Torchft, Nvidia), strict=True))
    loop = loops[tool](network, torch.optim.AdamW(network.parameters()))
    first_step = loop.step
    while loop.step < STEPS:
        inputs = torch.randn(8, 32, generator=torch.manual_seed(loop.step * RANKS + loop.rank))
        loop.optimizer.zero_grad()
        if (loop.rank, loop.step + 1) == (FAULT_RANK, FAULT_STEP) and not Path("fault").exists():
            Path("fault").write_text(str(time.time()))
            match fault:
                case "nan":
                    inputs[0, 0] = torch.nan
                case "bit-flip":
                    network.layers[0].weight.data.view(-1).view(torch.int32)[777] ^= 1 << 22
                case "deadlock":
                    loop.barrier()
                case "stuck":
                    time.sleep(DEADLINE_S)
                case "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
        (loop.model(inputs) - inputs).square().mean().backward()
        loop.update()
    weights = torch.nn.utils.parameters_to_vector(network.parameters()).tolist()
    Path(f"end-{loop.rank}.json").write_text(json.dumps([first_step, weights]))
    loop.close()


def start(tool, fault, folder):
    """Returns the launcher, or torchft's replicas, and whatever must live as long as they do."""
    job = [__file__, "--job", tool, fault]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    if tool == "torchft":
        from torchft.coordination import LighthouseServer

        port = unused_port()
        server = LighthouseServer(f"127.0.0.1:{port}", RANKS - 1, join_timeout_ms=5000)
        environment["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{port}"
        replicas = [environment | {"REPLICA": str(rank)} for rank in range(RANKS)]
        return [
            subprocess.Popen([sys.executable, *job], env=e, **options) for e in replicas
        ], server
    launcher = ["torch.distributed.run"]
    if tool == "nvidia":
        launcher = ["nvidia_resiliency_ext.fault_tolerance.launcher"]
        launcher += [f"--ft-rank-heartbeat-timeout={LIMIT_S}", "--ft-enable-nic-monitor=false"]
    launcher += [f"--nproc-per-node={RANKS}", "--max-restarts=1", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{unused_port()}"]
    return [
        subprocess.Popen([sys.executable, "-m", *launcher, *job], env=environment, **options)
    ], None


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def observe(tool, fault, folder):
    """Runs one job, and returns its lines, each with the time at which it came."""
    from concurrent.futures import ThreadPoolExecutor

    from tests.harness.launchers import kill_tree

    def read(process):
        return [(time.time(), line.decode(errors="replace").rstrip()) for line in process.stdout]

    processes, server = start(tool, fault, folder)
    with ThreadPoolExecutor(RANKS) as pool:
        outputs = pool.map(read, processes)
        deadline = time.monotonic() + DEADLINE_S
        while time.monotonic() < deadline and None in [p.poll() for p in processes]:
            if any(folder.glob("end-*.json")):  # a stuck process may have been left behind
                deadline = min(deadline, time.monotonic() + 10)
            time.sleep(0.2)
        for process in processes:
            if process.poll() is None:
                kill_tree(process.pid)
        lines = sorted(line for output in outputs for line in output)
    if server:
        server.shutdown()
    return lines


def outcome(folder):
    ends = [json.loads(path.read_text()) for path in folder.glob("end-*.json")]
    if not ends:
        return "no rank finished"
    facts = [f"{len(ends)} ranks finished"]
    if first_step := ends[0][0]:
        facts.append(f"restarted after step {first_step}")
    if any(weight != weight for _, weights in ends for weight in weights):
        facts.append("NaN weights")
    elif any(weights != ends[0][1] for _, weights in ends):
        facts.append("replicas differ")
    return ", ".join(facts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return train(*arguments.job)

    from benchmarks.figures import print_head, print_row

    root = Path(tempfile.mkdtemp(prefix="comparison-"))
    print(f"Each job's whole output is in {root}/TOOL-FAULT/output.txt.")
    print_head("Tool", "Fault", "Outcome", "First message")
    for tool in arguments.tools:
        for fault in arguments.faults:
            folder = root / f"{tool}-{fault}"
            folder.mkdir()
            lines = observe(tool, fault, folder)
            marker = folder / "fault"
            fault_time = float(marker.read_text()) if marker.exists() else time.time()
            lines = [f"{at - fault_time:.0f} s: {text}" for at, text in lines]
            (folder / "output.txt").write_text("\n".join(lines))
            told = next((line for line in lines if re.search(TOOLS[tool], line)), "none")
            result = outcome(folder) if marker.exists() else "the fault was not reached"
            print_row(tool, fault, result, told[:300])


if __name__ == "__main__":
    main()
