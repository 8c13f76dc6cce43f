"""The guard that people write for themselves, to compare with."""

import torch
import torch.distributed as dist


def hand_written_guard(loss, gradients, device):
    """What bug threads recommend. The last lines are Accelerate's set_trigger and check_trigger."""
    is_bad = not torch.isfinite(loss)
    is_bad |= any(not torch.isfinite(each).all() for each in gradients if each is not None)
    flag = torch.tensor(int(is_bad), device=device)
    if dist.is_initialized():
        dist.all_reduce(flag)
    assert flag.item() == 0
