"""A second tree of modules over the backbone's own weights.

The engine changes how modules run. It does so on a copy of the tree, so the user's model stays
as it was and no weight is copied.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig


def clone[M: nn.Module](module: M) -> M:
    """Copy a module tree, in eval mode.

    The dicts of parameters and buffers are shared, so the copy follows the original to another
    device or dtype. A module that the tree holds twice becomes two.
    """
    cloned = object.__new__(type(module))
    attributes = cloned.__dict__
    attributes.update(module.__dict__, training=False, _compiled_call_impl=None)
    attributes["_modules"] = {
        name: None if child is None else clone(child) for name, child in module._modules.items()
    }
    for name in module._modules:
        attributes.pop(name, None)  # `trim_calls` may have put the original's child there.
    # A forward that was set on the instance is bound to the original, so bind it again.
    for name in ("forward", "_old_forward"):
        forward = attributes.get(name)
        if isinstance(forward, partial) and forward.args and forward.args[0] is module:
            attributes[name] = partial(forward.func, cloned, *forward.args[1:], **forward.keywords)
        elif isinstance(forward, MethodType) and forward.__self__ is module:
            attributes[name] = MethodType(forward.__func__, cloned)
    return cloned


def with_attention[M: nn.Module](model: M, implementation: str) -> M:
    """A clone of the model that calls another attention function, and no kernel from the Hub."""
    patched_model = clone(model)
    copied_configs: dict[int, Any] = {}  # So that modules that shared a config still do.
    for module in patched_model.modules():
        config = module.__dict__.get("config")
        if isinstance(config, PreTrainedConfig):
            config = copy.deepcopy(config, copied_configs)
            config.output_attentions = False
            config.output_hidden_states = False
            config.return_dict = True
            config._attn_implementation = implementation
            module.__dict__["config"] = config
        if getattr(model, "use_kernels", False):
            _remove_hub_kernels(module)
        # A model with several types of layer has a dict of RoPE types.
        rope_types = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope_types or "longrope" in rope_types:
            override(module, _rope_with_original_frequencies)
    return patched_model


def trim_calls(patched_model: nn.Module) -> None:
    """Cut the Python around a finished clone's arithmetic, which on few tokens takes as long."""
    for module in patched_model.modules():
        if type(module) is nn.Dropout:
            override(module, _unchanged)
        # A child is otherwise found by `__getattr__`, after an ordinary look-up has failed.
        for name, child in module._modules.items():
            if not hasattr(type(module), name):
                vars(module)[name] = child


def _unchanged(module: nn.Module, x: Tensor) -> Tensor:
    return x


def override(module: nn.Module, forward: Callable[..., Any], *args: object) -> None:
    """Make a cloned module call `forward(module, *args, ...)` in place of its own."""
    # Under a `device_map`, accelerate owns `forward` and calls `_old_forward`.
    name = "_old_forward" if "_old_forward" in module.__dict__ else "forward"
    module.__dict__[name] = partial(forward, module, *args)


def override_once(module: nn.Module, forward: Callable[..., Any], *args: object) -> None:
    """Like `override`, but only for the module's next call.

    LED calls its embedding layer a second time, for the padding that it adds to a row.
    """
    previous = current_forward(module)

    def restore_and_call(module: nn.Module, *inputs: object) -> object:
        override(module, lambda _, *later_inputs: previous(*later_inputs))
        return forward(module, *args, *inputs)

    override(module, restore_and_call)


def current_forward(module: nn.Module) -> Callable[..., Any]:
    """The function that `override` would replace."""
    return module.__dict__.get("_old_forward", module.forward)


def _remove_hub_kernels(module: nn.Module) -> None:
    """Undo `use_kernels` on a cloned module. Some of those kernels have no backward pass."""
    attributes = module.__dict__
    if hasattr(type(module), "kernel_layer_name"):
        if "_old_forward" in attributes:
            attributes["_old_forward"] = MethodType(type(module).forward, module)
        else:
            attributes.pop("forward", None)
    if "_kernel_funcs" in attributes:
        # A function such as RoPE's is held as a module, and a fresh one runs the torch code.
        functions = attributes["_kernel_funcs"]
        attributes["_kernel_funcs"] = {name: type(held)() for name, held in functions.items()}


def _rope_with_original_frequencies(
    rope: nn.Module, *args: object, **kwargs: object
) -> tuple[Tensor, Tensor]:
    """Run a RoPE that rewrites its frequencies whenever the user's model reads a long input.

    The engine's rows are never that long. It neither reads nor writes the changing buffers.
    """
    private = clone(rope)
    private._buffers = {
        name: rope._buffers.get(name.replace("inv_freq", "original_inv_freq"), buffer)
        for name, buffer in rope._buffers.items()
    }
    return type(rope).forward(private, *args, **kwargs)
