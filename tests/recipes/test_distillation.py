"""A student's start, what it learns from, and the report on its agreement."""

import copy
import math
from statistics import fmean

import pytest
import tiny
import torch

import softprompt as sp
from softprompt import SoftpromptError, recipes
from softprompt.tasks.token_probs import TOKEN_PROBS_COLUMN

pytestmark = pytest.mark.filterwarnings("ignore:.*for every row")
WORDS = tiny.WORDS.split()
LABELS = sp.Task("{text} it was", {"up": "good", "down": "bad", "flat": "fine"})
WRITING = tiny.ECHO.replace(generation={"max_new_tokens": 3})
TEXTS = [f"{first} {second}" for first in WORDS[:11] for second in WORDS[11:21]]
BRIEFLY = {"steps": 1, "batch_size": 4, "progress": False}


def with_teacher(family, task=LABELS):
    model = tiny.sentence_encoder() if family == "sentence" else tiny.model(family)
    model.add_task("long", recipes.draw(task.replace(instruction="the answer"), tiny.moods(), 4))
    return model


@pytest.fixture
def fitted_rows(monkeypatch):
    """The rows that the trainer is given."""
    rows, fit = [], sp.Trainer.fit

    def recording_fit(trainer, train, validation=None):
        rows.extend(train)
        return fit(trainer, train, validation)

    monkeypatch.setattr(sp.Trainer, "fit", recording_fit)
    return rows


@pytest.mark.parametrize("family", ["gpt2", "t5", "bert", "sentence", "lfm2", "mamba"])
def test_the_report_on_labels_is_what_predictions_give(family):
    model = with_teacher(family)
    result = recipes.distil(model, "long", "short", TEXTS[:8], TEXTS[8:20], **BRIEFLY)
    assert list(model.tasks) == ["long", "short"] and len(result.steps) == 1
    model.add_task("bare", LABELS)
    report = result.agreement
    teacher = model.predict_proba(TEXTS[8:20], "long")
    for name, found in (("short", report.student), ("bare", report.no_prompt)):
        pairs = list(zip(teacher, model.predict_proba(TEXTS[8:20], name), strict=True))
        assert found.agreement == fmean(max(p, key=p.get) == max(q, key=q.get) for p, q in pairs)
        divergences = [sum(p[k] * math.log(p[k] / q[k]) for k in p) for p, q in pairs]
        assert found.kl == pytest.approx(fmean(divergences), abs=1e-5)
    assert report.no_prompt.tokens == 0 < report.cut_prompt.tokens <= report.student.tokens == 10
    assert report.gap_closed == 1 - report.student.kl / report.no_prompt.kl
    assert report == recipes.agreement(model, "long", "short", TEXTS[8:20])


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_teacher_that_writes_is_learned_and_compared_token_by_token(family, fitted_rows):
    model = with_teacher(family, WRITING)
    result = recipes.distil(model, "long", "short", TEXTS[:8], TEXTS[:8], **BRIEFLY)
    teacher, student = (
        torch.cat(model.token_log_probs(model.collate(fitted_rows, name)))
        for name in ("long", "short")
    )
    best_tokens = [i for row in fitted_rows for i in row[TOKEN_PROBS_COLUMN].token_ids[:, 0]]
    assert best_tokens == teacher.argmax(1).tolist()
    found = result.agreement.student
    divergence = (teacher.exp() * (teacher - student)).sum(1).mean()
    assert found.kl == pytest.approx(divergence.item(), abs=1e-4)
    assert found.agreement == pytest.approx(fmean(teacher.argmax(1) == student.argmax(1)))


def test_a_compacted_start_is_closer_than_the_usual_one_and_is_an_ordinary_prefix(tmp_path):
    model = with_teacher("llama", WRITING)
    arguments = TEXTS[:40], TEXTS[40:60]
    compacted = recipes.distil(model, "long", "short", *arguments, length=12, **BRIEFLY)
    usual = recipes.distil(
        model, "long", "usual", *arguments, encoder=sp.PrefixTuning(12), **BRIEFLY
    )
    assert compacted.untrained["short"]["loss"] < usual.untrained["usual"]["loss"] / 2

    model.save_task("short", tmp_path / "short.safetensors")
    model.export_task("short", tmp_path / "peft")
    model.load_task(tmp_path / "short.safetensors", "saved")
    model.load_task(tmp_path / "peft", "exported", WRITING, same_backbone=True)
    for name in ("saved", "exported"):
        torch.testing.assert_close(model.logits(TEXTS[:3], name), model.logits(TEXTS[:3], "short"))


def test_held_out_inputs_and_their_copies_are_not_trained_on(fitted_rows):
    model = with_teacher("gpt2")
    assert recipes.distil(model, "long", "short", TEXTS * 2, **BRIEFLY).agreement.num_rows == 11
    assert len(fitted_rows) == 2 * len({row["text"] for row in fitted_rows}) == 2 * 88
    assert recipes.distil(model, "long", "few", TEXTS[:20], **BRIEFLY).agreement is None


def test_the_default_length_is_a_tenth_of_the_teachers(capsys):
    model = tiny.model("gpt2")
    model.add_task("long", LABELS.replace(instruction=" good" * 125))
    report = recipes.distil(model, "long", "short", TEXTS[:4], TEXTS[:4], steps=1).agreement
    assert report.teacher_tokens == 127 and report.student.tokens == report.cut_prompt.tokens == 12
    assert str(report) in capsys.readouterr().err


def test_a_chat_templates_own_system_message_does_not_take_the_teachers_place():
    backbone, tokenizer = tiny.backbone("llama")
    tokenizer = copy.deepcopy(tokenizer)
    default = "{% if messages[0].role != 'system' %}<|turn|>system\nthe cat sat<|end|>\n{% endif %}"
    tokenizer.chat_template = default + tiny.CHAT
    model = sp.PromptModel(backbone, tokenizer)
    model.add_task("long", LABELS.replace(chat=True, system="the review is good or bad " * 4))
    recipes.distil(model, "long", "short", TEXTS[:4], **BRIEFLY)
    [student] = model.inputs(["a dog"], "short")
    text = tokenizer.decode(student.example.tokens)
    assert "cat" not in text and "review" not in text


@pytest.mark.parametrize(
    "task",
    [
        LABELS.replace(calibrate=True, threshold=0.4),
        sp.Task("{text}", {0: "no", 5: "yes"}, regression=True),
        LABELS.replace(multi_label=True),
    ],
)
def test_a_teacher_agrees_with_itself(task):
    model = tiny.model("gpt2")
    model.add_task("long", task.replace(instruction="the review is good or bad " * 4))
    result = recipes.distil(model, "long", "short", TEXTS[:8], TEXTS[8:12], **BRIEFLY)
    assert result.agreement.no_prompt.kl > 0
    itself = recipes.agreement(model, "long", "long", TEXTS[:8]).student
    assert (itself.agreement, itself.kl) == (1, pytest.approx(0))


def test_bad_options_are_refused_and_add_no_task():
    model = with_teacher("gpt2")
    for options, message in [
        ({"length": 0}, "length"),
        ({"length": 4, "encoder": sp.PromptTuning(4)}, "not both"),
        ({"length": 500}, "room|positions"),
        ({"validation": []}, "no rows"),
    ]:
        with pytest.raises(SoftpromptError, match=message):
            recipes.distil(model, "long", "short", TEXTS[:4], **options, **BRIEFLY)
        assert list(model.tasks) == ["long"]
