"""A run's state in one safetensors file. It holds nothing of the backbone, and no pickle."""

import json
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from softprompt.errors import SoftpromptError, first_line
from softprompt.files.atomic import atomic_write

VERSION = 1
_KEY = "softprompt.checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, Any]
    """What must be the same for a run to count as this one."""
    state: dict[str, Any]
    tensors: dict[str, Tensor]

    def write(self, path: Path) -> None:
        header = json.dumps({"version": VERSION, "settings": self.settings, "state": self.state})
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        with atomic_write(path) as file:
            file.write(save(tensors, {_KEY: header}))

    @classmethod
    def read(cls, path: Path, settings: dict[str, Any]) -> "Checkpoint | None":
        """The checkpoint at `path` if there is one; it must be of a run with these settings."""
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()[_KEY])
                if header["version"] != VERSION:
                    raise ValueError(f"it has format version {header['version']}, not {VERSION}")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
            saved = cls(dict(header["settings"]), dict(header["state"]), tensors)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise SoftpromptError(
                f"Can't resume from {path}: {first_line(error)}. Delete it to start again."
            ) from error
        now = json.loads(json.dumps(settings))
        if changed := [
            key for key in now | saved.settings if now.get(key) != saved.settings.get(key)
        ]:
            was = saved.settings
            raise other_run(
                path,
                [f"{k} (it was {was[k]})" if isinstance(was.get(k), Real) else k for k in changed],
            )
        return saved


def other_run(path: Path | None, changed: list[str]) -> SoftpromptError:
    return SoftpromptError(
        f"{path} holds an unfinished run that differs from this one in: {', '.join(changed)}. "
        "Change that back to resume it, or delete the file to start again."
    )
