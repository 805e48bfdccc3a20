"""Every fast path against the plain transformers computation."""

from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from mixed import METHODS, assert_same_gradients, close, inputs_for, loaded, mean_loss, rows_for
from plain import Plain
from torch.utils._python_dispatch import TorchDispatchMode

import softprompt as sp
from softprompt import engine
from softprompt.engine import word_scores
from softprompt.engine.cpu import attention_choice, folding
from softprompt.tasks import Example


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_loss_gradient_and_logits(family, method):
    model, rows = loaded(family), rows_for(family)
    for name in (f"mood/{method}", f"echo/{method}"):
        plain, batch = Plain(model, name), model.collate(rows, name)
        loss, expected = model(batch).loss, plain.loss(batch.examples)
        close(loss, expected)
        if method != "hard":
            assert_same_gradients(loss, expected, list(model.encoder(name).parameters()))
        with torch.no_grad():
            hidden = model.runner.forward(
                [engine.ModelInput(plain.prompt, e) for e in batch.examples]
            )
            pairs = [(e, answer) for e in batch.examples for answer in e.answers]
            close(
                model.runner.head(hidden.states)[hidden.answer_index],
                torch.cat(plain.logits(pairs)),
            )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_mixed_batch_gives_each_row_its_plain_loss_and_probabilities(family):
    model, rows = loaded(family), rows_for(family)
    names = list(model.tasks) * 2
    batch = model.collate([rows[n % 5] for n in range(len(names))], names)
    plains = {name: Plain(model, name) for name in model.tasks}
    expected = torch.stack(
        [plains[n].loss([e]) for n, e in zip(names, batch.examples, strict=True)]
    )
    output = model(batch)
    close(output.losses, expected)
    assert_same_gradients(output.loss, expected.mean(), list(model.prompts.parameters()))

    moods = range(0, len(names), 2)
    for _ in range(2):  # The second call finds the hard prompt's start in the cache.
        probs = model.predict_proba([rows[n % 5] for n in moods], names[::2])
        for n, row in zip(moods, probs, strict=True):
            [scores] = plains[names[n]].scores([batch.examples[n]])
            close(torch.tensor(list(row.values())), scores.softmax(0))


@pytest.mark.parametrize("family", tiny.MASKED)
def test_a_masked_lm_fills_its_mask(family):
    model = loaded(family)
    for name in ("echo/prompt", "echo/lstm", "echo/prefix"):
        examples = model.collate(rows_for(family), name).examples
        best = [
            logits[0].argmax()
            for logits in Plain(model, name).logits([(e, (0,)) for e in examples])
        ]
        words = [model.tokenizer.decode(token, skip_special_tokens=True).strip() for token in best]
        assert model.generate(tiny.TEXTS, name) == words


tokens = st.integers(10, 12)
runs = st.lists(st.tuples(tokens, st.sampled_from([1, 1, 2, 25])), min_size=1, max_size=5)
answers = st.lists(
    st.lists(tokens, min_size=1, max_size=3).map(tuple), min_size=1, max_size=4, unique=True
)


@pytest.mark.parametrize("family", ["mistral", "t5", "modernbert"])
@given(
    forest=st.lists(
        st.tuples(st.sampled_from(["hard", "prefix"]), runs, answers), min_size=1, max_size=7
    )
)
def test_random_forests(family, forest):
    model = loaded(family)
    plains = {method: Plain(model, f"echo/{method}") for method in ("hard", "prefix")}
    rows, expected = [], []
    for method, pieces, candidates in forest:
        ids = tuple(token for token, count in pieces for _ in range(count))
        example = Example(ids, decoder_start_ids=(1,), answers=tuple(candidates))
        if len(candidates) > 1:
            example = replace(example, labels=tuple(range(len(candidates))))
        rows.append(engine.ModelInput(plains[method].prompt, example))
        expected.append(plains[method].loss([example]))
    close(engine.losses(rows, engine.scores(model.runner, rows)), torch.stack(expected))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "t5", "bart", "albert"])
def test_label_vectors_start_as_the_words_and_are_scored_like_them(family):
    model, rows = tiny.model(family), [{"text": text, "label": "red"} for text in tiny.TEXTS]
    projection = model.backbone.get_output_embeddings()
    for bias in (projection.bias, getattr(model.backbone, "final_logits_bias", None)):
        if bias is not None:
            bias.zero_()
    task = sp.Task("{text}", ["red", "green", "blue"])
    model.add_task(
        "other", sp.Task("{text}", ["red", "no"]), sp.PrefixTuning(2, label_vectors=True)
    )
    model.add_task("vectors", task, sp.PrefixTuning(2, label_vectors=True))
    model.add_task("words", task, sp.PrefixTuning(2))
    losses = model(model.collate(rows * 3, [name for name in model.tasks for _ in rows])).losses
    close(losses[5:10], losses[10:])
    losses[5:10].sum().backward()
    [delta] = model.encoder("vectors").labels.parameters()
    assert delta.grad.abs().sum(1).min() > 0


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_a_second_sentence_has_token_type_1(family):
    model = loaded(family)
    first = Example(tuple(range(10, 18)), answers=((20,), (21, 22)), labels=(0, 1), gold=1)
    examples = [
        replace(first, mask_index=2),
        replace(first, mask_index=2, second_segment_start=4),
        replace(first, mask_index=6, second_segment_start=4),
    ]
    padded = engine.PaddedRunner(model.backbone, "masked")
    for runner, name in [(model.runner, "mood/prefix"), (padded, "mood/hard")]:
        plain = Plain(model, name)
        rows = [engine.ModelInput(plain.prompt, example) for example in examples]
        expected = torch.stack([plain.loss([example]) for example in examples])
        assert abs(expected[0] - expected[1]) > 1e-3
        close(engine.losses(rows, engine.scores(runner, rows)), expected)


def one_row_of_each_task(family):
    model = loaded(family)
    names = list(model.tasks)
    return inputs_for(model, [rows_for(family)[n % 5] for n in range(len(names))], names)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "t5", "bart", "roberta"])
def test_a_step_reads_nothing_back_from_the_device(family, monkeypatch):
    runner, rows = loaded(family).runner, one_row_of_each_task(family)
    called = set()

    class Watch(TorchDispatchMode):
        """Sees the operators of the backward pass too."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            called.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    for cpu_only in (folding, attention_choice):
        monkeypatch.setattr(cpu_only, "pays", lambda *_: False)
    # On a CPU, these reach no operator.
    for method in ("tolist", "numpy", "cpu"):
        monkeypatch.setattr(torch.Tensor, method, lambda *_: pytest.fail("read back"))
    with Watch():
        torch.autograd.grad(mean_loss(runner, rows), list(loaded(family).prompts.parameters()))
    assert "_scaled_dot_product_flash_attention_for_cpu_backward" in called
    assert not called & {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}


def loss_and_saved_tensors(runner, rows, **options):
    """The loss, and what is kept for its backward pass."""
    saved = []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        return mean_loss(runner, rows, **options), saved


@pytest.mark.parametrize("family", ["gpt2", "mistral", "t5", "bart", "albert"])
def test_gradient_checkpointing_recomputes_the_same_gradient(family):
    model = loaded(family)
    expected, all_saved = loss_and_saved_tensors(model.runner, one_row_of_each_task(family))
    loss, saved = loss_and_saved_tensors(
        model.runner, one_row_of_each_task(family), checkpoint=True
    )
    assert len(saved) < len(all_saved)
    assert_same_gradients(loss, expected, list(model.prompts.parameters()))


def test_a_step_keeps_a_bounded_number_of_log_probabilities(monkeypatch):
    model = loaded("gpt2")
    vocabulary = model.backbone.config.vocab_size
    monkeypatch.setattr(engine.ModelRunner, "max_batch_tokens", 32)  # Chunks of 4 states.
    monkeypatch.setattr(word_scores, "MAX_KEPT_LOGITS", 8 * vocabulary)
    data = [{"text": text, "target": tiny.TEXTS[3]} for text in tiny.TEXTS]
    rows = inputs_for(model, data, ["echo/prompt"] * 5)

    loss, saved = loss_and_saved_tensors(model.runner, rows)
    assert sum(len(t) for t in saved if t.requires_grad and t.shape[1:] == (vocabulary,)) == 8
    expected = Plain(model, "echo/prompt").loss([row.example for row in rows])
    close(loss, expected)
    assert_same_gradients(loss, expected, list(model.encoder("echo/prompt").parameters()))
