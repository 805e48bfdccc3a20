"""Tuning a backbone, and instruction tuning."""

from collections import Counter

import pytest
import tiny
import torch
import transformers
from accelerate import Accelerator
from mixed import close, rows_for

import softprompt as sp
from softprompt import SoftpromptError, engine, recipes
from softprompt.training.full_tuning import trainable_copy

TASK = sp.Task("{text} it was", {"up": "good", "down": "bad"})


@pytest.mark.parametrize("family", ["t5", "gemma2"])
def test_the_copy_that_is_tuned_has_the_packed_loss(family):
    model = tiny.model(family)
    model.add_task("mood", tiny.MOOD)
    model.add_task("echo", tiny.ECHO)
    batch = model.collate(rows_for(family) * 2, ["mood"] * 5 + ["echo"] * 5)
    padded = engine.PaddedRunner(trainable_copy(model.backbone), model.kind)
    rows = [engine.ModelInput(sp.Prompt(), example) for example in batch.examples]
    close(engine.losses(rows, engine.scores(padded, rows)), model(batch).losses)


@pytest.mark.parametrize("family", tiny.KINDS)
def test_a_tuned_backbone_learns_and_is_an_ordinary_folder(family, tmp_path):
    model, rows = tiny.model(family), tiny.moods()
    model.add_task("mood", TASK)
    before = model.predict_proba(rows)
    options = {"steps": 40, "learning_rate": 0.01, "output": tmp_path / "new", "progress": False}
    tuned = recipes.tune_backbone(model, "mood", rows, rows, **options)
    assert tuned.evaluate(rows)["accuracy"] == 1 > model.evaluate(rows)["accuracy"]
    assert model.predict_proba(rows) == before
    assert not any(weight.requires_grad for weight in tuned.parameters())

    tuned.save_task("mood", tmp_path / "mood.safetensors")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "new").model_type == family
    again = sp.PromptModel.from_pretrained(tuned.prompt_file("mood").backbone.name)
    again.load_task(tmp_path / "mood.safetensors")
    assert again.predict(rows) == tuned.predict(rows)
    with pytest.raises(SoftpromptError, match="already exists"):
        recipes.tune_backbone(model, "mood", rows, **options)


def test_the_slightest_tuning_makes_another_backbone(tmp_path):
    model = tiny.model("gpt2")
    model.add_task("mood", TASK)
    recipes.tune_backbone(
        model, "mood", tiny.moods(), steps=1, learning_rate=1e-7, output=tmp_path / "new"
    )
    tuned = sp.PromptModel.from_pretrained(tmp_path / "new", "bfloat16")
    tuned.add_task("own", TASK)
    for target, file in [(tuned, model.prompt_file("mood")), (model, tuned.prompt_file("own"))]:
        with pytest.raises(SoftpromptError, match=r"tuned.*other weights"):
            target.load_task(file, "other")


@pytest.mark.filterwarnings("ignore::FutureWarning")  # Checkpointing has a newer name too.
def test_the_best_weights_are_kept_and_accumulating_changes_nothing():
    model, rows = tiny.model("llama"), tiny.moods()
    model.add_task("mood", TASK)
    flipped = [{**row, "label": "up" if row["label"] == "down" else "down"} for row in rows]

    def loss(validation=None, **options):
        options |= {"steps": 10, "learning_rate": 0.003, "progress": False}
        tuned = recipes.tune_backbone(model, "mood", rows, validation, **options)
        return tuned(tuned.collate(rows)).loss

    last = loss()
    assert loss(flipped, metrics="loss") > last
    thrifty = loss(gradient_accumulation_steps=2, gradient_checkpointing=True)
    torch.testing.assert_close(thrifty, last, atol=1e-3, rtol=0)


def test_tuning_keeps_the_start_if_no_step_is_better_and_leaves_accelerate_alone():
    model, rows = tiny.model("gpt2"), tiny.moods()
    model.add_task("mood", TASK)
    accelerator = Accelerator(cpu=True)
    values = iter([1, 0, 0])
    options = {"steps": 2, "learning_rate": 0.01, "bf16": True, "metrics": lambda *_: next(values)}
    tuned = recipes.tune_backbone(model, "mood", rows, rows, progress=False, **options)
    torch.testing.assert_close(tuned.backbone.state_dict(), model.backbone.state_dict())
    assert accelerator.mixed_precision == Accelerator(cpu=True).mixed_precision == "no"


def source(name, size, cluster="any"):
    ways = [TASK, sp.Task("say something {label}:", target="text")]
    rows = [{"text": f"{name} {n}", "label": "up"} for n in range(size)]
    return recipes.Source(name, cluster, ways, rows)


def test_a_mixture_has_two_caps_and_lists_options():
    rows = recipes.mixture([source("few", 10), source("many", 500)], 2000, most=100, cap=30)
    assert Counter(row["source"] for row in rows)["few"] == pytest.approx(500, abs=60)
    reversed_ = {row["target"] for row in rows if row["input"] == "say something up:"}
    assert 90 < sum(text.startswith("many") for text in reversed_) <= 100
    asked = {"input": "few 3 it was\nOPTIONS:\n- good\n- bad\nANSWER:", "target": "good"}
    assert {**asked, "source": "few"} in rows


def test_a_held_out_task_reads_as_the_mixtures_rows_do():
    model, row = tiny.model("gpt2"), {"text": "a {cat}", "a": "yes", "b": "no", "label": "b"}
    task = sp.Task("{text}?", choices=["a", "b"], instruction="answer")
    [lesson] = recipes.mixture([recipes.Source("one", "any", [task], [row])], 1)
    model.add_task("mixed", recipes.INSTRUCTED)
    model.add_task("own", recipes.with_options(task))
    mixed, own = model.inputs([lesson, row], ["mixed", "own"])
    assert mixed.example.tokens == own.example.tokens and lesson["target"] == "no"


def test_listed_choices_are_scored_by_their_whole_probability():
    model, row = tiny.model("gpt2"), {"text": "a cat", "a": "good", "b": "the cat sat on the mat"}
    listed = recipes.with_options(sp.Task("{text}?", choices=["a", "b"]))
    model.add_task("listed", listed)
    model.add_task("summed", sp.Task(listed.template, choices=["a", "b"], normalize=False))
    model.add_task("averaged", sp.Task(listed.template, choices=["a", "b"]))
    probs = {name: model.predict_proba([row], name)[0]["good"] for name in model.tasks}
    assert probs["listed"] == probs["summed"] > probs["averaged"] + 0.1


def test_related_clusters_are_held_out_together():
    sources = [source(name, 1, name) for name in ("entailment", "paraphrase", "sentiment")]
    assert recipes.hold_out(sources, "entailment") == (sources[2:], sources[:1])
    with pytest.raises(SoftpromptError, match="only in 'entailment'"):
        recipes.hold_out(sources, "logic")
