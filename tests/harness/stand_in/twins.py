"""CPU tensors over the stand-in's device memory, and calls of operators on them."""

import functools

import torch


def map_tensors(function, value):
    """Apply `function` to the tensors among an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_tensors(function, each) for each in value]
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


@functools.cache
def _tensor_positions(operator):
    declared = enumerate(operator._schema.arguments)
    return [index for index, each in declared if str(each.type) == "Tensor" and not each.kwarg_only]


def numbers_in(operator, args):
    """Where a tensor has come as a number. The 1 of `x + 1` reaches a kernel in Python so."""
    return [
        index
        for index in _tensor_positions(operator)
        if isinstance(args[index], int | float | complex)
    ]


def on_host(tensor):
    """A CPU tensor over the same memory. Like a kernel's pointer, it does not keep that memory."""
    if not tensor.is_cuda:
        return tensor.clone()  # a kernel gets its value at the launch
    if not tensor.numel():
        return zeros_like(tensor)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    twin = torch.empty(0, dtype=tensor.dtype)
    twin.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.conj() if tensor.is_conj() else twin


def zeros_like(tensor):
    if not tensor.is_cuda:
        return tensor.clone()
    zeros = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    zeros.untyped_storage().fill_(0)
    return zeros


class Call:
    """One call of an operator, with CPU twins in the place of its tensors."""

    def __init__(self, operator, arguments, make_twin):
        self.args, self.kwargs = map_tensors(make_twin, arguments)
        # The packet finds the overload that takes a number.
        self.operator = operator.overloadpacket if numbers_in(operator, self.args) else operator
        self.twins = tensors_in((self.args, self.kwargs))

    def run(self):
        return self.operator(*self.args, **self.kwargs)

    def new_among(self, results):
        given = set(map(id, self.twins))
        return [each for each in tensors_in(results) if id(each) not in given]

    def write(self, results, outputs):
        for output, result in zip(outputs, self.new_among(results), strict=True):
            output.copy_(result)


def allocate(call, results, tensors, device):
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
        outputs.append(on_host(made))
        return made

    returned = map_tensors(on_device, results)
    return tuple(returned) if isinstance(results, tuple) else returned, outputs
