"""Tell one backbone from another, whatever its dtype or folder."""

import base64
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SAMPLES = 4
STAMP = "softprompt_stamp"
"""The key in a tuned backbone's config."""
_ENTRY = np.dtype([("name", "<u4"), ("values", "<f2", SAMPLES)])


@dataclass(frozen=True)
class Identity:
    name: str
    architecture: str
    fingerprint: str
    """A few values of every weight tensor. A hash could not allow for rounding."""
    stamp: str = ""
    """Set when a backbone is tuned, which may move its weights less than rounding does."""

    @classmethod
    def of(cls, config: Any, weights: Iterable[tuple[str, Any]]) -> "Identity":
        name, entries = config.name_or_path, []
        for key, weight in weights:
            code = zlib.crc32(key.encode())
            index = [
                zlib.crc32(bytes([n]), code) * (n + 1) % weight.numel() for n in range(SAMPLES)
            ]
            entries.append(
                (code, weight.detach().flatten()[index].float().clamp(-6e4, 6e4).tolist())
            )
        return cls(
            str(Path(name).resolve()) if name and Path(name).is_dir() else name,
            config.model_type,
            base64.b64encode(np.array(entries, _ENTRY).tobytes()).decode(),
            getattr(config, STAMP, ""),
        )

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) for text in (self.name, self.architecture, self.stamp)):
            raise TypeError("a backbone's name is text")
        self._entries()

    def __str__(self) -> str:
        return (
            f"{self.name or 'an unnamed model'} ({self.architecture}{', tuned' * bool(self.stamp)})"
        )

    def matches(self, other: "Identity") -> bool:
        ours, theirs = self._entries(), other._entries()
        # transformers renames a tensor now and then, so compare those that both have.
        _, left, right = np.intersect1d(ours["name"], theirs["name"], return_indices=True)
        a, b = ours["values"][left].astype(float), theirs["values"][right].astype(float)
        return (
            (self.architecture, self.stamp) == (other.architecture, other.stamp)
            and 2 * len(left) > min(len(ours), len(theirs))
            # bf16 moves a value by at most 2**-8 of itself, and fp16 by far less.
            and np.allclose(a, b, rtol=1.5 * 2**-8, atol=2e-7)
        )

    def _entries(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.fingerprint, validate=True), _ENTRY)
