"""A task joined to a backbone and, if it learns, to its encoder."""

import re
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from softprompt.encoders import Prompt, PromptEncoder, Setting
from softprompt.encoders.base import Temperature
from softprompt.encoders.label_vectors import LabelHead
from softprompt.engine import ModelRunner
from softprompt.engine.embedder import embed
from softprompt.engine.label_words import independent_bias, num_features, word_vectors
from softprompt.engine.neutral_prefix import neutral_prefix
from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks import Renderer, Task, Vocabulary
from softprompt.tasks.answers.scored import MIN_TEMPERATURE
from softprompt.tasks.template import Soft

Metrics = Mapping[str, float]

NUM_COMMON_TOKENS = 5000
ENCODER_LOCK = threading.RLock()
"""Guards what threads would otherwise race for: an encoder's mode, and torch's global seed."""


class BoundTask:
    """All that it takes to run a task: its `renderer` for rows, and its prompt's tensors.

    Whoever holds one can go on using it after the model has dropped or replaced the task.
    """

    def __init__(
        self,
        task: Task,
        encoder: PromptEncoder | None,
        runner: ModelRunner,
        vocabulary: Vocabulary,
    ) -> None:
        self.task = task
        self.encoder = encoder
        self.runner = runner
        self.spec = runner.spec
        self._vocabulary = vocabulary
        self._hard_prompt = Prompt()
        self._hard_prompt_version: int | None = None
        self._last_digest: tuple[Sequence[Prompt], str] = ((), "")
        self._frozen_prompts: dict[PromptEncoder, tuple[Hashable, Prompt]] = {}
        self._recorded: tuple[str, Metrics, Metrics] = ("", {}, {})
        if encoder is None:
            self._hard_prompt = _hard_prompt(task, runner, vocabulary)
            if self._hard_prompt.label_vectors is not None:
                self._hard_prompt_version = runner.weights_version()
        else:
            if not encoder.built:
                _build(encoder, task, runner, vocabulary)
            encoder.to(runner.device)
        with torch.no_grad():
            prompt, *other_members = self.prompts()
        if other_members and not task.scored:
            raise SoftpromptError("An ensemble votes on labels or choices, but this task has none.")
        check_shapes(prompt.tensors(), task, runner)
        if prompt.label_vectors is None and needs_label_vectors(task, runner):
            raise SoftpromptError(
                "This task needs label vectors, but the prompt was made for one that has none. "
                "Start a new prompt from it with sp.recipes.start_from, and train that."
            )
        num_soft_tokens = 0 if prompt.embeddings is None else len(prompt.embeddings)
        self.renderer = Renderer(
            task,
            vocabulary,
            runner.spec,
            num_soft_tokens,
            runner.offset(prompt),
            prompt.label_vectors is not None,
            prompt.before_bos,
            embed=partial(embed, task.embedder, declared_pooling=task.rules.pools_as_declared),
        )
        if task.multi_label:
            self._start_bias(prompt, runner)
        if encoder is not None:
            encoder.built = True

    def prompt(self) -> Prompt:
        """The tensors as they are now. A frozen prompt stays one object, and so can be cached.

        The encoder's dropout is on only in train mode and while gradients are enabled.
        """
        if self.encoder is None:
            return self._current_hard_prompt()
        return self._prompt_of(self.encoder)

    def prompts(self) -> list[Prompt]:
        """The same as a list or, for an ensemble, each member's."""
        if self.encoder is None:
            return [self._current_hard_prompt()]
        return [self._prompt_of(member) for member in self.encoder.voters()]

    @property
    def is_untrained(self) -> bool:
        """Whether the prompt is as its method built it. Fitting label vectors is no change."""
        encoder = self.encoder
        if encoder is None or encoder.is_saved:
            return False
        if encoder.label_head is not None and not encoder.label_head.is_untrained:
            return False
        with torch.no_grad():
            return self.prompt().without_labels().digest() == encoder.initial_digest

    def scale_steps(self) -> None:
        """Let the encoder fit the size of its steps to the backbone."""
        if self.encoder is not None:
            self.encoder.scale_steps(_make_setting(self.task, self.runner, self._vocabulary))

    def choose_start(self, has_few_rows: bool) -> None:
        """Let a prompt that is still untrained take the start that suits the training data."""
        if self.encoder is None or not self.is_untrained:
            return
        with torch.no_grad():
            self.encoder.choose_start(has_few_rows)
            self.encoder.initial_digest = self.prompt().without_labels().digest()

    @property
    def temperature(self) -> float:
        """What divides the labels' scores at inference, so that their probabilities are honest.

        It stays with the encoder, and is 1 again once the prompt or the task has changed.
        """
        fitted = None if self.encoder is None else self.encoder.temperature
        if fitted is None or not self.task.scores_like(fitted.task):
            return 1.0
        return fitted.value if fitted.prompt_digest == self._digest() else 1.0

    @temperature.setter
    def temperature(self, value: float) -> None:
        if self.encoder is None or len(self.encoder.voters()) > 1:
            raise SoftpromptError("Only a single learned prompt has a temperature.")
        if not MIN_TEMPERATURE <= value <= 1 / MIN_TEMPERATURE:
            raise SoftpromptError(
                f"A temperature must lie between {MIN_TEMPERATURE:g} and {1 / MIN_TEMPERATURE:g}, "
                f"but is {short_repr(value)}."
            )
        self.encoder.temperature = Temperature(float(value), self._digest(), self.task)

    def record(self, run: Metrics, scores: Metrics) -> None:
        """Note how the prompt, as it is now, was trained and what it scored."""
        self._recorded = (self._digest(), run, scores)

    def results(self) -> tuple[Metrics, Metrics]:
        """What `record` noted, unless the prompt has changed since."""
        digest, run, scores = self._recorded
        if digest and digest == self._digest():
            return run, scores
        return {}, {}

    @torch.no_grad()
    def _start_bias(self, prompt: Prompt, runner: ModelRunner) -> None:
        """Labels that are decided one by one need a bias even before anything is learned."""
        if self.encoder is None:
            bias = independent_bias(prompt, self.renderer, runner)
            self._hard_prompt = replace(prompt, label_bias=bias)
            return
        head = self.encoder.label_head
        if not self.encoder.built and head is not None and head.bias is not None:
            is_new = ~torch.tensor(head.is_learned, device=runner.device)  # [labels]
            head.bias[is_new] = independent_bias(prompt, self.renderer, runner)[is_new]

    def _current_hard_prompt(self) -> Prompt:
        """Its label vectors come from the backbone, so they follow the backbone's weights."""
        if self._hard_prompt_version is None:
            return self._hard_prompt
        version = self.runner.weights_version()
        if version != self._hard_prompt_version:
            prompt = _hard_prompt(self.task, self.runner, self._vocabulary)
            if self.task.multi_label:
                bias = independent_bias(prompt, self.renderer, self.runner)
                prompt = replace(prompt, label_bias=bias)
            self._hard_prompt = prompt
            self._hard_prompt_version = version
        return self._hard_prompt

    def _prompt_of(self, encoder: PromptEncoder) -> Prompt:
        tensors = [*encoder.parameters(), *encoder.buffers()]
        if any(tensor.requires_grad for tensor in tensors):
            self._frozen_prompts.pop(encoder, None)
            return _run_encoder(encoder, learning=torch.is_grad_enabled())
        version = tuple(map(_tensor_version, tensors))
        cached = self._frozen_prompts.get(encoder)
        if cached is None or cached[0] != version:
            cached = version, _run_encoder(encoder, learning=False)
            self._frozen_prompts[encoder] = cached
        return cached[1]

    @torch.no_grad()
    def _digest(self) -> str:
        prompts = self.prompts()
        last_prompts, digest = self._last_digest
        if prompts != last_prompts:  # A frozen prompt stays one object until it changes.
            digest = "".join(prompt.digest() for prompt in prompts)
            self._last_digest = (prompts, digest)
        return digest


def needs_label_vectors(task: Task, runner: ModelRunner) -> bool:
    """Whether the task's answers can't be scored by their words on this backbone."""
    has_no_words = runner.kind == "sentence-encoder" and bool(task.labels)
    return task.answers.needs_label_vectors or has_no_words


def _build(encoder: PromptEncoder, task: Task, runner: ModelRunner, vocabulary: Vocabulary) -> None:
    """Create an encoder's parameters and, whatever its method, any label vectors."""
    setting = _make_setting(task, runner, vocabulary)
    with ENCODER_LOCK, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(encoder.seed)
        encoder.build(setting)

    names = list(task.answers.label_vector_words())
    learned = encoder.learned_labels()
    is_needed = needs_label_vectors(task, runner)
    if learned and (is_needed or list(learned) != names):
        encoder.drop_label_vectors()
    with torch.no_grad():
        prompts = [_run_encoder(member, learning=False) for member in encoder.voters()]
    if encoder.is_saved and not encoder.source:
        return  # A loaded prompt answers as it was saved.
    encoder.initial_digest = prompts[0].without_labels().digest()
    if prompts[0].label_vectors is not None:
        return

    is_learned = [name in learned for name in names]
    if not names or not (is_needed or any(is_learned) or encoder.wants_label_vectors(setting)):
        return
    vectors = word_vectors(task, runner, vocabulary)
    bias = torch.zeros(len(names))
    for index, name in enumerate(names):
        if name in learned:
            vectors[index], learned_bias = learned[name]
            bias[index] = 0 if learned_bias is None else learned_bias
    encoder.add_label_head(LabelHead(vectors, bias if is_needed else None, is_learned))


def _hard_prompt(task: Task, runner: ModelRunner, vocabulary: Vocabulary) -> Prompt:
    """No tensors at all, unless the labels' words have to be compared as vectors."""
    if not needs_label_vectors(task, runner):
        return Prompt()
    if not task.scored:
        raise SoftpromptError(
            "A hard prompt can't give this kind of answer, which has to be learned. Add the task "
            "with an encoder, such as sp.PrefixTuning(), and train it."
        )
    return Prompt(label_vectors=word_vectors(task, runner, vocabulary).to(runner.device))


def _tensor_version(tensor: Tensor) -> Hashable:
    """Changes when the tensor is replaced or written to. Inference tensors count no writes."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _run_encoder(encoder: PromptEncoder, learning: bool) -> Prompt:
    device_type = next((parameter.device.type for parameter in encoder.parameters()), "cpu")
    # A prompt is made in full precision, and has dropout only while it learns.
    with ENCODER_LOCK, torch.autocast(device_type, enabled=False):
        was_training = encoder.training
        encoder.train(was_training and learning)
        try:
            prompt = encoder()
        finally:
            encoder.train(was_training)
    if not isinstance(prompt, Prompt) or not prompt.tensors():
        raise SoftpromptError(
            f"{encoder.method}.forward must return a Prompt with embeddings or prefixes, "
            f"but returned {short_repr(prompt)}."
        )
    return replace(prompt)  # The encoder may hand out one object and change its tensors.


def _make_setting(task: Task, runner: ModelRunner, vocabulary: Vocabulary) -> Setting:
    max_positions = runner.spec.positions

    def activations(embeddings: Tensor) -> dict[str, Tensor]:
        needed = len(vocabulary.leading_ids) + len(embeddings) + len(vocabulary.trailing_ids)
        if max_positions and needed > max_positions:
            raise SoftpromptError(
                f"A prefix of {len(embeddings)} leaves no room in this model's {max_positions} "
                "positions. Choose a shorter length."
            )
        return runner.activations(embeddings, vocabulary.leading_ids, vocabulary.trailing_ids)

    def neutral_activations(embeddings: Tensor) -> dict[str, Tensor]:
        return neutral_prefix(runner, embeddings, vocabulary.leading_ids, vocabulary.trailing_ids)

    soft_counts = [piece.count for piece in task.pieces if isinstance(piece, Soft)]
    num_placed = None
    if soft_counts and all(soft_counts):
        num_placed = sum(count for count in soft_counts if count)
    literal_text = " ".join(piece for piece in task.pieces if isinstance(piece, str))
    max_length = min(task.max_length or 512, max_positions or 512)
    return Setting(
        width=runner.width,
        # Tokens that the template places may follow a row's text, and then nothing is shared.
        shared=runner.kind == "decoder" and not soft_counts,
        spare=max(max_length // 8, 1),
        placed=num_placed,
        sites=dict(runner.sites),
        label_words=[words[0] for words in task.verbalizer.values()],
        template_text=" ".join(literal_text.split()),
        ordinary_tokens=partial(_ordinary_tokens, vocabulary),
        tokenize=lambda text: vocabulary.encode_answers([text])[0],
        embed=lambda ids: runner.embed(list(ids)).float().cpu(),
        embed_output=lambda ids: runner.head.embed(list(ids)).float().cpu(),
        activations=activations,
        kind=runner.kind,
        neutral_activations=neutral_activations,
    )


def _ordinary_tokens(vocabulary: Vocabulary) -> list[int]:
    tokenizer = vocabulary.tokenizer
    names = tokenizer.convert_ids_to_tokens(list(range(min(NUM_COMMON_TOKENS, len(tokenizer)))))
    tokens = [token for token, name in enumerate(names) if name and token not in vocabulary.special]
    words = [token for token in tokens if not re.match(r"[\[<](unused|0x)", names[token])]
    return words or tokens  # A byte-level vocabulary may hold nothing but bytes.


def check_shapes(
    tensors: Mapping[str, Tensor | np.ndarray], task: Task, runner: ModelRunner
) -> None:
    """Refuse a prompt's tensors unless they fit the backbone and the task's labels."""
    num_vectors = len(task.answers.label_vector_words())
    expected_shapes: dict[str, list[int | str]] = {
        "embeddings": ["length", runner.width],
        "label_vectors": [num_vectors, num_features(task, runner)],
        "label_bias": [num_vectors],
    }
    for site, (layers, heads, head_size) in runner.sites.items():
        expected_shapes[f"prefix.{site}"] = [layers, 2, "length", heads, head_size]
    for name, tensor in tensors.items():
        expected = expected_shapes.get(name, [])
        fits = len(expected) == tensor.ndim and all(
            wanted in ("length", size) for wanted, size in zip(expected, tensor.shape, strict=True)
        )
        if not fits:
            raise SoftpromptError(
                f"The prompt's {name} has the shape {list(tensor.shape)}, but this backbone and "
                f"task take {expected or list(expected_shapes)}. Use those that the prompt was "
                "made for."
            )
