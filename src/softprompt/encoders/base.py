"""The interface between a method and everything else."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, nn

from softprompt.encoders.label_vectors import LabelHead
from softprompt.errors import SoftpromptError, require_count, short_repr
from softprompt.tasks import Label, Task
from softprompt.tasks.example import Kind
from softprompt.tasks.template import MAX_SOFT_TOKENS

LearnedLabels = Mapping[Label, tuple[Tensor, Tensor | None]]
"""For each label's name, its `[features]` vector and its bias, if it has one."""


@dataclass(frozen=True, eq=False)
class Prompt:
    """A method's finished tensors.

    Attributes:
        embeddings: `[length, width]` input embeddings.
        prefixes: `[layers, 2, length, heads, head_size]` keys and values for any of the
            backbone's attention sites: `"encoder"`, `"decoder"` and `"cross"`.
        label_vectors: `[labels, features]` output embeddings that take the label words' place.
        before_bos: Leading embeddings stand before BOS or CLS, as in PEFT, and not after it.
        shifts: An encoder-decoder's decoder prefix takes the first positions, as in PEFT.
        label_bias: `[labels]`, added to the scores that the label vectors give.
        read_once: Only the tokens after a row's text see the prefix.
    """

    embeddings: Tensor | None = None
    prefixes: Mapping[str, Tensor] = field(default_factory=dict)
    label_vectors: Tensor | None = None
    before_bos: bool = False
    shifts: bool = False
    label_bias: Tensor | None = None
    read_once: bool = False

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors that it has, by their names in a prompt file."""
        named = {"embeddings": self.embeddings, "label_vectors": self.label_vectors}
        named |= {f"prefix.{site}": prefix for site, prefix in self.prefixes.items()}
        named["label_bias"] = self.label_bias
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def digest(self) -> str:
        """Return a short hash of the tensors' values."""
        state = hashlib.sha256()
        for tensor in self.tensors().values():
            state.update(tensor.detach().float().cpu().contiguous().numpy().data)
        return state.hexdigest()[:16]

    @property
    def placement(self) -> dict[str, bool]:
        """The options that say where the tensors go, as `from_tensors` takes them."""
        return {"before_bos": self.before_bos, "shifts": self.shifts, "read_once": self.read_once}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], **placement: bool) -> "Prompt":
        """Make a prompt from what another's `tensors()` and `placement` gave."""
        prefixes = {
            name.removeprefix("prefix."): tensor
            for name, tensor in tensors.items()
            if name.startswith("prefix.")
        }
        return cls(
            embeddings=tensors.get("embeddings"),
            prefixes=prefixes,
            label_vectors=tensors.get("label_vectors"),
            label_bias=tensors.get("label_bias"),
            **placement,
        )

    def without_labels(self) -> "Prompt":
        """Return the same prompt with no label vectors and no bias."""
        return replace(self, label_vectors=None, label_bias=None)


@dataclass(frozen=True)
class Setting:
    """What a method may know of its backbone and task. Tensors are fp32 and on the CPU.

    Attributes:
        width: The size of an input embedding.
        shared: Whether learned embeddings are computed once for all rows, as on a decoder.
        spare: The most learned tokens that a method should take unasked.
        placed: How many learned tokens the template asks for, if it gives every `{soft}` a count.
        sites: `(layers, heads, head_size)` of the keys at each attention site.
        label_words: One word or phrase per label.
        template_text: The template's literal text.
        ordinary_tokens: Ids of the commonest tokens that are neither special nor unused.
        tokenize: From text to ids.
        embed: From ids to `[tokens, width]` embeddings.
        embed_output: From ids to their `[tokens, features]` rows of the output layer.
        activations: From embeddings to the keys and values that the backbone computes for them.
        kind: The kind of backbone, such as `"decoder"` or `"sentence-encoder"`.
        neutral_activations: Like `activations`, but weakened until a prefix of them hardly changes
            the backbone's answers.
    """

    width: int
    shared: bool
    spare: int
    placed: int | None
    sites: Mapping[str, tuple[int, int, int]]
    label_words: Sequence[str]
    template_text: str
    ordinary_tokens: Callable[[], Sequence[int]]
    tokenize: Callable[[str], Sequence[int]]
    embed: Callable[[Sequence[int]], Tensor]
    embed_output: Callable[[Sequence[int]], Tensor]
    activations: Callable[[Tensor], dict[str, Tensor]]
    kind: Kind = "decoder"
    neutral_activations: Callable[[Tensor], dict[str, Tensor]] | None = None


class Temperature(NamedTuple):
    """A temperature for label scores, with the prompt and the task that it was fitted for."""

    value: float
    prompt_digest: str
    task: Task


class PromptEncoder(nn.Module, ABC):
    """The base of every method: create parameters in `build`, and return a `Prompt` in `forward`.

    The class's `learning_rate`, 0.05 unless you set it, is the trainer's default for the method.

    Args:
        length: The number of learned tokens. With None, `build` sets it through `choose_length`.
        seed: Seeds whatever `build` draws at random.
        label_vectors: Also learn an output vector for each label, so that one position scores
            them all. The method's own `forward` need not know of them. They are always learned
            where the task or the backbone needs them: for several labels a row, for spans, and
            on a sentence encoder.
    """

    learning_rate: float = 0.05

    source = ""
    """A digest of the saved prompt that it starts from, if any."""

    is_saved = False
    """Whether its tensors were learned before, and not made by `build`."""

    def __init__(
        self, length: int | None = 20, *, seed: int = 0, label_vectors: bool | None = None
    ) -> None:
        super().__init__()
        if not isinstance(label_vectors, bool | None):
            raise SoftpromptError(
                f"label_vectors must be True, False or None, but is {short_repr(label_vectors)}."
            )
        self.length = 0 if length is None else require_count("length", length, 1, MAX_SOFT_TOKENS)
        self.seed = require_count("seed", seed, 0, 2**63)
        self.method = type(self).__name__
        self.label_vectors = label_vectors
        self.built = False
        self.initial_digest = ""
        self.temperature: Temperature | None = None
        self.register_forward_hook(_add_label_vectors)

    @property
    def label_head(self) -> LabelHead | None:
        """The module that learns the label vectors, if the encoder has been given one."""
        head = self._modules.get("labels")
        return head if isinstance(head, LabelHead) else None

    def add_label_head(self, head: LabelHead) -> None:
        """Learn these label vectors too. Calling the encoder adds them to its prompt."""
        if self.label_head is None and getattr(self, "labels", None) is not None:
            raise SoftpromptError(
                f"{self.method} has an attribute named labels, which is where its label vectors "
                "would be kept. Rename that attribute."
            )
        self.labels = head

    def wants_label_vectors(self, setting: Setting) -> bool:
        """Whether to learn label vectors for a task that could also do without them."""
        return bool(self.label_vectors)

    def learned_labels(self) -> LearnedLabels:
        """Return the label vectors that it brings from an earlier task, by their labels' names."""
        return {}

    def drop_label_vectors(self) -> None:
        """Let go of `learned_labels`, so that the new task can arrange its own."""

    @abstractmethod
    def build(self, setting: Setting) -> None:
        """Create the parameters, with the shapes that `setting` gives. `add_task` calls it once."""

    @abstractmethod
    def forward(self) -> Prompt:
        """Compute the prompt's tensors from the parameters, and return them as a `Prompt`."""

    def choose_length(self, setting: Setting, usual: int) -> None:
        """Set `self.length`, unless the user gave one.

        It becomes the number of learned tokens that the template asks for. If the template asks
        for none, it is `usual`, the method's default, or less where the backbone has little room.
        """
        self.length = self.length or setting.placed or min(usual, setting.spare)

    def choose_start(self, has_few_rows: bool) -> None:
        """Move to the start that suits the data, if the method has more than one.

        The trainer calls this before it trains a prompt that is still as `build` made it.
        """

    def scale_steps(self, setting: Setting) -> None:
        """Fit the size of the steps to the backbone, if `build` couldn't. The values stay.

        The trainer calls this before every run.
        """

    def token_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that hold a vector per token, shaped as embeddings or as a prefix.

        The trainer has a faster optimiser for these, and uses Adam for the rest.
        """
        return []

    def voters(self) -> list["PromptEncoder"]:
        """Return the encoders whose prompts answer a row: this one, unless it is an ensemble."""
        return [self]

    def unfreeze(self) -> None:
        """Make a frozen prompt trainable again."""
        if not any(parameter.requires_grad for parameter in self.parameters()):
            self.requires_grad_(True)


def _add_label_vectors(encoder: PromptEncoder, inputs: object, prompt: object) -> object:
    """A forward hook, so that every method gains label vectors without a line of its own."""
    head = encoder.label_head
    if head is None or not isinstance(prompt, Prompt):
        return prompt
    return replace(prompt, label_vectors=head(), label_bias=head.bias)
