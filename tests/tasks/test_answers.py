"""An answer's text on its way from a row to the model, and back."""

import datasets
import numpy as np
import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import softprompt as sp
from softprompt.tasks import ModelSpec, Renderer, TruncationStats, Vocabulary
from softprompt.tasks import task as task_module

CODE = "    y = x\n    y"


def merging_tokenizer(style):
    """One whose tokens span several spaces and, for "bytes", a newline with the indent after it."""
    if style == "bytes":
        space, pieces = "Ġ", sorted(pre_tokenizers.ByteLevel.alphabet())
        merges = [("Ċ", "Ġ"), ("Ġ", "Ġ")]
        steps = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        space, pieces = "▁", [*"▁\nafxy=:"]
        merges = [("▁", "▁")]
        options = {"prepend_scheme": "first", "split": False}
        steps = pre_tokenizers.Metaspace(**options), decoders.Metaspace(**options)
    pieces = ["</s>", *pieces, "ĊĠ", space * 2]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer, core.decoder = steps
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(("head", "space"), [("f:\n", ""), ("f:", " ")])
@pytest.mark.parametrize("answer", [CODE, "y"])
def test_an_indent_is_taught_and_read_back(style, head, space, answer):
    vocabulary = Vocabulary(merging_tokenizer(style))
    renderer = Renderer(sp.Task("{head}"), vocabulary, ModelSpec("decoder", 99, (), ()))
    row = {"head": head, "target": answer + "\n"}
    [[example]] = renderer.training_examples([row], ["Row 1"], TruncationStats())
    [tokens] = example.answers
    assert vocabulary.decode(example.tokens + tokens) == head + space + answer
    assert renderer.clean_answer(vocabulary.decode(tokens), tokens, example) == answer
    assert renderer.task.answers.reference(row) == [answer]


@pytest.mark.parametrize(
    ("cell", "reference"),
    [(" yes ", "yes"), ("\r\n\n  a\n b\n", "  a\n b"), ("\ta", "\ta"), (" \xa0a", "a")],
)
def test_only_an_indent_is_kept_of_the_space_around_an_answer(cell, reference):
    task, row = sp.Task("{text}"), {"text": "a", "target": cell}
    assert task.answers.reference(row) == [reference]
    assert task.replace(rendering_version=1).answers.reference(row) == [cell.strip()]


def test_a_task_of_format_1_stays_so_when_changed_and_saved_again():
    task = sp.Task.from_dict({"template": "{text}", "labels": [], "chat": True}, format_version=1)
    saved = task.replace(instruction="go").to_dict()
    assert sp.Task.from_dict(saved, format_version=2).rendering_version == 1
    assert "chat_date" not in saved


def test_the_user_is_told_of_line_breaks_that_the_model_cannot_write():
    model = tiny.model("t5")
    model.add_task("t", tiny.ECHO)
    with pytest.warns(sp.SoftpromptWarning, match="1 answers have line breaks"):
        model.collate([{"text": "a", "target": "red\nblue"}, {"text": "a", "target": "red\n"}])


def test_label_words_that_the_model_cannot_spell():
    model = tiny.model("t5")
    unknown = sp.Task("{text}", ["好", "bad"])
    with pytest.raises(sp.SoftpromptError, match="can't spell the label word '好'"):
        model.add_task("t", unknown)
    for task in (unknown.replace(rendering_version=1), sp.Task("{text}", ["<5", "bad"])):
        with pytest.warns(sp.SoftpromptWarning, match="label words .* became <unk>"):
            model.add_task("t", task, replace=True)
    model.add_task("t", unknown, sp.PrefixTuning(label_vectors=True), replace=True)
    model.add_task("t", sp.Task("{text}", choices="options"), replace=True)
    with pytest.warns(sp.SoftpromptWarning, match="became <unk>"):
        model.predict([{"text": "a", "options": ["好", "bad"]}])


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, np.int64])
def test_tensors_and_numpy_values_are_the_numbers_that_they_hold(wrap):
    row = {"text": wrap(7), "label": wrap(1), "options": wrap([5, 6])}
    labels = sp.Task("{text}", wrap([0, 1]), demonstrations=[row])
    assert labels.verbalizer == {0: ("0",), 1: ("1",)}
    assert labels.spell() == "7 1"
    assert sp.Task("{text}", choices="options").answers.reference(row) == "6"
    assert labels.answers.target_probs({"label": {0: wrap(0), 1: wrap(1)}}) == (0, 1)
    assert labels.fields({"text": np.float32(0.1)}) == {"text": "0.1"}


def test_a_dataset_in_torch_format_scores_as_the_plain_one():
    model = tiny.model("gpt2")
    model.add_task("t", sp.Task("{text}", {0: "no", 1: "yes"}))
    data = datasets.Dataset.from_dict({"text": ["good", "bad"], "label": [1, 0]})
    assert model.evaluate(data.with_format("torch")) == model.evaluate(data)


def test_a_task_too_large_to_save_is_refused_when_it_is_made(monkeypatch):
    monkeypatch.setattr(task_module, "MAX_SAVED_BYTES", 2500)
    tiny.ECHO.replace(demonstrations=[{"text": "д" * 1000, "target": "a"}])
    with pytest.raises(sp.SoftpromptError, match="at most 2,500 bytes"):
        tiny.ECHO.replace(demonstrations=[{"text": "a", "target": '"' * 1000}])


def test_a_row_without_its_options_is_refused_with_no_model():
    task = sp.Task("{text}", choices="options")
    task.check_input(task.sample_row())
    with pytest.raises(sp.SoftpromptError, match="expected the column 'options'"):
        task.check_input({"text": "a"})


def test_only_the_references_column_is_read_as_a_list_that_was_saved_as_text():
    answers = sp.Task("{text}").answers
    assert answers.reference({"references": "['x y', 'z']"}) == ["x y", "z"]
    assert answers.reference({"target": '["x y", "z"]'}) == ['["x y", "z"]']
