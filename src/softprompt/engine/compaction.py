"""Compact the keys and values of a decoder's long opening into a short prefix, with no training.

The teacher reads some rows, and every layer's attention outputs are recorded. The student then
reads the same rows, and its prefix is fitted one layer after another, so that each layer makes up
for the errors of those before it. `attention_matching.py` has the fit.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from softprompt.engine.attention import (
    AttentionMetadata,
    ForwardContext,
    SlidingWindow,
    site_and_layer,
    stack_layers,
)
from softprompt.engine.attention_matching import AttentionTargets, fit_prefix, most_attended
from softprompt.engine.forest import ROOT, Array, Forest
from softprompt.engine.packed_runner import DecoderRunner
from softprompt.engine.runner import ModelInput, ModelRunner
from softprompt.engine.stack import Stack
from softprompt.engine.tiles import tile
from softprompt.engine.transfer import select, to_device
from softprompt.tasks import Example, TokenIds
from softprompt.tasks.vocabulary import common_length

MAX_ROW_TOKENS = 6144
"""About how many tokens of rows are read."""
MAX_QUERY_TOKENS = 1536
"""How many of those the prefix is fitted to."""


class _AlignedRows(NamedTuple):
    """Rows that the teacher and the student read alike, once each has read its own opening."""

    teacher_opening: TokenIds
    student_opening: TokenIds
    rows: list[TokenIds]
    text_ends: list[int]  # For each row, the index at which its closing words and answer begin.


class _TeacherLayer(NamedTuple):
    keys: Tensor  # [key heads, length, size]: the opening's most attended
    values: Tensor  # [key heads, length, value size]
    outputs: Tensor  # [query tokens, heads, value size]


@torch.no_grad()
def compact_prefix(
    runner: ModelRunner, teacher: Sequence[ModelInput], student: Sequence[Example], length: int
) -> Tensor | None:
    """A prefix with which the student's rows attend as the teacher's do.

    Returns:
        `[layers, 2, length, heads, size]` in fp32 on the CPU. It is None unless the backbone is a
        packed decoder, and the teacher is a hard prompt that has `length` more tokens or over.
    """
    is_hard = not any(prompt.without_labels().tensors() for prompt, _ in teacher)
    if not isinstance(runner, DecoderRunner) or not is_hard or len(teacher) != len(student):
        return None
    aligned = _align([example for _, example in teacher], student)
    if aligned is None or len(aligned.teacher_opening) < length:
        return None
    [stack] = runner.stacks

    # The student's rows stand at earlier positions than the teacher's. Rotary embeddings see only
    # distances, so a teacher that begins below position 0 is the same, but has keys that suit them.
    shift = length + len(aligned.student_opening) - len(aligned.teacher_opening)
    teacher_pass = _Pass(stack, aligned.teacher_opening, aligned, first_position=0)
    recorder = _Recorder(teacher_pass, len(aligned.teacher_opening), length)
    teacher_pass.run(recorder, shift if _has_relative_positions(stack, shift) else 0)

    student_pass = _Pass(stack, aligned.student_opening, aligned, first_position=length)
    fitter = _Fitter(student_pass, recorder.layers)
    student_pass.run(fitter)
    states = [part.transpose(0, 1).cpu() for pair in fitter.prefix.values() for part in pair]
    prefix = stack_layers(states)
    return prefix if prefix.isfinite().all() else None


def _align(teacher: Sequence[Example], student: Sequence[Example]) -> _AlignedRows | None:
    """Split the rows where the two begin to read the same, and keep those that open alike."""
    split_rows = []
    for teacher_example, student_example in zip(teacher, student, strict=True):
        num_common = common_length(teacher_example.tokens[::-1], student_example.tokens[::-1])
        if num_common:
            openings = teacher_example.tokens[:-num_common], student_example.tokens[:-num_common]
            # An answer's last token is never read.
            row = student_example.tokens[-num_common:] + student_example.answers[0][:-1]
            text_end = max(student_example.text_end - len(openings[1]), 0)
            split_rows.append((openings, row, text_end))
    if not split_rows:
        return None
    [(commonest, count)] = Counter(openings for openings, *_ in split_rows).most_common(1)
    if count < len(split_rows) / 2:  # Each row has demonstrations of its own.
        return None
    aligned = _AlignedRows(*commonest, [], [])
    num_tokens = 0
    for openings, row, text_end in split_rows:
        if openings == commonest and num_tokens < MAX_ROW_TOKENS:
            num_shared = common_length(row, aligned.rows[-1]) if aligned.rows else 0
            num_tokens += len(row) - num_shared
            aligned.rows.append(row)
            aligned.text_ends.append(text_end)
    return aligned


def _choose_queries(row_nodes: Sequence[list[int]], text_ends: Sequence[int]) -> Array:
    """The nodes to fit to. Up to half are closing words and answers, since those decide a row."""
    closing_nodes = []
    for nodes, text_end in zip(row_nodes, text_ends, strict=True):
        closing_nodes += nodes[text_end:]
    rng = np.random.default_rng(0)
    closing = rng.permutation(np.unique(np.array(closing_nodes, np.int64)))[: MAX_QUERY_TOKENS // 2]
    others = rng.permutation(np.setdiff1d(np.concatenate(row_nodes), closing))
    return np.concatenate([closing, others])[:MAX_QUERY_TOKENS]


def has_rotary_positions(stack: Stack) -> bool:
    """Whether the stack turns its queries and keys by their positions."""
    modules = stack.patched_model.modules()
    return any("rotary" in type(module).__name__.lower() for module in modules)


def _has_relative_positions(stack: Stack, shift: int) -> bool:
    """Whether the model's positions are rotary, and it can read from position `shift` on."""
    if not has_rotary_positions(stack):
        return False
    # A model that also scales its queries by a logarithm of their position gives NaN.
    probe = _Pass(stack, (), _AlignedRows((), (), [(0, 1)], [0]), first_position=0)
    return bool(probe.run(AttentionMetadata(probe.tiling), shift).isfinite().all())


class _Pass:
    """An opening and the rows that continue it, as one packed row.

    Attributes:
        positions: `[tokens]` position ids.
        row_index: `[query tokens]` where the tokens to fit to are in the packed row. They are
            the same, and in the same order, whatever the opening.
    """

    def __init__(
        self, stack: Stack, opening: TokenIds, aligned: _AlignedRows, first_position: int
    ) -> None:
        self._stack = stack
        forest = Forest(causal=True)
        root = forest.add_branch(ROOT, "prefix", skip=first_position)
        parent = [root, *forest.add_tokens(root, opening)][-1]
        row_nodes = [forest.add_tokens(parent, row) for row in aligned.rows]
        packed = forest.pack()
        self._token_ids = packed.token_ids
        self.positions: Array = packed.key_ranges.positions
        self.row_index: Array = packed.node_start[_choose_queries(row_nodes, aligned.text_ends)]
        self.tiling = tile(packed.key_ranges, self.positions, stack.device)

    def window_mask(self, num_keys: int, window: SlidingWindow | None) -> Tensor:
        """`[tokens, num_keys]`: -inf where one of the first positions has left a token's window."""
        positions = torch.as_tensor(self.positions)[:, None]
        mask = torch.zeros(len(positions), num_keys)
        if window is None:
            return mask
        return mask.where(window(0, 0, positions, torch.arange(num_keys)[None]), -torch.inf)

    def run(self, attention: AttentionMetadata, shift: int = 0) -> Tensor:
        """Return `[tokens, hidden]` states, with every position moved by `shift`."""
        stack = self._stack
        context = ForwardContext({"decoder": attention})
        positions = to_device(self.positions + shift, stack.device)
        return stack(stack.embed(self._token_ids), positions, context, None, None, self._token_ids)


class _Recorder(AttentionMetadata):
    """Attends as usual, and records each layer's outputs and its opening's best keys."""

    def __init__(self, teacher_pass: _Pass, opening_length: int, length: int) -> None:
        super().__init__(teacher_pass.tiling)
        self._pass = teacher_pass
        self._opening_length = opening_length
        self._length = length
        self.layers: dict[int, _TeacherLayer] = {}

    def attend(  # type: ignore[override]
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: SlidingWindow | None,
        **options: Any,
    ) -> Tensor:
        output = super().attend(module, query, key, value, window, **options)
        _, layer = site_and_layer(module)
        if layer not in self.layers:  # Of layers that share their keys, the first is matched.
            row_index = self._pass.row_index
            queries = by_key_head(select(scaled_queries(query, options), row_index), key.shape[1])
            keys = key[: self._opening_length].transpose(0, 1).float()
            values = value[: self._opening_length].transpose(0, 1).float()
            mask = select(self._pass.window_mask(self._opening_length, window), row_index)
            mask = mask.to(keys).repeat_interleave(query.shape[1] // key.shape[1], 0)
            kept = most_attended(queries, keys, mask, self._length)[..., None]
            self.layers[layer] = _TeacherLayer(
                keys.take_along_dim(kept, 1),
                values.take_along_dim(kept, 1),
                select(output, row_index),
            )
        return output


class _Fitter(AttentionMetadata):
    """Fits each layer's prefix when the pass reaches it, and then attends with that prefix."""

    def __init__(self, student_pass: _Pass, teacher_layers: dict[int, _TeacherLayer]) -> None:
        super().__init__(student_pass.tiling)
        self._pass = student_pass
        self._teacher_layers = teacher_layers
        self.prefix: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(  # type: ignore[override]
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: SlidingWindow | None,
        **options: Any,
    ) -> Tensor:
        _, layer = site_and_layer(module)
        teacher = self._teacher_layers[layer]
        num_heads = query.shape[1]
        key_heads, length, _ = teacher.keys.shape
        queries = scaled_queries(query, options)  # [tokens, heads, size]
        row_outputs = super().attend(module, query, key, value, window, **options).float()
        row_scores = self._log_sum_exp(layer, queries, key.float(), window)  # [tokens, heads, 1]
        mask = self._pass.window_mask(length, window).to(queries)  # [tokens, length]
        group_size = num_heads // key_heads

        if layer not in self.prefix:
            row_index = self._pass.row_index
            targets = AttentionTargets(
                queries=by_key_head(select(queries, row_index), key_heads),
                row_scores=by_key_head(select(row_scores, row_index), key_heads),
                row_outputs=by_key_head(select(row_outputs, row_index), key_heads),
                outputs=by_key_head(teacher.outputs.float(), key_heads),
                mask=select(mask, row_index).repeat_interleave(group_size, 0),
            )
            self.prefix[layer] = fit_prefix(targets, teacher.keys, teacher.values)

        keys, values = (part.repeat_interleave(group_size, 0) for part in self.prefix[layer])
        scores = torch.einsum("ths,hls->thl", queries, keys) + mask[:, None]
        weights = torch.cat([scores, row_scores], 2).softmax(2)  # [tokens, heads, length + 1]
        output = torch.einsum("thl,hls->ths", weights[..., :-1], values)
        return (output + weights[..., -1:] * row_outputs).to(value.dtype)

    def _log_sum_exp(
        self, layer: int, queries: Tensor, keys: Tensor, window: SlidingWindow | None
    ) -> Tensor:
        """`[tokens, heads, 1]`: the total score of the keys in each token's own row.

        A cap on the scores and learned sinks are left out, since training follows this start.
        """
        totals = []
        for index, (q, k, _) in enumerate(self.layout.gather(layer, queries, keys, keys)):
            k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
            scores = q @ k.mT + self.mask(index, q, window, None)  # [tiles, heads, queries, keys]
            totals.append(scores.logsumexp(3, keepdim=True))
        return self.layout.join(totals)


def scaled_queries(query: Tensor, options: dict[str, Any]) -> Tensor:
    """Queries in fp32, whose product with a key is its attention score."""
    return query.float() * (options.get("scaling") or query.shape[2] ** -0.5)


def by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """From `[tokens, heads, size]` to `[key heads, tokens x heads that share one, size]`."""
    return states.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)
