"""Prompts made from other prompts: transfer, ensembles and distillation."""

from collections import Counter
from unittest.mock import Mock

import pytest
import tiny
import torch

import softprompt as sp
from softprompt import SoftpromptError, recipes

TASK = sp.Task("{text} it was", {"up": "good", "down": "bad", "flat": "fine"})
TEXTS = [row["text"] for row in tiny.moods()] + tiny.TEXTS


def voters(family, task=TASK):
    model = tiny.model(family)
    for seed in range(3):
        model.add_task(str(seed), task, sp.PrefixTuning(3, init=sp.init.vocabulary, seed=seed))
    for _ in range(9):
        tiny.jiggle(model)
    return model, list(model.tasks)


@pytest.mark.parametrize("family", tiny.KINDS)
def test_an_ensemble_votes_in_one_pass_and_is_saved_as_one_task(family, tmp_path, monkeypatch):
    model, names = voters(family)
    votes = list(zip(*(model.predict(TEXTS, name) for name in names), strict=True))
    assert any(len(set(row_votes)) > 1 for row_votes in votes)
    model.save_task("2", tmp_path / "2.safetensors")
    recipes.ensemble(model, "all", [*names[:2], tmp_path / "2.safetensors"])
    model.save_task("all", tmp_path / "all.safetensors")
    model.load_task(tmp_path / "all.safetensors", replace=True)

    forward = Mock(wraps=model.runner.forward)
    monkeypatch.setattr(model.runner, "forward", forward)
    for answer, row_votes in zip(model.answer(TEXTS, "all"), votes, strict=True):
        assert row_votes.count(answer["prediction"]) == max(Counter(row_votes).values())
        assert sum(answer["probabilities"].values()) == pytest.approx(1)
    assert forward.call_count == 1


def test_an_ensemble_of_regressions_gives_their_mean():
    model, names = voters("bert", sp.Task("{text}", {0: "no", 5: "yes"}, regression=True))
    recipes.ensemble(model, "all", names)
    *alone, together = model.predict(["a cat"] * 4, [*names, "all"])
    assert together == pytest.approx(sum(alone) / 3)


def test_what_an_ensemble_cannot_be_or_do(tmp_path):
    model, names = voters("gpt2")
    recipes.ensemble(model, "all", names)
    model.add_task("short", TASK, sp.PrefixTuning(2))
    model.add_task("embedded", TASK, sp.PromptTuning(3))
    for call, message in [
        (lambda: sp.Trainer(model, "all"), "ensemble"),
        (lambda: model.generate(["a"], "all"), "ensemble"),
        (lambda: model.inputs(["a"], "all"), "ensemble"),
        (lambda: model.export_task("all", tmp_path), "ensemble"),
        (lambda: recipes.start_from(model, "all"), "ensemble"),
        (lambda: recipes.ensemble(model, "new", ["0", "short"]), "differs"),
        (lambda: recipes.ensemble(model, "new", ["0", "embedded"]), "differs"),
        (lambda: recipes.ensemble(model, "new", "0"), "a list of 2"),
    ]:
        with pytest.raises(SoftpromptError, match=message):
            call()


def test_a_transferred_prompt_starts_as_a_copy_without_the_old_labels():
    model = tiny.model("t5")
    model.add_task("old", TASK, sp.PrefixTuning(3, label_vectors=True))
    model.add_task("new", tiny.ECHO, recipes.start_from(model, "old"))
    old, new = (model.prompt_file(name).tensors for name in ("old", "new"))
    assert new.keys() == old.keys() - {"label_vectors"}
    assert all((new[name] == old[name]).all() for name in new)
    sp.Trainer(model, "new", 2, progress=False).fit(tiny.moods())
    assert (model.prompt_file("old").tensors["prefix.cross"] == old["prefix.cross"]).all()
    assert (model.prompt_file("new").tensors["prefix.cross"] != old["prefix.cross"]).any()


def test_a_transferred_prompt_keeps_the_vectors_of_shared_labels():
    model = tiny.model("bert")
    model.add_task("old", TASK, sp.PrefixTuning(3, label_vectors=True))
    tiny.jiggle(model)
    model.add_task("same", TASK, recipes.start_from(model, "old"))
    assert model.predict_proba(TEXTS, "same") == model.predict_proba(TEXTS, "old")

    overlapping = TASK.replace(labels={"flat": "fine", "unsure": "maybe", "up": "good"})
    model.add_task("new", overlapping, recipes.start_from(model, "old"))
    old, new = (model.prompt_file(name).tensors["label_vectors"] for name in ("old", "new"))
    assert (new[[0, 2]] == old[[2, 0]]).all()
    assert (new[1] != old[1]).any()


def test_the_most_similar_prompt_of_a_folder(tmp_path):
    model, data = tiny.model("gpt2"), dict.fromkeys(["mood", "echo"], tiny.moods())
    model.add_task("mood", TASK, sp.PrefixTuning())
    model.add_task("echo", tiny.ECHO, sp.PrefixTuning())
    sp.Trainer(model, list(data), 8, output=tmp_path, progress=False).fit(data)
    (tmp_path / "broken.safetensors").write_text("no")
    for name, task in model.tasks.items():
        with pytest.warns(sp.SoftpromptWarning, match="Skipped.*broken"):
            ranked = recipes.most_similar(model, task, tiny.moods(), tmp_path, rows=8)
        assert ranked[0][0].stem == name and len(ranked) == len(model.tasks) == 2


def test_a_row_may_give_probabilities_to_learn():
    model = tiny.model("gpt2")
    model.add_task("mood", TASK)
    wanted, [found] = {"down": 0.25, "up": 0.75}, model.predict_proba(["a cat"])
    loss = model(model.collate([{"text": "a cat", "label": wanted}])).loss
    expected = sum(p * torch.tensor(p / found[label]).log() for label, p in wanted.items())
    torch.testing.assert_close(loss, expected)
    for bad in ({"up": 0.5}, {"left": 1}, {"up": "1"}, {"up": 2, "down": -1}):
        with pytest.raises(SoftpromptError, match="sum to 1"):
            model.collate([{"text": "a", "label": bad}])


@pytest.mark.parametrize("task", [TASK, tiny.ECHO.replace(generation={"max_new_tokens": 3})])
def test_a_student_comes_closer_to_its_teacher(task):
    model = tiny.model("llama")
    model.add_task("long", recipes.draw(task.replace(instruction="answer"), tiny.moods(), 4))
    options = {"steps": 30, "validate_every": 2, "patience": None, "progress": False}
    history = recipes.distil(model, "long", "short", TEXTS, TEXTS, **options)
    assert model.tasks["short"] == task and model.encoder("short").length == 10
    assert history.best["short"]["loss"] < 0.8 * history.validations[0]["loss"]


@pytest.mark.filterwarnings("ignore:.*for every row")
def test_a_student_is_not_shown_the_system_message():
    model = tiny.model("llama")
    short = TASK.replace(chat=True)
    model.add_task("long", short.replace(system="the review is good or bad " * 4))
    recipes.distil(model, "long", "short", TEXTS, steps=1, progress=False)
    model.add_task("plain", short)
    student, plain = model.inputs(["a cat", "a cat"], ["short", "plain"])
    assert student.example.tokens == plain.example.tokens


def test_a_failed_distillation_keeps_the_task_that_it_would_replace():
    model, earlier = tiny.model("gpt2"), sp.PromptTuning(2)
    model.add_task("long", TASK)
    model.add_task("short", TASK, earlier)
    with pytest.raises(SoftpromptError, match="no rows"):
        recipes.distil(model, "long", "short", [], replace=True)
    assert model.encoder("short") is earlier
