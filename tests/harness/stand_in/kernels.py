"""Gives the stand-in's tensors real values. Importing this replaces torch's CUDA kernels."""

import contextlib
import functools
import os
import threading
import warnings

import torch

from tests.harness.stand_in.launching import launch, runtime
from tests.harness.stand_in.twins import numbers_in

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")

# These launch no kernel, so torch's own code serves.
_HOST_ONLY = {
    *("_local_scalar_dense", "_resize_output_", "empty", "empty_strided", "is_set_to"),
    *("record_stream", "resize_", "set_", "_efficientzerotensor", "_fused_sdp_choice"),
}


class _Thread(threading.local):
    uses_torchs_own = False


_thread = _Thread()


@contextlib.contextmanager
def _switched_on(switch):
    switch(True)
    try:
        yield
    finally:
        switch(False)


def torchs_own_host_code():
    """Within this, the real CUDA operators run, with their checks. Their kernels do nothing."""

    def switch(is_on):
        _thread.uses_torchs_own = is_on
        runtime.stand_in_ignore_launches(is_on)

    return _switched_on(switch)


def _dropout(values, probability, train):
    kept = 1 - probability if train is not False else 1
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(kept)
    return values * mask * (1 / kept if kept else 0), mask


def _in_float(operator):
    return lambda values, dim, half_to_float: launch(
        operator, False, (values.float() if half_to_float else values, dim, False), {}
    )


# Where the CPU's kernel takes other arguments, or would draw from the CPU's generator.
_REWRITTEN = {
    aten.native_dropout.default: _dropout,
    aten._softmax.default: _in_float(aten._softmax.default),
    aten._log_softmax.default: _in_float(aten._log_softmax.default),
}


def _is_transfer(operator, args):
    return operator is aten.copy_.default and args[0].device != getattr(args[1], "device", None)


def _numbers_as_tensors(operator, args):
    numbers = numbers_in(operator, args)
    return [torch.tensor(value) if index in numbers else value for index, value in enumerate(args)]


@torch.compiler.disable
def _kernel(operator, torchs_own, is_random, keys, /, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        if _thread.uses_torchs_own or _is_transfer(operator, args):
            with _switched_on(runtime.stand_in_note_kernel_is_caller):
                return torchs_own.call_boxed(keys, *_numbers_as_tensors(operator, args), **kwargs)
        if operator in _REWRITTEN:
            return _REWRITTEN[operator](*args, **kwargs)
        return launch(operator, is_random, args, kwargs)


def _operators_with_kernels():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, overload = name.partition("::")
        packet, _, overload = overload.partition(".")
        if namespace != "aten" or packet in _HOST_ONLY:
            continue
        operator = getattr(getattr(aten, packet), overload or "default")
        takes_tensors = any("Tensor" in str(each.type) for each in operator._schema.arguments)
        runs_on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")
        if takes_tensors and runs_on_cpu and not operator.is_view:
            yield operator
    yield aten.copy_.default


def _replace_kernels():
    for operator in list(_operators_with_kernels()):
        is_random = any(each.name == "generator" for each in operator._schema.arguments)
        torchs_own = torch.library.get_kernel(operator, "CUDA")
        kernel = functools.partial(_kernel, operator, torchs_own, is_random)
        _library.impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)


def _pose_as_torch(*functions):
    """A host may wait in these, and a hang's report must not take them for the user's code."""
    name = os.path.join(*torch.cuda.__path__, "stand_in_kernels.py")
    for function in functions:
        function.__code__ = function.__code__.replace(co_filename=name)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that kernels are overridden
    _replace_kernels()
_pose_as_torch(_kernel.__wrapped__, launch)
# These libraries' operators have no CPU kernels.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
# Without the driver's NVML, torch would count GPUs by starting CUDA, which spoils a later fork.
torch.cuda._raw_device_count_nvml = lambda: int(os.environ["STAND_IN_GPUS"])
