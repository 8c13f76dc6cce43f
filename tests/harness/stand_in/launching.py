"""Runs an operator's CPU kernel on device memory, in stream order.

While the stream is busy the host must not wait. So the kernel first runs on zeros, to show what
to allocate, and the real call is queued.
"""

import contextlib
import ctypes
import itertools
import sys

import torch

from tests.harness.stand_in.twins import Call, allocate, on_host, tensors_in, zeros_like

aten = torch.ops.aten
runtime = ctypes.CDLL(None)
runtime.stand_in_is_idle.restype = ctypes.c_bool

# On a GPU too, these take some tensors from the CPU.
_TAKE_CPU_TENSORS = ("index", "_index_put", "_foreach", "_ctc_loss", "copy_")

_queued = {}
_numbers = itertools.count(1)


def _run_now(operator, arguments, tensors, device):
    call = Call(operator, arguments, on_host)
    results = call.run()
    returned, outputs = allocate(call, results, tensors, device)
    call.write(results, outputs)
    for twin, tensor in zip(call.twins, tensors, strict=True):
        if tensor.is_cuda and twin.numel() and twin.data_ptr() != tensor.data_ptr():
            on_host(tensor).copy_(twin)  # an empty `out`, whose twin has grown
    return returned


def _run_in_turn(operator, arguments, tensors, device, stream):
    generator = arguments[1].get("generator")
    seed = generator and generator.initial_seed()
    rehearsal = Call(operator, arguments, zeros_like)
    returned, outputs = allocate(rehearsal, rehearsal.run(), tensors, device)
    if generator:
        generator.manual_seed(seed)
    call = Call(operator, arguments, on_host)
    number = next(_numbers)
    _queued[number] = call, outputs, torch.cuda.is_current_stream_capturing()
    if error := runtime.cudaLaunchHostFunc(stream, _run_queued, ctypes.c_void_p(number)):
        raise torch.AcceleratorError(f"CUDA error: device-side assert triggered ({error})")
    return returned


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run_queued(number):
    call, outputs, is_in_a_graph = _queued[number]
    if not is_in_a_graph:
        del _queued[number]
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            call.write(call.run(), outputs)
    except Exception as error:  # it ran on zeros, so the values are at fault
        print(f"stand-in: assertion failed in {call.operator}: {error}", file=sys.stderr)
        runtime.stand_in_fail_assert()


def _device_of(operator, tensors):
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim()}
    if len(devices) > 1 and not operator.__name__.startswith(_TAKE_CPU_TENSORS):
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}")
    return next(tensor.device for tensor in tensors if tensor.is_cuda)


def _cpu_generator(generator, device):
    """One whose numbers follow from the state of the CUDA generator, which moves on."""
    if torch.cuda.is_current_stream_capturing():
        return torch.Generator()
    generator = generator or torch.cuda.default_generators[device.index]
    state = generator.initial_seed(), generator.get_offset()
    generator.set_offset(generator.get_offset() + 4)
    return torch.Generator().manual_seed(hash(state))


def _needs_values_on_host(operator, tensors):
    if operator.overloadpacket is aten.index:
        return any(index.dtype is torch.bool and index.is_cuda for index in tensors[1:])
    return torch.Tag.dynamic_output_shape in operator.tags or operator is aten.equal.default


def launch(operator, is_random, args, kwargs):
    tensors = tensors_in((args, kwargs))
    device = _device_of(operator, tensors)
    if is_random:
        kwargs["generator"] = _cpu_generator(kwargs.get("generator"), device)
    call = operator, (args, kwargs), tensors, device
    with torch.cuda._DeviceGuard(device.index):
        if _needs_values_on_host(operator, tensors):
            torch.cuda.current_stream().synchronize()
            return _run_now(*call)
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
        if runtime.stand_in_is_idle(stream):
            # The other way tells a wrong call, which raises, from wrong values, which assert.
            with contextlib.suppress(RuntimeError, IndexError):
                return _run_now(*call)
        return _run_in_turn(*call, stream)
