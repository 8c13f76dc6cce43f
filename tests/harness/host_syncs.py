"""Counts the times that the host waits for a GPU, whoever asks for it."""

import contextlib
import sys
import warnings
from dataclasses import dataclass
from unittest import mock

import torch


@dataclass
class HostSyncs:
    count: int = 0


def _is_zero3_throttle(frame):
    """ZeRO-3 waits for its oldest event if too many are unfinished, which depends on timing."""
    module = frame.f_globals["__name__"]
    return module.endswith((".zero.stage3", ".zero.partitioned_param_coordinator"))


@contextlib.contextmanager
def counting_host_syncs():
    """torch's sync-debug mode, and the two waits that it misses. It misses `barrier()` too."""
    syncs, show = HostSyncs(), warnings.showwarning

    def count_or_show(message, *args):
        if "called a synchronizing CUDA operation" in str(message):
            syncs.count += 1
        else:
            show(message, *args)

    def counted(owner):
        def synchronize(*args, original=owner.synchronize, **kwargs):
            before = syncs.count
            original(*args, **kwargs)
            syncs.count = before + (not _is_zero3_throttle(sys._getframe(1)))

        return mock.patch.object(owner, "synchronize", synchronize)

    with warnings.catch_warnings(), counted(torch.cuda), counted(torch.cuda.Event):
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = count_or_show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            torch.cuda.set_sync_debug_mode("default")
