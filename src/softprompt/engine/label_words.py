"""Label vectors that stand for their labels' words, before anything has been learned."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.label_features import embed_texts
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.engine.scoring import scores
from softprompt.tasks import Renderer, Task, TruncationStats, Vocabulary
from softprompt.tasks.renderer import CONTENT_FREE

MAX_WORD_TOKENS = 128
NUM_REFERENCE_TOKENS = 2000
EVIDENCE_MARGIN = 3.0
"""By how much a label's score must pass its score for an empty row, to be as likely as not."""


def num_features(task: Task, runner: ModelRunner) -> int:
    """The size of one of the task's label vectors on this backbone."""
    return runner.num_features(task.answers.objective)


@torch.no_grad()
def word_vectors(task: Task, runner: ModelRunner, vocabulary: Vocabulary) -> Tensor:
    """`[labels, features]`, in fp32 on the CPU: a vector for each label, made from its words."""
    words = list(task.answers.label_vector_words().values())
    if task.answers.extract:
        # A word says nothing of the hidden states of the tokens that it would tag.
        return torch.zeros(len(words), num_features(task, runner))
    if runner.kind == "sentence-encoder":
        return _sentence_vectors(list(task.verbalizer.values()), runner, vocabulary)

    token_ids = vocabulary.encode_answers(words)
    vectors = torch.stack([runner.head.embed(list(ids)).float().mean(0) for ids in token_ids])
    if task.multi_label:
        # All of a row's logits share an offset, which only a softmax would cancel.
        num_tokens = min(NUM_REFERENCE_TOKENS, len(vocabulary.tokenizer))
        vectors = vectors - runner.head.embed(list(range(num_tokens))).float().mean(0)
    return vectors.cpu()


@torch.no_grad()
def independent_bias(prompt: Prompt, renderer: Renderer, runner: ModelRunner) -> Tensor:
    """`[labels]`: the bias under which a label needs evidence from the row, to be predicted.

    A softmax compares labels with each other. A label that is decided alone is compared with
    what it scores for a row that has no content.
    """
    row = renderer.task.sample_row(CONTENT_FREE[0])
    [encoded] = renderer.encode_for_prediction([row], ["An empty row"], TruncationStats())
    unbiased = ModelInput(replace(prompt, label_bias=None), encoded.examples[0])
    return -scores(runner, [unbiased])[0] - EVIDENCE_MARGIN


def _sentence_vectors(
    label_words: Sequence[Sequence[str]], runner: ModelRunner, vocabulary: Vocabulary
) -> Tensor:
    """The mean embedding of each label's synonyms, each read as a text of its own."""
    texts = [word.replace("_", " ") for synonyms in label_words for word in synonyms]
    room = min(MAX_WORD_TOKENS, (runner.spec.positions or MAX_WORD_TOKENS) // 2)
    inputs = [
        vocabulary.leading_ids + ids[:room] + vocabulary.trailing_ids
        for ids in vocabulary.encode([vocabulary.literal(text) for text in texts])
    ]
    embeddings = embed_texts(runner, inputs).float().cpu()  # [words, features]
    by_label = embeddings.split([len(synonyms) for synonyms in label_words])
    return torch.stack([group.mean(0) for group in by_label])
