"""Soft targets for a text: a teacher's distribution at each of its tokens."""

from collections.abc import Mapping
from dataclasses import replace

from softprompt.errors import SoftpromptError
from softprompt.tasks.example import Example, TokenProbs
from softprompt.tasks.rows import Row

TOKEN_PROBS_COLUMN = "softprompt.token_probs"
"""The cell in which a row brings its `TokenProbs`. No data file can hold such a value."""


def with_token_probs(row: Row, examples: tuple[Example, ...]) -> tuple[Example, ...]:
    """Deal a row's soft targets out to its examples, in order. Most rows have none."""
    targets = row.get(TOKEN_PROBS_COLUMN) if isinstance(row, Mapping) else None
    if not isinstance(targets, TokenProbs):
        return examples
    counts = [example.num_target_tokens for example in examples]
    if sum(counts) != len(targets.token_ids):
        raise SoftpromptError(
            f"The teacher's answer has {len(targets.token_ids)} tokens, but the student reads it "
            f"as {sum(counts)}. Give both the same template and max_length."
        )
    dealt = []
    start = 0
    for example, count in zip(examples, counts, strict=True):
        tokens = slice(start, start + count)
        token_probs = TokenProbs(targets.token_ids[tokens], targets.probs[tokens])
        dealt.append(replace(example, token_probs=token_probs))
        start += count
    return tuple(dealt)
