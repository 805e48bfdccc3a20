"""The prompt file: a task's tensors, and all that is needed to use them, in safetensors.

docs/reference/prompt-files.md describes the format. Nothing here imports torch, so that looking
at a file is instant.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from softprompt.errors import SoftpromptError, error_context, first_line, require_count, short_repr
from softprompt.files import tensors as storage
from softprompt.files.atomic import atomic_write, check_output
from softprompt.files.identity import Identity
from softprompt.files.tensors import AXES, MAX_TENSOR_BYTES, Tensors
from softprompt.tasks import Task
from softprompt.tasks.answers.scored import MIN_TEMPERATURE
from softprompt.tasks.task import MAX_SAVED_BYTES

FORMAT_VERSION = 2
# The last MiB is for everything but the task.
MAX_HEADER_BYTES = MAX_SAVED_BYTES + 2**20
MAX_MEMBERS = 64
PLACEMENT_FLAGS = ("before_bos", "read_once")
"""The boolean fields of `Prompt` that a file keeps. A new one needs only its name here."""
DAMAGE_ERRORS = (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError)
"""What reading can raise if a file holds something other than what was expected."""
_METADATA_KEY = "softprompt"


@dataclass(frozen=True)
class Placement:
    """Where a prompt's tensors stand against the input."""

    position_offset: int = 0
    """The position of the first token after a prefix."""
    flags: frozenset[str] = frozenset()
    """Those of `PLACEMENT_FLAGS` that are true."""

    def to_dict(self) -> dict[str, int]:
        return {"position_offset": self.position_offset, **dict.fromkeys(sorted(self.flags), True)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], format_version: int) -> Self:
        flags = dict(values)
        if format_version == 1:
            flags = _upgrade_placement(flags)
        offset = flags.pop("position_offset", None)
        is_known = all(name in PLACEMENT_FLAGS and value is True for name, value in flags.items())
        if offset is None or not is_known:
            raise SoftpromptError(
                f"it asks for the placement {short_repr(values, 200)}, which this release doesn't "
                "have. Upgrade softprompt."
            )
        return cls(require_count("position_offset", offset, 0), frozenset(flags))


def _upgrade_placement(placement: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 spelled out what format 2 takes for granted."""
    implied = [
        ("prefix_keys", "already_rotated"),
        ("prefix_bias", "relative_position"),
        ("leading_tokens", "after_bos"),
    ]
    upgraded = {name: value for name, value in placement.items() if (name, value) not in implied}
    if upgraded.get("leading_tokens") == "before_bos":
        del upgraded["leading_tokens"]
        upgraded["before_bos"] = True
    return upgraded


@dataclass(frozen=True)
class PromptFile:
    """The contents of a prompt file, in memory."""

    name: str
    task: Task
    method: str | None
    """The class name of the encoder that made the tensors, or None for a hard prompt."""
    backbone: Identity
    tensors: Tensors
    """The prompt's tensors or, in an ensemble, those of its first member."""
    placement: Placement = Placement()
    run: Mapping[str, float] = field(default_factory=dict)
    """The settings of the run that trained these tensors."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """That run's metrics on its validation data."""
    other_members: Sequence[Tensors] = ()
    """The tensors of an ensemble's further members."""
    path: Path | None = None
    """Where it was read from."""
    temperature: float = 1.0
    """What divides the labels' scores. An ensemble has none."""

    @property
    def members(self) -> list[Tensors]:
        """The tensors of each prompt that votes. Unless this is an ensemble, there is one."""
        return [self.tensors, *self.other_members]

    @property
    def is_ensemble(self) -> bool:
        return len(self.members) > 1

    @property
    def length(self) -> int:
        """The number of learned tokens."""
        if "embeddings" in self.tensors:
            return len(self.tensors["embeddings"])
        lengths = [
            tensor.shape[AXES[name].index("length")]
            for name, tensor in self.tensors.items()
            if "length" in AXES[name]
        ]
        return max(lengths, default=0)

    @property
    def num_parameters(self) -> int:
        """The number of learned values, over all members."""
        return len(self.members) * sum(tensor.size for tensor in self.tensors.values())

    def with_members(self, members: Sequence[Tensors]) -> Self:
        """A copy with other tensors: one prompt's, or several for an ensemble."""
        return replace(self, tensors=members[0], other_members=members[1:])

    def check_finite(self) -> None:
        """Refuse a prompt that holds NaN or infinity."""
        for member in self.members:
            if not all(np.isfinite(tensor).all() for tensor in member.values()):
                raise SoftpromptError(
                    f"The prompt of {self.name!r} holds NaN or infinity, so it was not saved. "
                    "Train it again with a lower learning rate."
                )

    def check_size(self) -> None:
        """Fail now if the task would be too large to save once it is trained."""
        self._serialize({})

    def write(self, path: Path) -> None:
        """Write the file, whole or not at all. It may replace only another prompt file."""
        content = self.to_bytes()
        check_prompt_output(path)
        with atomic_write(path) as file:
            file.write(content)

    def to_bytes(self) -> bytes:
        """The bytes that `write` writes."""
        self.check_finite()
        return self._serialize(storage.encode(self.members))

    def _serialize(self, stored_tensors: dict[str, np.ndarray]) -> bytes:
        header = {
            "version": FORMAT_VERSION,
            "name": self.name,
            "method": self.method,
            "task": self.task.to_dict(),
            "backbone": asdict(self.backbone),
            "placement": self.placement.to_dict(),
            "run": self.run,
            "scores": self.scores,
        }
        if self.is_ensemble:
            header["members"] = len(self.members)
        elif self.temperature != 1:
            header["temperature"] = self.temperature
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
        # A name that came from a path may hold a lone surrogate, which needs JSON's escape.
        text = text.encode(errors="backslashreplace").decode()
        with error_context(f"Can't save {self.name!r}"):
            storage.check_num_values(self.num_parameters)
            content = save(stored_tensors, {_METADATA_KEY: text})
            _check_file_size(content[:8], len(content))
        return content

    @classmethod
    def read(cls, path: Path, check: Callable[["PromptFile"], None] | None = None) -> "PromptFile":
        """Read a prompt file of any format version so far.

        Args:
            path: The file.
            check: May refuse the file before its tensors are read. It is shown the file with
                zeros of the right shapes in their place.
        """
        if (path / "adapter_config.json").is_file() or path.suffix.lower() == ".npy":
            raise SoftpromptError(
                f"{path} is a PEFT folder or an array, which holds no template. "
                "Make a prompt file of it with `softprompt import`."
            )
        if not path.is_file():
            raise SoftpromptError(f"Expected a prompt file at {path}, but there is no such file.")
        try:
            with error_context(f"Can't use {path}"):
                return _read(path, check)
        except DAMAGE_ERRORS as error:
            raise SoftpromptError(
                f"{path} is damaged or is not a prompt file ({type(error).__name__}: "
                f"{first_line(error)[:200]}). Expected a file that save_task wrote."
            ) from error


def check_prompt_output(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Fail now if saving a prompt at `path` would fail or lose something.

    A prompt may replace another, even a damaged one, but no other file, such as a model's.
    """
    check_output(path, inputs)
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(64)
    signature = f'{{"__metadata__":{{"{_METADATA_KEY}":'.encode()
    if start and signature not in start:
        raise SoftpromptError(
            f"{path} is not a prompt file, and would be lost. Name another file, or delete it."
        )


def prompt_paths(folder: Path) -> list[Path]:
    """The `.safetensors` files in a folder, in order of name."""
    if not folder.is_dir():
        raise SoftpromptError(f"Expected a folder of prompt files, but {folder} is not a folder.")
    return sorted(path for path in folder.glob("*") if path.suffix.lower() == ".safetensors")


def _check_file_size(first_8_bytes: bytes, file_size: int) -> None:
    header_size = int.from_bytes(first_8_bytes, "little")
    # A header that is longer than its file is damage, which safetensors reports as such.
    is_header_too_large = MAX_HEADER_BYTES < header_size <= file_size
    if is_header_too_large or file_size > MAX_TENSOR_BYTES + MAX_HEADER_BYTES:
        raise SoftpromptError(
            f"it is over the limit for a prompt file: {MAX_TENSOR_BYTES // 2**30} GiB of tensors "
            f"and {MAX_HEADER_BYTES // 2**20} MiB of text. Use a shorter prompt, or fewer "
            "demonstrations."
        )


def _read(path: Path, check: Callable[[PromptFile], None] | None) -> PromptFile:
    with path.open("rb") as raw:
        _check_file_size(raw.read(8), path.stat().st_size)
    with safe_open(path, "numpy") as file:
        header = _read_header(file)
        num_members = require_count("members", header.get("members", 1), 1, MAX_MEMBERS)
        shapes = storage.read_shapes(file, num_members)
        if not shapes:
            num_members = 1  # A hard prompt has nothing to vote with.
        # Broadcast zeros take no memory.
        zeros = {name: np.broadcast_to(0.0, shape) for name, shape in shapes.items()}
        prompt_file = _parse_header(header, [zeros] * num_members, path)
        if check is not None:
            check(prompt_file)
        return prompt_file.with_members(storage.read_members(file, num_members))


def _read_header(file: safe_open) -> dict[str, Any]:
    metadata = file.metadata() or {}
    if _METADATA_KEY not in metadata:
        raise SoftpromptError("it is a safetensors file, but not one that save_task wrote.")
    header = json.loads(metadata[_METADATA_KEY])
    if header["version"] not in range(1, FORMAT_VERSION + 1):
        raise SoftpromptError(
            f"it has format version {short_repr(header['version'])}, but this release reads "
            f"versions up to {FORMAT_VERSION}. Upgrade softprompt."
        )
    return header


def _parse_header(header: Mapping[str, Any], members: Sequence[Tensors], path: Path) -> PromptFile:
    name, method, version = header["name"], header["method"], header["version"]
    method_fits = isinstance(method, str) if members[0] else method is None
    if not isinstance(name, str) or not method_fits:
        raise ValueError("its name or method doesn't fit its tensors")
    prompt_file = PromptFile(
        name=name,
        task=Task.from_dict(header["task"], version),
        method=method,
        backbone=Identity(**header["backbone"]),
        tensors={},
        placement=Placement.from_dict(header["placement"], version),
        run=_parse_numbers(header.get("run", {})),
        scores=_parse_numbers(header.get("scores", {})),
        path=path,
        temperature=_parse_temperature(header.get("temperature", 1.0)),
    )
    return prompt_file.with_members(members)


def _parse_temperature(value: object) -> float:
    if not isinstance(value, int | float) or not MIN_TEMPERATURE <= value <= 1 / MIN_TEMPERATURE:
        raise ValueError(f"its temperature is {short_repr(value)}")
    return float(value)


def _parse_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    numbers = dict(values)
    for name, value in numbers.items():
        if not isinstance(name, str) or type(value) not in (int, float):
            raise ValueError("its run and scores must hold only numbers")
    return numbers
