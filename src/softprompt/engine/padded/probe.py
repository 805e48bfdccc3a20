"""Find out what a model gets right in a padded batch: padding, prefixes and its cache.

`probe.py` compares one row with the model's own forward pass. Here the runner is compared with
itself: what a row gives in a batch, or from a cache, against what it gives alone. Whatever fails
is done a slower way that is right, or is not offered.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from softprompt.encoders import Prompt
from softprompt.engine.attention import UnsupportedModel
from softprompt.engine.embedding import SoftTokens
from softprompt.engine.padded.cache import CacheAbilities
from softprompt.engine.padded.decoding import PaddedDecodeBatch, UncachedDecodeBatch
from softprompt.engine.padded.runner import PaddedRunner
from softprompt.engine.pretrained import quiet_transformers
from softprompt.engine.probe import (
    ATTEMPTS,
    ROUNDING_MARGIN,
    failures_as_unsupported,
    machine_epsilon,
    probe,
)
from softprompt.engine.runner import ModelInput
from softprompt.engine.sequence import GenerationRequest, SequenceGroup
from softprompt.tasks import Example, GenerationOptions

_Computation = Callable[[Sequence[ModelInput]], Tensor]


def probe_padded(runner: PaddedRunner) -> None:
    """Set `pads`, `batches`, `sites` and `cache_abilities`, or raise `UnsupportedModel`."""
    alone = partial(_states_alone, runner)
    together = partial(_states_together, runner)
    runner.pads = _agree(runner, together, alone, lengths=(4, 19, 9))
    runner.batches = runner.pads or _agree(runner, together, alone, lengths=(7, 7, 7))
    probe(runner)
    if runner.decoder is not None:
        if not _agree(runner, partial(_states_before_more, runner), alone, lengths=(5,)):
            raise UnsupportedModel("it isn't causal: its tokens see the ones after them")
        _succeeds(partial(_inspect_cache, runner))
        runner.cache_abilities = cache(partial(_probe_cache, runner))
    if not (_succeeds(runner.find_sites) and _takes_prefix(runner)):
        runner.sites = {}


def _probe_cache(runner: PaddedRunner) -> CacheAbilities | None:
    """The most that the model's cache gets right, or None if it can't be used at all.

    This takes some twenty short passes, so it is only done once the cache is needed.
    """
    # Each pair is `pads` and `pads_after_prefix`. The fastest come first.
    choices = product([(True, True), (True, False), (False, False)], [True, False])
    with quiet_transformers():
        for padding, joins in choices:
            abilities = CacheAbilities(*padding, joins)
            if _decodes_exactly(runner, abilities):
                return abilities
    return None


@torch.no_grad()
def _inspect_cache(runner: PaddedRunner) -> None:
    assert runner.decoder is not None
    encoded = runner.encoder([(0, 0, 0)], SoftTokens()) if runner.encoder else None
    runner.decoder.inspect_cache(encoded)


def _takes_prefix(runner: PaddedRunner) -> bool:
    """Whether a prefix acts at every layer, on each row as it would alone, and only by its keys."""
    if not runner.sites:
        return False

    def with_empty_prefix(rows: Sequence[ModelInput]) -> Tensor:
        empty = {site: torch.zeros(n, 2, 0, *shape) for site, (n, *shape) in runner.sites.items()}
        rows = [ModelInput(replace(prompt, prefixes=empty), example) for prompt, example in rows]
        return _states_together(runner, rows)

    alone = partial(_states_alone, runner)
    together = partial(_states_together, runner)
    if not _agree(runner, with_empty_prefix, together, lengths=(5,)):
        return False
    if not _agree(runner, together, alone, lengths=(4, 9), prefixed=(0, 1)):
        return False
    return _succeeds(partial(_require_prefix_gradient, runner))


@torch.inference_mode(False)
@torch.enable_grad()
def _require_prefix_gradient(runner: PaddedRunner) -> None:
    rows = _make_rows(runner, lengths=(5,), prefixed=(0,), seed=0)
    prefixes = [prefix.requires_grad_() for prefix in rows[0].prompt.prefixes.values()]
    states = _states_together(runner, rows)
    for gradient in torch.autograd.grad(states[:, 0].sum(), prefixes):
        if not gradient.flatten(2).any(2).all():  # [layers, keys and values]
            raise UnsupportedModel("a layer ignores its prefix")


def _decodes_exactly(runner: PaddedRunner, abilities: CacheAbilities) -> bool:
    def cached(rows: Sequence[ModelInput]) -> Tensor:
        return _generate(PaddedDecodeBatch(runner, abilities), rows)

    def uncached(rows: Sequence[ModelInput]) -> Tensor:
        return _generate(UncachedDecodeBatch(runner), rows)

    prefixed = (2, 3) if runner.sites else ()
    return _agree(runner, cached, uncached, lengths=(9, 4, 3, 6), prefixed=prefixed)


def _generate(batch: PaddedDecodeBatch | UncachedDecodeBatch, rows: Sequence[ModelInput]) -> Tensor:
    """The logits of a few steps, in which rows join late, beams swap and the longest row leaves."""
    options = GenerationOptions(max_new_tokens=8, num_beams=2)
    groups = [SequenceGroup(GenerationRequest(row, options, (), str)) for row in rows]
    logits = []
    for step, joining in enumerate([groups[:2], groups[2:], []]):
        if joining:
            logits.append(batch.prefill(joining))
        groups[0].finished = step == 2
        batch.update()
        for group in groups[: 2 if step == 0 else None]:
            group.parents = [1, 0]
            group.beams = [(*group.beams[1], 5 + step), (*group.beams[0], 9 + step)]
        running, step_logits = batch.decode()
        by_group = dict(zip(running, step_logits.split(2), strict=True))
        logits += [by_group[group] for group in groups if group in by_group]
    all_logits = torch.cat(logits)
    return all_logits - all_logits.mean(1, keepdim=True)


@torch.no_grad()
def _agree(
    runner: PaddedRunner,
    tested: _Computation,
    trusted: _Computation,
    lengths: Sequence[int],
    prefixed: Sequence[int] = (),
) -> bool:
    """Whether two ways to compute rows of these lengths differ by no more than rounding does.

    `prefixed` gives the indices of the rows that have a prefix.
    """
    # A GPU may multiply float32 matrices in TF32, whose rounding a small change doesn't show.
    min_tolerance = 5e-5 if runner.device.type == "cpu" else 0.02
    for attempt in range(ATTEMPTS):
        try:
            with failures_as_unsupported(), torch.autocast(runner.device.type, enabled=False):
                rows = _make_rows(runner, lengths, prefixed, attempt)
                expected = trusted(rows)
                error = _distance(tested(rows), expected)
                if error <= min_tolerance:
                    return True
                rounded_rows = [_rounded_otherwise(runner, row) for row in rows]
                if error <= ROUNDING_MARGIN * _distance(trusted(rounded_rows), expected):
                    return True
        except UnsupportedModel:
            return False
    return False


def _succeeds(action: Callable[[], None]) -> bool:
    try:
        with failures_as_unsupported():
            action()
    except UnsupportedModel:
        return False
    return True


@torch.no_grad()
def _make_rows(
    runner: PaddedRunner, lengths: Sequence[int], prefixed: Sequence[int], seed: int
) -> list[ModelInput]:
    """Rows of ordinary tokens, which are given as embeddings so that they can be perturbed."""
    vocabulary_size = len(runner.embedding.weight)
    rows = []
    for index, length in enumerate(lengths):
        first_id = vocabulary_size // 3 + 32 * seed + 7 * index
        embeddings = runner.embed([(first_id + n) % vocabulary_size for n in range(length)]).float()
        prefixes = runner.activations(embeddings[:3].flip(0), (), ()) if index in prefixed else {}
        example = Example(
            tuple(range(-1, -1 - length, -1)),
            mask_index=length - 1,  # The token next to the padding.
            decoder_start_ids=runner.spec.decoder_start_ids,
        )
        rows.append(ModelInput(Prompt(embeddings, prefixes), example))
    return rows


def _rounded_otherwise(runner: PaddedRunner, row: ModelInput) -> ModelInput:
    embeddings = row.prompt.embeddings
    assert embeddings is not None
    noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    factor = 1 + noise.to(embeddings) * machine_epsilon(runner.model) / 2
    return ModelInput(replace(row.prompt, embeddings=embeddings * factor), row.example)


@torch.enable_grad()  # Without it, a model in 8 bits would run each row alone.
def _states_together(runner: PaddedRunner, rows: Sequence[ModelInput]) -> Tensor:
    hidden = runner.forward(rows)
    return hidden.states[hidden.answer_index].float()


def _states_alone(runner: PaddedRunner, rows: Sequence[ModelInput]) -> Tensor:
    return torch.cat([_states_together(runner, [row]) for row in rows])


def _states_before_more(runner: PaddedRunner, rows: Sequence[ModelInput]) -> Tensor:
    """The same states, from rows that go on with a longer answer."""
    rows = [row._replace(example=replace(row.example, answers=((5, 6, 7, 8),))) for row in rows]
    return _states_together(runner, rows)[::4]


def _distance(found: Tensor, expected: Tensor) -> float:
    """The largest distance between two tensors' rows, as a share of the row's size."""
    sizes = expected.norm(dim=1).clamp(min=1e-30)
    return ((found - expected).norm(dim=1) / sizes).max().item()
