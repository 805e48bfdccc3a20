"""A run's state in one safetensors file. It holds none of the backbone's weights, and no pickle."""

import json
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from softprompt.errors import SoftpromptError, first_line
from softprompt.files.atomic import atomic_write
from softprompt.files.identity import Identity
from softprompt.tasks import Task
from softprompt.training import checkpoint_v1
from softprompt.training.history import History
from softprompt.training.task_state import Progress, TaskState, flatten, unflatten

VERSION = 2
_METADATA_KEY = "softprompt.checkpoint"


@dataclass(frozen=True)
class RunConfig:
    """Everything that must be the same for a run to count as the one in a checkpoint.

    Attributes:
        settings: JSON values, each under the words that an error calls it by.
        tasks: Each task by its name.
        backbone: The backbone's identity. Format 1 has only the fingerprint in `settings`.
        began_in_format_1: Whether the run's first checkpoint had that format.
    """

    settings: dict[str, Any]
    tasks: dict[str, Task]
    backbone: Identity | None
    began_in_format_1: bool = False

    @classmethod
    def describe(
        cls, states: list[TaskState], backbone: Identity, seed: int, precision: str, format_1: bool
    ) -> "RunConfig":
        settings = {
            "tasks": [state.name for state in states],
            "seed": seed,
            "precision": precision,
            # Unlike `Identity.matches`, this doesn't allow for rounding to another dtype.
            "the backbone or its dtype": backbone.fingerprint + backbone.stamp,
        }
        for state in states:
            for setting, value in _task_settings(state).items():
                settings[f"{setting} of {state.name!r}"] = value
        tasks = {state.name: state.bound_task.task for state in states}
        return cls(settings, tasks, backbone, format_1)

    def starting_prompt(self, name: str) -> str:
        """The digest of the saved prompt that a task started from, or "" if there was none."""
        return self.settings.get(f"the starting prompt of {name!r}", "")

    def differences(self, earlier: "RunConfig") -> list[str]:
        """Name each thing that differs from an earlier run's."""
        changed = [
            f"the task {n!r}" for n, task in self.tasks.items() if task != earlier.tasks.get(n)
        ]
        if self.backbone and earlier.backbone and not self.backbone.matches(earlier.backbone):
            changed.append("the backbone")
        for setting in self.settings | earlier.settings:
            value = earlier.settings.get(setting)
            if value != self.settings.get(setting):
                changed.append(
                    f"{setting} (it was {value})" if isinstance(value, Real) else setting
                )
        return changed


def _task_settings(state: TaskState) -> dict[str, Any]:
    encoder = state.encoder
    shapes = [list(tensor.shape) for tensor in encoder.state_dict().values()]
    settings = {
        "the method": [encoder.method, encoder.seed, shapes],
        "the starting prompt": encoder.source,
        "the training data": state.sampler.digest,
        "the steps": state.steps,
        "the batch size": state.batch_size,
        "the learning rate": state.learning_rate,
        "the balancing": bool(state.sampler.balanced),
        "the bits": state.bits,
    }
    if state.validation is not None:
        settings["the validation data"] = state.validation.digest
        settings["the metrics"] = [getattr(m, "__name__", "") for m in state.validation.metrics]
        settings["the validation schedule"] = [state.validate_every, state.patience]
    return settings


@dataclass(frozen=True)
class Checkpoint:
    """An unfinished run. `progress` and `tensors` have an entry for each task, in order."""

    path: Path
    config: RunConfig
    history: History
    loss_scale: float
    progress: list[Progress]
    tensors: list[dict[str, Tensor]]

    def write(self) -> None:
        backbone = self.config.backbone
        header = {
            "version": VERSION,
            "settings": self.config.settings,
            "tasks": {name: task.to_dict() for name, task in self.config.tasks.items()},
            "backbone": None if backbone is None else asdict(backbone),
            "began_in_format_1": self.config.began_in_format_1,
            "history": vars(self.history),
            "loss_scale": self.loss_scale,
            "progress": [asdict(progress) for progress in self.progress],
        }
        tensors = flatten({str(index): tensors for index, tensors in enumerate(self.tensors)})
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        with atomic_write(self.path) as file:
            file.write(save(tensors, {_METADATA_KEY: json.dumps(header, ensure_ascii=False)}))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint | None":
        """Return the checkpoint at `path`, or None if there is no such file."""
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()[_METADATA_KEY])
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
            if header["version"] == 1:
                header, tensors = checkpoint_v1.upgrade(header, tensors)
            elif header["version"] != VERSION:
                raise SoftpromptError(
                    f"Can't resume from {path}: it has format {header['version']}, but this "
                    f"release reads up to format {VERSION}. Upgrade softprompt."
                )
            tasks = {name: Task.from_dict(task) for name, task in header["tasks"].items()}
            backbone = Identity(**header["backbone"]) if header["backbone"] else None
            progress = [Progress(**values) for values in header["progress"]]
            by_task = unflatten(tensors)
            return cls(
                path,
                RunConfig(dict(header["settings"]), tasks, backbone, header["began_in_format_1"]),
                History(**header["history"]),
                float(header["loss_scale"]),
                progress,
                [by_task[str(index)] for index in range(len(progress))],
            )
        except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
            raise SoftpromptError(
                f"Can't resume from {path}: {first_line(error)}. Delete it to start again."
            ) from error

    def restore(self, config: RunConfig, states: list[TaskState]) -> None:
        """Put the saved state into `states`. If it is of another run, refuse and change nothing."""
        changed = config.differences(self.config)
        if not changed:
            for state, tensors in zip(states, self.tensors, strict=True):
                if not state.has_same_start(tensors):
                    changed.append(f"the start of {state.name!r}")
        if changed:
            raise SoftpromptError(
                f"{self.path} holds an unfinished run that differs from this one in: "
                f"{', '.join(changed)}. Change that back to resume it, or delete the file to "
                "start again."
            )
        for state, tensors, progress in zip(states, self.tensors, self.progress, strict=True):
            state.load_state_dict(tensors, progress)
