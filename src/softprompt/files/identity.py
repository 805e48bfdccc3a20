"""Tell one backbone from another, whatever its dtype, device or folder.

This is the record that a prompt file keeps. `fingerprint.py` makes one from a loaded model.
"""

import base64
from dataclasses import dataclass, fields

import numpy as np

STAMP = "softprompt_stamp"
"""The key in a tuned backbone's config."""
SAMPLES_PER_WEIGHT = 4
WEIGHT_SAMPLE = np.dtype([("name", "<u4"), ("values", "<f2", SAMPLES_PER_WEIGHT)])
"""One entry of a fingerprint: the CRC-32 of a tensor's name, and a few of its values."""
LOGIT = np.dtype("<f2")

LOGIT_TOLERANCES = {"full": 0.02, "half": 0.25, "quantized": 0.8}
"""How far one model's logits may move at each precision, as a share of their spread.

Unrelated logits are 1.4 apart. `docs/limits.md` gives the distances measured on real models.
"""
_RENAMING_SLACK = 3
"""How many tied tensors another release of transformers may list. A layer has more."""


@dataclass(frozen=True)
class Identity:
    """What a prompt file records of its backbone. Compare two with `matches`, not with `==`.

    A file of format 1 has only the first four fields.
    """

    name: str
    """The Hub name or folder. It is for finding the model, and is never compared."""
    architecture: str
    fingerprint: str
    """A few values of every weight tensor, in base64. A hash could not allow for rounding."""
    stamp: str = ""
    """Set when a backbone is tuned, which may move its weights less than rounding does."""
    tokenizer: str = ""
    """A hash of the vocabulary, and of how a fixed text is split."""
    logits: str = ""
    """Some logits for that text, in base64."""
    precision: str = "full"
    """How the logits were computed: one of the keys of `LOGIT_TOLERANCES`."""
    structure: str = ""
    """The number of layers and any RoPE base, which quantisation can't blur."""
    num_tensors: int = 0
    """Quantised and offloaded tensors count too, though the fingerprint leaves them out."""
    adapter_tensor: int = 0
    """The CRC-32 of the name of an adapter's first tensor, or 0 if there is no adapter."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(getattr(self, field.name)) is not field.type:
                raise TypeError(f"a backbone's {field.name} has the wrong type")
        if self.precision not in LOGIT_TOLERANCES:
            raise ValueError("a backbone's precision is not a known one")
        self._weight_samples()
        if not np.isfinite(self._logits()).all():
            raise ValueError("a backbone's logits are not finite")

    def __str__(self) -> str:
        details = [self.architecture]
        if self.stamp:
            details.append("tuned")
        if self.adapter_tensor:
            details.append("with an adapter")
        return f"{self.name or 'an unnamed model'} ({', '.join(details)})"

    def matches(self, other: "Identity") -> bool:
        """Whether a prompt that was made for one of the two backbones is right for the other."""
        return self.mismatch(other) is None

    def mismatch(self, other: "Identity") -> str | None:
        """How this backbone differs from `other`, such as "has other weights", or else None."""
        if self._has_adapter_missing_from(other):
            return "has an adapter, such as a LoRA, that the other lacks"
        if other._has_adapter_missing_from(self):
            return "lacks the other's adapter"
        if not self._has_same_weights(other):
            return "has other weights"
        if not (self.tokenizer and other.tokenizer):
            # One is from a file of format 1, which shows no more than the tensors that it lists.
            if self._lacks_tensors_of(other):
                return "has fewer layers"
            if other._lacks_tensors_of(self):
                return "has more layers"
            return None
        if self.structure != other.structure:
            return f"has {self.structure}, not {other.structure[:200]}"
        if self.tokenizer != other.tokenizer:
            return "has another tokenizer"
        if self.logit_distance(other) > self._logit_tolerance(other):
            return "computes other logits for the same text"
        return None

    def logit_distance(self, other: "Identity") -> float:
        """The distance between the two backbones' logits, as a share of their spread."""
        ours, theirs = self._logits(), other._logits()
        if not len(ours) or not len(theirs):
            return 0.0  # A model that overflows has none, and is refused when it is run.
        if len(ours) != len(theirs):
            return np.inf
        spread = max(float(np.linalg.norm(ours)), float(np.linalg.norm(theirs)), 1e-12)
        return float(np.linalg.norm(ours - theirs) / spread)

    def _logit_tolerance(self, other: "Identity") -> float:
        precisions = [self.precision, other.precision]
        if not np.array_equal(*self._common_weights(other)):
            precisions.append("half")  # One was rounded, even if it now runs in float32.
        return max(LOGIT_TOLERANCES[precision] for precision in precisions)

    def _has_same_weights(self, other: "Identity") -> bool:
        if (self.architecture, self.stamp) != (other.architecture, other.stamp):
            return False
        ours, theirs = self._common_weights(other)
        num_sampled = min(len(self._weight_samples()), len(other._weight_samples()))
        if 2 * len(ours) <= num_sampled:
            return False
        # bf16 moves a value by at most 2**-8 of itself, and fp16 by far less.
        return np.allclose(ours, theirs, rtol=1.5 * 2**-8, atol=2e-7)

    def _has_adapter_missing_from(self, other: "Identity") -> bool:
        if not self.adapter_tensor or other.adapter_tensor:
            return False
        return self.adapter_tensor not in other._weight_samples()["name"].tolist()

    def _lacks_tensors_of(self, other: "Identity") -> bool:
        return 0 < self.num_tensors < len(other._weight_samples()) - _RENAMING_SLACK

    def _common_weights(self, other: "Identity") -> tuple[np.ndarray, np.ndarray]:
        """`[tensors, samples]` for each. transformers renames a tensor now and then."""
        ours, theirs = self._weight_samples(), other._weight_samples()
        _, our_rows, their_rows = np.intersect1d(ours["name"], theirs["name"], return_indices=True)
        return ours["values"][our_rows].astype(float), theirs["values"][their_rows].astype(float)

    def _weight_samples(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.fingerprint, validate=True), WEIGHT_SAMPLE)

    def _logits(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.logits, validate=True), LOGIT).astype(float)
