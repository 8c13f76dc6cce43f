"""What a piece of code does, counted and not timed. The benchmarks and the tests share this."""

import gc
import sys
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from safestep.patches import keep_out_of_dynamo

_READS = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero"}
# On a CPU these reach no operator.
_READING_METHODS = {"tolist", "numpy"}
_COPIES = {"copy_", "_foreach_copy_", "clone", "_to_copy"}


@dataclass
class Counts:
    python_calls: int = 0
    kernels: int = 0
    host_reads: int = 0
    bytes_copied: int = 0

    def __sub__(self, other):
        return Counts(**{name: own - vars(other)[name] for name, own in vars(self).items()})


class _Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or compiled code would run uncompiled

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in _READS:
            self._counts.host_reads += 1
        elif not operator.is_view and operator.namespace != "profiler":
            self._counts.kernels += 1
        if name in _COPIES:
            self._counts.bytes_copied += sum(each.nbytes for each in tree_leaves(args[0]))
        return operator(*args, **(kwargs or {}))


def count(action, folder=""):
    """Runs `action` twice, since counting operators makes Python calls of its own."""
    counts = count_calls(action, folder)
    with _Operators(counts):
        action()
    return counts


def count_calls(action, folder=""):
    """With `folder`, only the calls of Python functions that are defined under it count."""
    counts = Counts()

    @keep_out_of_dynamo  # or compiled code would have this compiled too
    def on_event(frame, event, function):
        if event == "call":
            counts.python_calls += frame.f_code.co_filename.startswith(folder)
        elif event == "c_call" and function.__name__ in _READING_METHODS:
            counts.host_reads += isinstance(function.__self__, torch.Tensor)

    gc.disable()  # a collection would run the callbacks of earlier objects' weak references
    sys.setprofile(on_event)
    try:
        action()
    finally:
        sys.setprofile(None)
        gc.enable()
    return counts
