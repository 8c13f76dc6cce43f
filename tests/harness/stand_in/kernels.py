"""Gives the stand-in's tensors real values. Importing this replaces torch's CUDA kernels.

Each operator runs its CPU kernel on the same memory, in stream order. While the stream is busy
the host must not wait, so the CPU kernel first runs on zeros, to show what to allocate.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
import warnings

import torch

aten = torch.ops.aten
_runtime = ctypes.CDLL(None)
_runtime.stand_in_is_idle.restype = ctypes.c_bool
_library = torch.library.Library("aten", "IMPL")

# These launch no kernel, so torch's own code serves.
_HOST_ONLY = {
    *("_local_scalar_dense", "_resize_output_", "empty", "empty_strided", "is_set_to"),
    *("record_stream", "resize_", "set_", "_efficientzerotensor", "_fused_sdp_choice"),
}
# On a GPU too, these take some tensors from the CPU.
_TAKE_CPU_TENSORS = ("index", "_index_put", "_foreach", "_ctc_loss", "copy_")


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
        _runtime.stand_in_ignore_launches(is_on)

    return _switched_on(switch)


def _map(function, value):
    """Apply `function` to the tensors among an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [_map(function, each) for each in value]
    if isinstance(value, dict):
        return {name: _map(function, each) for name, each in value.items()}
    return value


def _tensors_in(value):
    found = []
    _map(found.append, value)
    return found


def _on_host(tensor):
    """A CPU tensor over the same memory. Like a kernel's pointer, it does not keep that memory."""
    if not tensor.is_cuda:
        return tensor.clone()  # a kernel gets its value at the launch
    if not tensor.numel():
        return _zeros_like(tensor)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    twin = torch.empty(0, dtype=tensor.dtype)
    twin.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.conj() if tensor.is_conj() else twin


def _zeros_like(tensor):
    if not tensor.is_cuda:
        return tensor.clone()
    zeros = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    zeros.untyped_storage().fill_(0)
    return zeros


class _Call:
    """One call of an operator, with CPU twins in the place of its tensors."""

    def __init__(self, operator, arguments, make_twin):
        self.operator = operator
        self.args, self.kwargs = _map(make_twin, arguments)
        self.twins = _tensors_in((self.args, self.kwargs))

    def run(self):
        return self.operator(*self.args, **self.kwargs)

    def new_among(self, results):
        given = set(map(id, self.twins))
        return [each for each in _tensors_in(results) if id(each) not in given]

    def write(self, results, outputs):
        for output, result in zip(outputs, self.new_among(results), strict=True):
            output.copy_(result)


def _allocate(call, results, tensors, device):
    """The CUDA tensors that match a call's results, and twins of those that are new."""
    originals = dict(zip(map(id, call.twins), tensors, strict=True))
    for twin, tensor in zip(call.twins, tensors, strict=True):
        if twin.shape != tensor.shape:  # an `out` argument
            tensor.resize_(twin.shape)
    outputs = []

    def on_device(result):
        if id(result) in originals:
            return originals[id(result)]
        made = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
        outputs.append(_on_host(made))
        return made

    returned = _map(on_device, results)
    return tuple(returned) if isinstance(results, tuple) else returned, outputs


def _run_now(operator, arguments, tensors, device):
    call = _Call(operator, arguments, _on_host)
    results = call.run()
    returned, outputs = _allocate(call, results, tensors, device)
    call.write(results, outputs)
    for twin, tensor in zip(call.twins, tensors, strict=True):
        if tensor.is_cuda and twin.numel() and twin.data_ptr() != tensor.data_ptr():
            _on_host(tensor).copy_(twin)  # an empty `out`, whose twin has grown
    return returned


def _run_in_turn(operator, arguments, tensors, device, stream):
    generator = arguments[1].get("generator")
    seed = generator and generator.initial_seed()
    rehearsal = _Call(operator, arguments, _zeros_like)
    returned, outputs = _allocate(rehearsal, rehearsal.run(), tensors, device)
    if generator:
        generator.manual_seed(seed)
    call = _Call(operator, arguments, _on_host)
    number = next(_numbers)
    _queued[number] = call, outputs, torch.cuda.is_current_stream_capturing()
    if error := _runtime.cudaLaunchHostFunc(stream, _run_queued, ctypes.c_void_p(number)):
        raise torch.AcceleratorError(f"CUDA error: device-side assert triggered ({error})")
    return returned


_queued = {}
_numbers = itertools.count(1)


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
        _runtime.stand_in_fail_assert()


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


def _launch(operator, is_random, args, kwargs):
    tensors = _tensors_in((args, kwargs))
    device = _device_of(operator, tensors)
    if is_random:
        kwargs["generator"] = _cpu_generator(kwargs.get("generator"), device)
    call = operator, (args, kwargs), tensors, device
    with torch.cuda._DeviceGuard(device.index):
        if _needs_values_on_host(operator, tensors):
            torch.cuda.current_stream().synchronize()
            return _run_now(*call)
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))
        if _runtime.stand_in_is_idle(stream):
            # The other way tells a wrong call, which raises, from wrong values, which assert.
            with contextlib.suppress(RuntimeError, IndexError):
                return _run_now(*call)
        return _run_in_turn(*call, stream)


def _dropout(values, probability, train):
    kept = 1 - probability if train is not False else 1
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(kept)
    return values * mask * (1 / kept if kept else 0), mask


def _in_float(operator):
    return lambda values, dim, half_to_float: _launch(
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
    """A kernel in Python gets the 1 of `x + 1` as a number, and torch's own wants a tensor."""
    for value, declared in zip(args, operator._schema.arguments, strict=False):
        is_number = isinstance(value, int | float) and str(declared.type) == "Tensor"
        yield torch.tensor(value) if is_number else value


@torch.compiler.disable
def _kernel(operator, torchs_own, is_random, keys, /, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        if _thread.uses_torchs_own or _is_transfer(operator, args):
            with _switched_on(_runtime.stand_in_note_kernel_is_caller):
                return torchs_own.call_boxed(keys, *_numbers_as_tensors(operator, args), **kwargs)
        if operator in _REWRITTEN:
            return _REWRITTEN[operator](*args, **kwargs)
        return _launch(operator, is_random, args, kwargs)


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
_pose_as_torch(_kernel.__wrapped__, _launch)
# These libraries' operators have no CPU kernels.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
# Without the driver's NVML, torch would count GPUs by starting CUDA, which spoils a later fork.
torch.cuda._raw_device_count_nvml = lambda: int(os.environ["STAND_IN_GPUS"])
