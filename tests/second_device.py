"""A stand-in for a GPU, so that a machine with only a CPU can find misplaced tensors.

It is a torch backend written in Python. Its tensors are ordinary ones on the device `standin:0`,
whose memory is really the CPU's, and each operation runs the CPU's kernel on that memory. As on
CUDA, an operation that mixes devices fails, and so do `.numpy()` and a CPU's random generator.
It shows nothing of CUDA's kernels, precision, memory or timing.

A backend can't be unregistered, and torch then takes it for the machine's accelerator. So
`register` is only for a process that runs nothing else.
"""

from contextlib import nullcontext
from functools import partial

import torch
from torch.utils import backend_registration

NAME = "standin"
CPU = torch.device("cpu")
CPU_GENERATOR = torch.Generator
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten

VIEWS = [
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
]
CONVOLUTIONS = [aten.convolution.default, aten.convolution_backward.default]
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_device_generators = {}  # By address.
_libraries = []  # torch unregisters a library's kernels when it is collected.


def register():
    """Make `torch.device("standin")` usable."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    torch.Generator = _GeneratorFactory("Generator", (), {})
    fallback = torch.library.Library("_", "IMPL")
    fallback.fallback(_run_on_cpu, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # It casts nothing.
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    kernels.impl("histc", _histc, "PrivateUse1")
    for operation in CONVOLUTIONS:  # torch would look for kernels of other names.
        kernels.impl(operation, partial(_run_on_cpu, operation), "PrivateUse1")
    for view in VIEWS:  # These only change a tensor's sizes and strides.
        kernels.impl(view, partial(view.redispatch, CPU_KERNEL), "PrivateUse1")
    _libraries.extend([fallback, kernels])


def _run_on_cpu(operation, *args, **kwargs):
    if operation.overloadpacket in INDEXING:
        _check_devices(operation, [args[0], *args[2:]])
    else:
        _check_devices(operation, [*args, *kwargs.values()])

    originals = {}  # The tensors that were given, by the ids of their aliases.

    def to_cpu(value):
        if isinstance(value, list):
            return [to_cpu(item) for item in value]
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            alias = _cpu_alias(value)
            originals[id(alias)] = value
            return alias
        return CPU if isinstance(value, torch.device) else value

    def to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(to_device(item) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        # An operation in place returns the tensor that it was given, which it may have resized.
        original = originals[id(value)]
        return original if original.shape == value.shape else _point_at(original, value)

    cpu_args = to_cpu(list(args))
    # On its way to Python, the 2 of `tensor % 2` has turned from a tensor back into a number.
    for index, (value, argument) in enumerate(zip(args, operation._schema.arguments, strict=False)):
        if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType):
            cpu_args[index] = torch.tensor(value)
    cpu_kwargs = {name: to_cpu(value) for name, value in kwargs.items()}
    with torch.no_grad():
        return to_device(operation(*cpu_args, **cpu_kwargs))


def _check_devices(operation, values):
    """Apply CUDA's rule: beside indices, only single numbers may be on the CPU."""
    for value in values:
        if isinstance(value, list):
            _check_devices(operation, value)
        is_cpu_tensor = isinstance(value, torch.Tensor) and value.is_cpu and value.ndim > 0
        is_cpu_generator = (
            isinstance(value, CPU_GENERATOR) and value._cdata not in _device_generators
        )
        if is_cpu_tensor or is_cpu_generator:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operation} found {NAME}:0 "
                f"and a {type(value).__name__} on the cpu."
            )


def _point_at(tensor, cpu_tensor):
    """Give a tensor on the stand-in the memory and shape of one on the CPU."""
    memory = cpu_tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    storage.cpu_memory = memory  # This also keeps the memory alive.
    layout = cpu_tensor.storage_offset(), cpu_tensor.shape, cpu_tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)


def _cpu_alias(tensor):
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().cpu_memory, *layout)


def _copy_from(source, destination, non_blocking=False):
    cpu_source = source if source.is_cpu else _cpu_alias(source)
    cpu_destination = destination if destination.is_cpu else _cpu_alias(destination)
    with torch.no_grad():
        cpu_destination.copy_(cpu_source)
    return destination


def _lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    """Off the CPU, torch's LSTM calls this fused operation, which has no CPU kernel."""
    gates = input_gates + hidden_gates + input_bias + hidden_bias  # [batch, 4 * hidden]
    input_gate, forget_gate, update, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * update.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _histc(values, *args):
    """CUDA's kernel takes integers, which a mixture of experts relies on. The CPU's does not."""
    return _run_on_cpu(aten.histc.default, values.float(), *args).to(values.dtype)


class _GeneratorFactory(type):
    """A backend written in Python can't have generators, so it is given CPU ones that it notes."""

    def __call__(cls, device="cpu"):
        if torch.device(device).type == NAME:
            generator = CPU_GENERATOR()
            _device_generators[generator._cdata] = generator
            return generator
        return CPU_GENERATOR(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, CPU_GENERATOR)


class _DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return nullcontext()

    def synchronize(self, device=None):
        """Nothing runs in the background."""
