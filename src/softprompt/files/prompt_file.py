"""The prompt file: a task's tensors, and all that is needed to use them, in safetensors.

Nothing here imports torch, so that looking at a file is instant.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from softprompt.errors import (
    SoftpromptError,
    error_context,
    first_line,
    format_list,
    require_count,
    short_repr,
)
from softprompt.files.atomic import atomic_write, check_output
from softprompt.files.identity import Identity
from softprompt.tasks import Task
from softprompt.tasks.template import MAX_SOFT_TOKENS

VERSION = 1
MOST_BYTES = 2**30
MOST_HEADER_BYTES = 2**24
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
        check_prompt_output(path)
        with atomic_write(path) as file:
            file.write(content)

    def check_finite(self) -> None:
        if not all(np.isfinite(tensor).all() for own in self.members for tensor in own.values()):
            raise SoftpromptError(
                f"The prompt of {self.name!r} holds NaN or infinity, so it was not saved. "
                "Train it again with a lower learning rate."
            )

    def check_size(self) -> None:
        """Fail now if the task would be too large to save once it is trained."""
        self.to_bytes()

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
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
        content = save(tensors, {_KEY: text.encode(errors="backslashreplace").decode()})
        with error_context(f"Can't save {self.name!r}"):
            _check_size(content[:8], len(content))
        return content

    @classmethod
    def read(cls, path: Path, vet: Callable[["PromptFile"], None] | None = None) -> "PromptFile":
        """`vet` may refuse the file before its tensors are read: it is shown only their shapes."""
        if (path / "adapter_config.json").is_file() or path.suffix.lower() == ".npy":
            raise SoftpromptError(
                f"{path} is a PEFT folder or an array, which holds no template. "
                "Make a prompt file of it with `softprompt import`."
            )
        if not path.is_file():
            raise SoftpromptError(f"Expected a prompt file at {path}, but there is no such file.")
        try:
            with error_context(f"Can't use {path}"):
                with path.open("rb") as raw:
                    _check_size(raw.read(8), path.stat().st_size)
                with safe_open(path, "numpy") as file:
                    outline = _outline(path, file)
                    if vet:
                        vet(outline)
                    return _filled(outline, file)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise SoftpromptError(
                f"{path} is damaged or is not a prompt file ({type(error).__name__}: "
                f"{first_line(error)[:200]}). Expected a file that save_task wrote."
            ) from error


def check_prompt_output(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """A prompt may replace another, even a damaged one, but no other file, such as a model's."""
    check_output(path, inputs)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(64)
        if start and f'{{"__metadata__":{{"{_KEY}":'.encode() not in start:
            raise SoftpromptError(
                f"{path} is not a prompt file, and would be lost. Name another file, or delete it."
            )


def prompt_paths(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise SoftpromptError(f"Expected a folder of prompt files, but {folder} is not a folder.")
    return sorted(path for path in folder.glob("*") if path.suffix.lower() == ".safetensors")


def finite(name: str, tensor: np.ndarray) -> np.ndarray:
    if not np.isfinite(tensor).all():
        raise SoftpromptError(f"{name} holds NaN or infinity. Get a fresh copy, or train it again.")
    return tensor


def _check_size(start: bytes, size: int) -> None:
    """A safetensors file starts with its header's length."""
    if size > MOST_BYTES or MOST_HEADER_BYTES < int.from_bytes(start, "little") <= size:
        raise SoftpromptError(
            "it is over the limit for a prompt file: 1 GiB, of which 16 MiB for its text. "
            "Use a shorter prompt, or fewer demonstrations."
        )


def _outline(path: Path, file: Any) -> PromptFile:
    """The file with zeros, which take no memory, in place of its tensors."""
    header = _header(file.metadata())
    if unknown := set(file.keys()) - _RANKS.keys():
        raise SoftpromptError(f"it has tensors that no prompt has: {format_list(unknown)}.")
    members = require_count("members", header.get("members", 1), most=MOST_MEMBERS)
    zeros = {name: np.broadcast_to(0.0, _shape(file, name, members)) for name in file.keys()}
    name, method = header["name"], header["method"]
    if not isinstance(name, str) or not isinstance(method, str if zeros else type(None)):
        raise ValueError("its name or method doesn't fit its tensors")
    task, backbone = Task.from_dict(header["task"]), Identity(**header["backbone"])
    offset, before_bos = _placement(header["placement"])
    run, scores = (_figures(header.get(key, {})) for key in ("run", "scores"))
    others = [zeros] * (members - 1 if zeros else 0)
    return PromptFile(
        name, task, method, backbone, zeros, offset, before_bos, run, scores, others, path
    )


def _filled(outline: PromptFile, file: Any) -> PromptFile:
    members: list[dict[str, np.ndarray]] = [{} for _ in outline.members]
    for name, zeros in outline.tensors.items():
        stack = finite(name, file.get_tensor(name)).reshape(-1, *zeros.shape)
        for own, tensor in zip(members, stack, strict=True):
            own[name] = tensor.copy()  # Not left mapped to a file that can change.
    return replace(outline, tensors=members[0], others=members[1:])


def _header(metadata: dict[str, str] | None) -> dict[str, Any]:
    if _KEY not in (metadata or {}):
        raise SoftpromptError("it is a safetensors file, but not one that save_task wrote.")
    header = json.loads((metadata or {})[_KEY])
    if header["version"] != VERSION:
        raise SoftpromptError(
            f"it has format version {short_repr(header['version'])}, but this release reads version "
            f"{VERSION}. Upgrade softprompt."
        )
    return header


def _placement(given: Any) -> tuple[int, bool]:
    rest = dict(given)
    offset, lead = rest.pop("position_offset", None), rest.pop("leading_tokens", None)
    if rest != _PREFIXES or lead not in _LEADS:
        raise SoftpromptError(
            f"it asks for the placement {short_repr(given, 200)}, which this release doesn't have. "
            "Upgrade softprompt."
        )
    return require_count("position_offset", offset, 0), lead == "before_bos"


def _figures(given: Any) -> dict[str, float]:
    figures = dict(given)
    if not all(isinstance(k, str) and type(v) in (int, float) for k, v in figures.items()):
        raise ValueError("its run and scores must hold only numbers")
    return figures


def _shape(file: Any, name: str, members: int) -> list[int]:
    """That of one member's tensor. Only an ensemble's file has a dimension for the members."""
    dtype, shape = file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()
    rank, lead = _RANKS[name], [members] if members > 1 else []
    if dtype != "F32" or 0 in shape or len(shape) < rank or shape[:-rank] != lead:
        raise SoftpromptError(
            f"expected {name} to be F32 with {len(lead) + rank} dimensions, none empty, but found "
            f"{dtype} {short_repr(shape)}."
        )
    if name != "label_vectors":
        require_count("its length", shape[-3 if rank == 5 else -2], most=MAX_SOFT_TOKENS)
    return shape[-rank:]
