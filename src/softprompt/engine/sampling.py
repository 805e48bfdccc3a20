"""Choose the next tokens of rows that share their options: greedily, by sampling or by beams."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import (
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from softprompt.engine.runner import ModelInput
from softprompt.tasks import GenerationOptions, TokenIds

Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class GenerationRequest:
    row: ModelInput
    options: GenerationOptions
    eos_ids: TokenIds
    seed: int = 0
    """Each row draws from its own generator, so that batch mates can't change its sample."""


@dataclass
class SequenceGroup:
    """One request's progress."""

    request: GenerationRequest
    decode: Decode
    forced: int
    """Tokens that the model was made to write first. transformers counts them as new."""
    beams: list[TokenIds] = field(init=False)
    scores: list[float] = field(init=False)
    finished: list[tuple[float, TokenIds]] = field(default_factory=list)
    answer: TokenIds | None = None

    def __post_init__(self) -> None:
        width = self.request.options.num_beams
        self.beams = [()] * width
        # The beams start alike, so only the first may put forward candidates.
        self.scores = [0.0] + [-1e9] * (width - 1)
        self.random = random.Random(self.request.seed)

    @property
    def length(self) -> int:
        return self.forced + len(self.beams[0])

    def ended(self, tokens: TokenIds) -> bool:
        options = self.request.options
        if (
            tokens[-1] in self.request.eos_ids
            or self.forced + len(tokens) >= options.max_new_tokens
        ):
            return True
        # A token is at least a byte, so a new match lies within this many of them.
        return any(
            stop in self.decode(tokens[-1 - len(stop.encode()) :]) for stop in options.stop_strings
        )

    def cancel(self) -> None:
        self.answer = ()

    def extend(self, token: int) -> None:
        self.beams = [(*self.beams[0], token)]
        if self.ended(self.beams[0]):
            self.answer = self.beams[0]

    def branch(self, candidates: Sequence[tuple[float, int, int]]) -> list[int]:
        """Take a step of beam search from (score, beam, token), best first; return the parents.

        The rules for ranking and stopping are those of transformers.
        """
        options, width = self.request.options, len(self.beams)
        scale = (self.length + 1) ** options.length_penalty
        running = []
        for rank, (score, parent, token) in enumerate(candidates):
            tokens = (*self.beams[parent], token)
            if not self.ended(tokens):
                running.append((score, parent, tokens))
            elif rank < width:
                self.finished.append((score / scale, tokens))
        self.finished = sorted(self.finished, key=lambda entry: -entry[0])[:width]
        if not running or (
            len(self.finished) == width
            and (options.early_stopping or running[0][0] / scale <= self.finished[-1][0])
        ):
            self.answer = self.finished[0][1]
            return [0] * width
        running = (running + [(-1e9, *running[0][1:])] * width)[:width]
        self.scores, parents, self.beams = map(list, zip(*running, strict=True))
        return parents


def advance(searches: Sequence[SequenceGroup], logits: Tensor) -> Tensor | None:
    """Take one step from `[rows, beams, vocabulary]` logits; with beams, return their parents."""
    options = searches[0].request.options
    if options.num_beams == 1:
        logits = _constrain(searches, logits)[:, 0]
        tokens = _sample(searches, logits) if options.do_sample else logits.argmax(1)
        for search, token in zip(searches, tokens.tolist(), strict=True):
            search.extend(token)
        return None
    so_far = logits.new_tensor([search.scores for search in searches])
    totals = _constrain(searches, logits.log_softmax(2)).add_(so_far[..., None]).flatten(1)
    # Enough candidates that the beams can be refilled even if every one of them ends.
    count = max(2, 1 + len(searches[0].request.eos_ids)) * options.num_beams
    best, index = totals.topk(min(count, totals.shape[1]))
    size = logits.shape[2]
    columns = zip(best.tolist(), (index // size).tolist(), (index % size).tolist(), strict=True)
    parents = [
        search.branch(list(zip(*column, strict=True)))
        for search, column in zip(searches, columns, strict=True)
    ]
    return torch.tensor(parents, device=logits.device)


def _constrain(searches: Sequence[SequenceGroup], scores: Tensor) -> Tensor:
    request = searches[0].request
    options = request.options
    processors: list[Callable[..., Tensor]] = []
    if options.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(options.repetition_penalty))
    if options.no_repeat_ngram_size:
        processors.append(NoRepeatNGramLogitsProcessor(options.no_repeat_ngram_size))
    if processors:
        scores = scores.clone()
        for index, search in enumerate(searches):
            example = search.request.row.example
            before = [token for token in example.decoder_start_ids or example.tokens if token >= 0]
            history = torch.tensor([[*before, *beam] for beam in search.beams], dtype=torch.long)
            for processor in processors:
                scores[index] = processor(history.to(scores.device), scores[index])
    if searches[0].length < options.min_new_tokens:
        eos_ids = [end for end in request.eos_ids if end < scores.shape[2]]
        scores = scores.index_fill(
            2, torch.tensor(eos_ids, device=scores.device).long(), -torch.inf
        )
    return scores


def _sample(searches: Sequence[SequenceGroup], logits: Tensor) -> Tensor:
    options = searches[0].request.options
    warpers: list[Callable[..., Tensor]] = []
    if options.top_k:
        warpers.append(TopKLogitsWarper(options.top_k))
    if options.top_p < 1:
        warpers.append(TopPLogitsWarper(options.top_p))
    logits = logits / options.temperature
    for warper in warpers:
        logits = warper(None, logits)
    # The Gumbel trick: unlike a cumulative sum, rounding changes the draw only at a near tie.
    noise = torch.empty_like(logits)
    generator = torch.Generator(logits.device)
    for row, search in zip(noise, searches, strict=True):
        row.uniform_(1e-20, generator=generator.manual_seed(search.random.getrandbits(63)))
    return (logits - noise.log_().neg_().log_()).argmax(1)
