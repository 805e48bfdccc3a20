"""A stand-in for a GPU, so that a machine with only a CPU can find misplaced tensors.

Its tensors report a device of their own, and hold a CPU tensor that does the arithmetic. As on
CUDA, an operation that mixes them with CPU tensors fails, and so do `.numpy()` and a CPU's random
generator. It shows nothing of CUDA's kernels, precision, memory or timing.

A backend can't be unregistered, and torch then takes it for the machine's accelerator. So
`register` is only for a process that runs nothing else.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten = torch.ops.aten

COPIES = {aten._to_copy, aten.copy_, aten._copy_from}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_libraries = []  # torch unregisters a library's kernels when it is collected.


class StandInTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=torch.device(NAME, 0),
        )
        tensor.cpu_values = values
        return tensor

    def __repr__(self):
        return f"{NAME}({self.cpu_values})"

    def tolist(self):
        return self.cpu_values.tolist()

    def data_ptr(self):
        return self.cpu_values.data_ptr()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy.")
        return self.cpu_values.numpy()

    # With these two, `Module.to` swaps parameters in place, and so keeps tied weights tied.
    def __tensor_flatten__(self):
        return ["cpu_values"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return StandInTensor(tensors["cpu_values"])

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run_on_cpu(operation, *args, **(kwargs or {}))


def _run_on_cpu(operation, *args, **kwargs):
    leaves, structure = pytree.tree_flatten((args, kwargs))
    _check_devices(operation, args, leaves)
    cpu_args, cpu_kwargs = pytree.tree_unflatten([_to_cpu(leaf) for leaf in leaves], structure)
    result = operation(*cpu_args, **cpu_kwargs)
    if kwargs.get("device") is not None and kwargs["device"].type == "cpu":
        return result
    if operation._schema.is_mutable:
        # An operation in place returns the very tensor that it was given.
        originals = {id(_to_cpu(leaf)): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
        result = pytree.tree_map_only(
            torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else StandInTensor(t), result
        )
        if torch.Tag.inplace_view in operation.tags:
            return return_and_correct_aliasing(operation, args, kwargs, result)
        return result
    if operation.is_view:
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(args[0].is_inference()):
            return pytree.tree_map_only(torch.Tensor, StandInTensor, result)
    return pytree.tree_map_only(torch.Tensor, StandInTensor, result)


def _to_cpu(value):
    if isinstance(value, StandInTensor):
        return value.cpu_values
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value


def _check_devices(operation, args, leaves):
    """Apply CUDA's rules: only copies, indices and single numbers may be on the CPU."""
    if operation.overloadpacket in COPIES:
        return
    if operation.overloadpacket in INDEXING:
        leaves = [args[0], *args[2:]]
    for leaf in leaves:
        is_cpu_tensor = isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.ndim > 0
        if is_cpu_tensor or isinstance(leaf, torch.Generator):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operation} found {NAME}:0 "
                f"and a {type(leaf).__name__} on the cpu."
            )


def register():
    """Make `torch.device("standin")` usable."""
    _setup_privateuseone_for_python_backend(NAME)
    # Functions such as `torch.zeros(device=...)` have no tensor to dispatch on.
    fallback = torch.library.Library("_", "IMPL")
    fallback.fallback(_run_on_cpu, "PrivateUse1")
    _libraries.append(fallback)
