"""What a `PromptModel`'s `state_dict` holds: all that its prompts answer with, and no backbone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from softprompt.files.rounding import restore_rounded, rounded_tensors
from softprompt.inference.task_set import TaskSet, module_key


def leave_out_backbone(model: nn.Module) -> None:
    """Keep `model.backbone`, which never changes, out of the model's checkpoints."""
    model.register_state_dict_post_hook(_drop_backbone_keys)
    model.register_load_state_dict_post_hook(_ignore_missing_backbone)


class FinishedPrompts(nn.Module):
    """Saves and loads what the trainer adds to an encoder's weights: rounding and a temperature.

    Both hold only for the weights that they were made for, so register this after the encoders,
    which are then loaded first. A prompt that has neither adds no key.
    """

    def __init__(self, tasks: TaskSet) -> None:
        super().__init__()
        self._tasks = tasks

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, bound_task in self._tasks.by_name.items():
            key = prefix + module_key(name)
            for tensor_name, tensor in rounded_tensors(bound_task).items():
                destination[f"{key}.rounded.{tensor_name}"] = tensor
            temperature = bound_task.temperature
            if temperature != 1:
                destination[f"{key}.temperature"] = torch.tensor(temperature, dtype=torch.float64)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        remaining = dict(state_dict)
        for name, bound_task in self._tasks.by_name.items():
            if bound_task.encoder is None:
                continue
            key = prefix + module_key(name)
            rounded = _pop_all(remaining, f"{key}.rounded.")
            if rounded:
                restore_rounded(bound_task, rounded)
            temperature = remaining.pop(f"{key}.temperature", None)
            if temperature is not None:
                bound_task.temperature = temperature.item()
        super()._load_from_state_dict(remaining, prefix, *arguments)  # Notes unexpected keys.


def _pop_all(state_dict: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Remove the entries whose keys begin with `prefix`, and return them without it."""
    keys = [key for key in state_dict if key.startswith(prefix)]
    return {key.removeprefix(prefix): state_dict.pop(key) for key in keys}


def _drop_backbone_keys(
    model: nn.Module, state_dict: dict[str, Tensor], prefix: str, _metadata: object
) -> None:
    _pop_all(state_dict, f"{prefix}backbone.")


def _ignore_missing_backbone(model: nn.Module, result: _IncompatibleKeys) -> None:
    """Inside another module, the model's keys have a prefix that this hook isn't told."""
    endings = tuple(model.get_submodule("backbone").state_dict(prefix="backbone."))
    result.missing_keys[:] = [key for key in result.missing_keys if not key.endswith(endings)]
