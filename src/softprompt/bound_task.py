"""A task joined to a backbone and, if it learns, to its encoder."""

import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from softprompt.encoders import Prompt, PromptEncoder, Setting
from softprompt.engine import ModelRunner
from softprompt.engine.embedder import embed
from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks import Renderer, Task, Vocabulary
from softprompt.tasks.template import Soft

Figures = Mapping[str, float]
COMMON_TOKENS = 5000
# Guards what threads would otherwise race for: an encoder's mode, and torch's global seed.
_LOCK = threading.RLock()


class BoundTask:
    def __init__(
        self,
        task: Task,
        encoder: PromptEncoder | None,
        backbone: ModelRunner,
        vocabulary: Vocabulary,
    ) -> None:
        self.task = task
        self.encoder = encoder
        self._hard = Prompt()
        self._frozen: dict[PromptEncoder, tuple[object, Prompt]] = {}
        self._results: tuple[str, Figures, Figures] = ("", {}, {})
        if encoder is not None:
            if not encoder.built:
                with _LOCK, torch.random.fork_rng([]):
                    torch.default_generator.manual_seed(encoder.seed)
                    encoder.build(_setting(task, backbone, vocabulary))
            encoder.to(backbone.device)
        with torch.no_grad():
            prompt, *others = self.prompts()
        if others and not task.scored:
            raise SoftpromptError("An ensemble votes on labels or choices, but this task has none.")
        if encoder is not None:
            check_shapes(prompt.tensors(), task, backbone)
        soft = 0 if prompt.embeddings is None else len(prompt.embeddings)
        vectors = prompt.label_vectors is not None
        self.renderer = Renderer(
            task,
            vocabulary,
            backbone.spec,
            soft,
            backbone.offset(prompt),
            vectors,
            prompt.before_bos,
            embed=partial(embed, task.embedder),
        )
        if encoder is not None:
            encoder.built = True

    def prompt(self) -> Prompt:
        """The tensors as they are now. A frozen prompt stays one object, and so can be cached."""
        return self._hard if self.encoder is None else self._current(self.encoder)

    def prompts(self) -> list[Prompt]:
        """The same or, for an ensemble, each member's."""
        return [*map(self._current, self.encoder.voters())] if self.encoder else [self._hard]

    def _current(self, encoder: PromptEncoder) -> Prompt:
        tensors = [*encoder.parameters(), *encoder.buffers()]
        if any(tensor.requires_grad for tensor in tensors):
            self._frozen.pop(encoder, None)
            return self._produce(encoder, torch.is_grad_enabled())
        stamp = [(t.data_ptr(), t.is_inference() or t._version) for t in tensors]
        held, prompt = self._frozen.get(encoder, (None, self._hard))
        if held != stamp:
            prompt = self._produce(encoder, learning=False)
            self._frozen[encoder] = stamp, prompt
        return prompt

    def record(self, run: Figures, scores: Figures) -> None:
        """Note how the prompt, as it is now, was trained and what it scored."""
        self._results = (self._digest(), run, scores)

    def results(self) -> tuple[Figures, Figures]:
        """What was recorded, unless the prompt has changed since."""
        digest, run, scores = self._results
        return (run, scores) if digest and digest == self._digest() else ({}, {})

    @torch.no_grad()
    def _digest(self) -> str:
        return "".join(prompt.digest() for prompt in self.prompts())

    @staticmethod
    def _produce(encoder: PromptEncoder, learning: bool) -> Prompt:
        device = next((parameter.device.type for parameter in encoder.parameters()), "cpu")
        # A prompt is made in full precision, and has dropout only while it learns.
        with _LOCK, torch.autocast(device, enabled=False):
            training = encoder.training
            try:
                prompt = encoder.train(training and learning)()
            finally:
                encoder.train(training)
        if not isinstance(prompt, Prompt) or not prompt.tensors():
            raise SoftpromptError(
                f"{encoder.method}.forward must return a Prompt with embeddings or prefixes, "
                f"but returned {short_repr(prompt)}."
            )
        return replace(prompt)  # The encoder may hand out one object and change its tensors.


def _setting(task: Task, backbone: ModelRunner, vocabulary: Vocabulary) -> Setting:
    stack = backbone.stacks[0]

    def activations(embeddings: torch.Tensor) -> dict[str, torch.Tensor]:
        needed = len(vocabulary.leading_ids) + len(embeddings) + len(vocabulary.trailing_ids)
        if needed > (limit := backbone.spec.positions or needed):
            raise SoftpromptError(
                f"A prefix of {len(embeddings)} leaves no room in this model's {limit} positions. "
                "Choose a shorter length."
            )
        return backbone.activations(embeddings, vocabulary.leading_ids, vocabulary.trailing_ids)

    counts = [piece.count for piece in task.pieces if isinstance(piece, Soft)]
    room = min(task.max_length or 512, backbone.spec.positions or 512)
    return Setting(
        width=stack.width,
        # Tokens that the template places may follow a row's text, and then nothing is shared.
        shared=backbone.kind == "decoder" and not counts,
        spare=max(room // 8, 1),
        placed=sum(filter(None, counts)) if counts and all(counts) else None,
        sites=dict(backbone.sites),
        label_words=[words[0] for words in task.verbalizer.values()],
        template_text=" ".join(" ".join(p for p in task.pieces if isinstance(p, str)).split()),
        ordinary_tokens=partial(_ordinary_tokens, vocabulary),
        tokenize=lambda text: vocabulary.encode_answers([text])[0],
        embed=lambda ids: stack.embed(list(ids)).float().cpu(),
        embed_output=lambda ids: backbone.head.embed(list(ids)).float().cpu(),
        activations=activations,
        labels=task.labels,
    )


def _ordinary_tokens(vocabulary: Vocabulary) -> list[int]:
    tokenizer = vocabulary.tokenizer
    names = tokenizer.convert_ids_to_tokens(list(range(min(COMMON_TOKENS, len(tokenizer)))))
    return [
        index
        for index, name in enumerate(names)
        if name and index not in vocabulary.special and not re.match(r"[\[<](unused|0x)", name)
    ]


def check_shapes(tensors: Mapping[str, Any], task: Task, backbone: ModelRunner) -> None:
    expected: dict[str, list[object]] = {"embeddings": ["length", backbone.stacks[0].width]}
    expected["label_vectors"] = [len(task.labels), backbone.head.features]
    for site, (layers, heads, size) in backbone.sites.items():
        expected[f"prefix.{site}"] = [layers, 2, "length", heads, size]
    for name, tensor in tensors.items():
        shape = expected.get(name, [])
        sizes = zip(shape, tensor.shape, strict=False)
        if len(shape) != tensor.ndim or any(want not in ("length", size) for want, size in sizes):
            raise SoftpromptError(
                f"The prompt's {name} has the shape {list(tensor.shape)}, but this backbone and "
                f"task take {shape or list(expected)}. Use those that the prompt was made for."
            )
