"""A second tree of modules over the backbone's own weights.

The engine changes how modules run. It does so on a twin, so the user's model stays as it was
and no weight is copied.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig

M = TypeVar("M", bound=nn.Module)


def clone(module: M) -> M:
    """Copy a module tree, in eval mode.

    The dicts of parameters and buffers are shared, so the copy follows the original to another
    device or dtype. A module that the tree holds twice becomes two.
    """
    patched_model = object.__new__(type(module))
    state = patched_model.__dict__
    state.update(module.__dict__, training=False, _compiled_call_impl=None)
    state["_modules"] = {n: m if m is None else clone(m) for n, m in module._modules.items()}
    for name in ("forward", "_old_forward"):
        call = state.get(name)
        if isinstance(call, partial) and call.args and call.args[0] is module:
            state[name] = partial(call.func, patched_model, *call.args[1:], **call.keywords)
        elif isinstance(call, MethodType) and call.__self__ is module:
            state[name] = MethodType(call.__func__, patched_model)
    return patched_model


def with_attention(runner: M, implementation: str) -> M:
    """A twin that calls another attention function."""
    patched_model = clone(runner)
    configs: dict[int, Any] = {}
    for module in patched_model.modules():
        config = module.__dict__.get("config")
        if isinstance(config, PreTrainedConfig):
            config = module.__dict__["config"] = copy.deepcopy(config, configs)
            config.output_attentions = config.output_hidden_states = False
            config.return_dict = True
            config._attn_implementation = implementation
        if hasattr(module, "rope_type"):
            # Dynamic RoPE rewrites its frequencies when the user's model reads a long input.
            module._buffers = dict(module._buffers)
    return patched_model


def override(module: nn.Module, forward: Callable[..., Any], *args: Any) -> None:
    """Make a twin's module call `forward(module, *args, ...)`."""
    # Under a `device_map`, accelerate owns `forward` and calls `_old_forward`.
    name = "_old_forward" if "_old_forward" in module.__dict__ else "forward"
    module.__dict__[name] = partial(forward, module, *args)


def current_forward(module: nn.Module) -> Callable[..., Any]:
    """What `override` would replace."""
    return module.__dict__.get("_old_forward", module.forward)
