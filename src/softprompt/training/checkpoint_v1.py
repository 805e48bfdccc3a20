"""Turn a checkpoint of format 1 into one of format 2."""

import re
from typing import Any

from torch import Tensor

from softprompt.tasks import Task


def upgrade(
    header: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and the tensors as format 2 has them."""
    settings, state = dict(header["settings"]), header["state"]
    tasks = {}
    for name in settings["tasks"]:
        # The task goes on being rendered as it was, since that is what the prompt has learned.
        task = Task.from_dict(settings.pop(f"the task of {name!r}"), format_version=1)
        tasks[name] = task.to_dict()
        settings[f"the balancing of {name!r}"] = False
        settings[f"the bits of {name!r}"] = 32
    upgraded = {
        "settings": settings,
        "tasks": tasks,
        "backbone": None,
        "began_in_format_1": True,
        "history": state["history"],
        "loss_scale": state["scale"],
        "progress": [_progress(saved) for saved in state["progress"]],
    }
    return upgraded, {_tensor_name(name, tensors): tensor for name, tensor in tensors.items()}


def _progress(saved: dict[str, Any]) -> dict[str, Any]:
    # Format 1 never validated step 0, and was always written after any validation that was due.
    return {
        "step": saved["step"],
        "validated_step": saved["step"],
        "best_rank": saved["best_rank"],
        "only_label": saved["only_label"],
        "best_trained_rank": saved["best_rank"],
        "validations_without_gain": saved["setbacks"],
    }


def _tensor_name(name: str, tensors: dict[str, Tensor]) -> str:
    module, _, _ = name.rpartition(".")
    if f"{module}.origin" not in tensors:  # Only `Reparameterized` tensors have been renamed.
        return name
    name = re.sub(r"\.seeds$", ".delta", name)
    return re.sub(r"/anchors\.(?=\d)", "/trainable.", name)
