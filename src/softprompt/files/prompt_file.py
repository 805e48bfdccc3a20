"""The prompt file: a task's tensors, and all that is needed to use them, in safetensors."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from softprompt.encoders import Prompt
from softprompt.engine.identity import Identity
from softprompt.errors import SoftpromptError, brief, first_line, listing
from softprompt.files.atomic import replacing
from softprompt.tasks import Task

VERSION = 1
MOST_BYTES = 4 * 2**30
_KEY = "softprompt"
_PLACEMENT = {
    "leading_tokens": "after_bos",
    "prefix_keys": "already_rotated",
    "prefix_bias": "relative_position",
}
_RANKS = {
    "embeddings": 2,
    "label_vectors": 2,
    "prefix.encoder": 5,
    "prefix.decoder": 5,
    "prefix.cross": 5,
}


@dataclass(frozen=True)
class PromptFile:
    name: str
    task: Task
    method: str | None
    backbone: Identity
    prompt: Prompt
    position_offset: int

    def write(self, path: Path) -> None:
        tensors = {
            n: t.detach().float().cpu().contiguous().clone()
            for n, t in self.prompt.tensors().items()
        }
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise SoftpromptError(
                f"The prompt of {self.name!r} holds NaN or infinity, so it was not saved. "
                "Train it again with a lower learning rate."
            )
        header = {
            "version": VERSION,
            "name": self.name,
            "method": self.method,
            "task": self.task.to_dict(),
            "backbone": asdict(self.backbone),
            "placement": {"position_offset": self.position_offset, **_PLACEMENT},
        }
        with replacing(path) as file:
            file.write(save(tensors, {_KEY: json.dumps(header, separators=(",", ":"))}))

    @classmethod
    def read(cls, path: Path) -> "PromptFile":
        if not path.is_file():
            raise SoftpromptError(f"Expected a prompt file at {path}, but there is no such file.")
        try:
            if path.stat().st_size > MOST_BYTES:
                raise SoftpromptError("it is over 4 GiB, the limit for a prompt.")
            with safe_open(path, "pt") as file:
                header = _header(file.metadata())
                if unknown := set(file.keys()) - _RANKS.keys():
                    raise SoftpromptError(f"it has tensors that no prompt has: {listing(unknown)}.")
                tensors = {name: _checked(name, file.get_tensor(name)) for name in file.keys()}
            prompt = Prompt.from_tensors(tensors)
            placement = dict(header["placement"])
            offset = placement.pop("position_offset", None)
            if placement != _PLACEMENT:
                raise SoftpromptError(
                    f"it asks for the placement {brief(header['placement'], 200)}, but this "
                    f"release has only {_PLACEMENT}. Upgrade softprompt."
                )
            name, method = header["name"], header["method"]
            if not isinstance(name, str) or not isinstance(method, str if tensors else type(None)):
                raise ValueError("its name or method doesn't fit its tensors")
            return cls(
                name,
                Task.from_dict(header["task"]),
                method,
                Identity(**header["backbone"]),
                prompt,
                offset,
            )
        except SoftpromptError as error:
            raise SoftpromptError(f"Can't use {path}: {error}") from None
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise SoftpromptError(
                f"{path} is damaged or is not a prompt file ({type(error).__name__}: "
                f"{first_line(error)[:200]}). Expected a file that save_task wrote."
            ) from error


def _header(metadata: dict[str, str] | None) -> dict[str, Any]:
    if _KEY not in (metadata or {}):
        raise SoftpromptError("it is a safetensors file, but not one that save_task wrote.")
    header = json.loads((metadata or {})[_KEY])
    if header["version"] != VERSION:
        raise SoftpromptError(
            f"it has format version {brief(header['version'])}, but this release reads version "
            f"{VERSION}. Upgrade softprompt."
        )
    return header


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype != torch.float32 or tensor.ndim != _RANKS[name] or not tensor.numel():
        raise SoftpromptError(
            f"expected {name} to be float32 with {_RANKS[name]} dimensions, none empty, but found "
            f"{tensor.dtype} {list(tensor.shape)}."
        )
    if not tensor.isfinite().all():
        raise SoftpromptError(f"{name} holds NaN or infinity. Get a fresh copy, or train it again.")
    return tensor.clone()  # Or it would stay mapped to a file that others can change.
