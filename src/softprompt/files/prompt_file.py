"""The prompt file: a task's tensors, and all that is needed to use them, in safetensors.

Nothing here imports torch, so that looking at a file is instant.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from softprompt.errors import SoftpromptError, brief, first_line, listing, require_count
from softprompt.files.atomic import replacing
from softprompt.identity import Identity
from softprompt.tasks import Task

VERSION = 1
MOST_BYTES = 4 * 2**30
MOST_MEMBERS = 64
_KEY = "softprompt"
_LEADS = ("after_bos", "before_bos")
_PREFIXES = {"prefix_keys": "already_rotated", "prefix_bias": "relative_position"}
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
    tensors: Mapping[str, np.ndarray]
    position_offset: int = 0
    before_bos: bool = False
    run: Mapping[str, float] = field(default_factory=dict)
    """The settings of the run that trained these tensors."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """That run's figures on its validation data."""
    others: Sequence[Mapping[str, np.ndarray]] = ()
    """The tensors of an ensemble's further prompts."""
    path: Path | None = None
    """Where it was read from."""

    @property
    def members(self) -> list[Mapping[str, np.ndarray]]:
        return [self.tensors, *self.others]

    @property
    def length(self) -> int:
        if "embeddings" in self.tensors:
            return len(self.tensors["embeddings"])
        return max((t.shape[2] for t in self.tensors.values() if t.ndim == 5), default=0)

    def write(self, path: Path) -> None:
        content = self.to_bytes()
        with replacing(path) as file:
            file.write(content)

    def check_finite(self) -> None:
        if not all(np.isfinite(tensor).all() for own in self.members for tensor in own.values()):
            raise SoftpromptError(
                f"The prompt of {self.name!r} holds NaN or infinity, so it was not saved. "
                "Train it again with a lower learning rate."
            )

    def to_bytes(self) -> bytes:
        self.check_finite()
        placement = {"position_offset": self.position_offset}
        header = {
            "version": VERSION,
            "name": self.name,
            **({"members": len(self.members)} if self.others else {}),
            "method": self.method,
            "task": self.task.to_dict(),
            "backbone": asdict(self.backbone),
            "placement": {**placement, "leading_tokens": _LEADS[self.before_bos], **_PREFIXES},
            "run": self.run,
            "scores": self.scores,
        }
        stack = np.stack if self.others else lambda own: np.ascontiguousarray(own[0])
        tensors = {name: stack([own[name] for own in self.members]) for name in self.tensors}
        return save(tensors, {_KEY: json.dumps(header, separators=(",", ":"))})

    @classmethod
    def read(cls, path: Path) -> "PromptFile":
        if (path / "adapter_config.json").is_file() or path.suffix.lower() == ".npy":
            raise SoftpromptError(
                f"{path} is a PEFT folder or an array, which holds no template. "
                "Make a prompt file of it with `softprompt import`."
            )
        if not path.is_file():
            raise SoftpromptError(f"Expected a prompt file at {path}, but there is no such file.")
        try:
            if path.stat().st_size > MOST_BYTES:
                raise SoftpromptError("it is over 4 GiB, the limit for a prompt.")
            with safe_open(path, "numpy") as file:
                header = _header(file.metadata())
                if unknown := set(file.keys()) - _RANKS.keys():
                    raise SoftpromptError(f"it has tensors that no prompt has: {listing(unknown)}.")
                count = require_count("members", header.get("members", 1), most=MOST_MEMBERS)
                stacks = {name: _tensors(file, name, count) for name in file.keys()}
            tensors, *others = ({k: v[n] for k, v in stacks.items()} for n in range(count))
            name, method = header["name"], header["method"]
            if not isinstance(name, str) or not isinstance(method, str if tensors else type(None)):
                raise ValueError("its name or method doesn't fit its tensors")
            offset, before_bos = _placement(header["placement"])
            run, scores = (_figures(header.get(key, {})) for key in ("run", "scores"))
            task, backbone = Task.from_dict(header["task"]), Identity(**header["backbone"])
            return cls(
                name, task, method, backbone, tensors, offset, before_bos, run, scores, others, path
            )
        except SoftpromptError as error:
            raise SoftpromptError(f"Can't use {path}: {error}") from None
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise SoftpromptError(
                f"{path} is damaged or is not a prompt file ({type(error).__name__}: "
                f"{first_line(error)[:200]}). Expected a file that save_task wrote."
            ) from error


def prompt_paths(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise SoftpromptError(f"Expected a folder of prompt files, but {folder} is not a folder.")
    return sorted(path for path in folder.glob("*") if path.suffix.lower() == ".safetensors")


def finite(name: str, tensor: np.ndarray) -> np.ndarray:
    if not np.isfinite(tensor).all():
        raise SoftpromptError(f"{name} holds NaN or infinity. Get a fresh copy, or train it again.")
    return tensor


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


def _placement(given: Any) -> tuple[int, bool]:
    rest = dict(given)
    offset, lead = rest.pop("position_offset", None), rest.pop("leading_tokens", None)
    if rest != _PREFIXES or lead not in _LEADS:
        raise SoftpromptError(
            f"it asks for the placement {brief(given, 200)}, which this release doesn't have. "
            "Upgrade softprompt."
        )
    return require_count("position_offset", offset, 0), lead == "before_bos"


def _figures(given: Any) -> dict[str, float]:
    figures = dict(given)
    if not all(isinstance(k, str) and type(v) in (int, float) for k, v in figures.items()):
        raise ValueError("its run and scores must hold only numbers")
    return figures


def _tensors(file: Any, name: str, members: int) -> np.ndarray:
    """Each member's tensor. Only an ensemble's file has a dimension for that."""
    lead = [members] if members > 1 else []
    dtype, shape = file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()
    rank = len(lead) + _RANKS[name]
    if dtype != "F32" or len(shape) != rank or 0 in shape or shape[: len(lead)] != lead:
        raise SoftpromptError(
            f"expected {name} to be F32 with {rank} dimensions, none empty, but found "
            f"{dtype} {shape}."
        )
    tensor = finite(name, file.get_tensor(name).copy())  # Not mapped to a file that can change.
    return tensor if lead else tensor[None]
