"""Where the ranks train. TEST_DEVICE is `cpu` (over gloo), `cuda` or `stand-in` (over NCCL)."""

import os

import torch

ON_STAND_IN = os.environ.get("TEST_DEVICE") == "stand-in"
DEVICE = "cuda" if ON_STAND_IN else os.environ.get("TEST_DEVICE", "cpu")
ON_CUDA = DEVICE == "cuda"
BACKEND = "nccl" if ON_CUDA else "gloo"


def shares_a_gpu(world):
    return 0 < torch.cuda.device_count() < world


def placement(rank, world, on_gpus):
    """The launcher's variables that place one rank."""
    if not (on_gpus and shares_a_gpu(world)):
        local = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": world, "LOCAL_SIZE": world}
        return {name: str(value) for name, value in (local | {"GROUP_RANK": 0}).items()}
    # NCCL refuses two ranks of one host on one GPU, so each poses as a host of its own.
    return placement(0, 1, on_gpus=False) | {
        "GROUP_RANK": str(rank),
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }


def own_device():
    return torch.device("cuda", torch.cuda.current_device()) if ON_CUDA else torch.device("cpu")


def lightning_layout():
    """Trainer's arguments for the ranks that the harness has started."""
    world, local = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    return {"accelerator": DEVICE, "devices": local, "num_nodes": world // local}
