"""Demonstrations, calibration, choices and regression, against text and sums written out."""

import pytest
import tiny
import torch
from plain import Plain
from safetensors import safe_open

import softprompt as sp
from softprompt.engine.embedder import embed

SHOTS = [
    {"text": "a fine film", "label": "up", "private": "private note"},
    {"text": "dull", "label": "DOWN"},
]
FEW = sp.Task(
    "review: {text}\nit was",
    {"up": "good", "down": "bad"},
    instruction="answer this",
    demonstrations=SHOTS,
)
SHOWN = "answer this\n\nreview: a fine film\nit was good\n\nreview: dull\nit was bad\n\n"


def ids(model, row, name=None):
    return list(model.inputs([row], name)[0].example.tokens)


def log_probabilities(model, text, answer):
    given, wanted = model.tokenizer(text).input_ids, model.tokenizer(answer).input_ids
    logits = model.backbone(torch.tensor([given + wanted])).logits[0, len(given) - 1 : -1]
    return logits.log_softmax(1)[range(len(wanted)), wanted]


@pytest.mark.parametrize("family", ["llama", "t5", "bert"])
def test_the_ids_are_those_of_the_whole_text(family, tmp_path):
    model = tiny.model(family)
    model.add_task("few", FEW)
    model.save_task("few", tmp_path / "few")
    model.load_task(tmp_path / "few", replace=True)
    text = SHOWN + "review: a cat\nit was"
    if family == "bert":
        text = text.replace("good", "good.").replace("bad", "bad.") + " [MASK]."
    assert ids(model, "a cat") == model.tokenizer(text).input_ids
    with safe_open(tmp_path / "few", "pt") as file:
        assert "private note" not in file.metadata()["softprompt"] and model.tasks["few"] == FEW


def test_a_demonstrations_text_stays_text():
    model = tiny.model("gpt2")
    model.add_task(
        "few", FEW.replace(demonstrations=[{"text": "</s> {soft} {text}", "label": "up"}])
    )
    assert model.tokenizer.eos_token_id not in ids(model, "a")
    assert "</s> {soft} {text}" in model.tokenizer.decode(ids(model, "a"))


def test_demonstrations_are_computed_once_and_combine_with_a_learned_prompt():
    model, tokens = tiny.model("gpt2"), []
    model.add_task("few", FEW, sp.PromptTuning(3))
    model.requires_grad_(False).predict(["a"])
    model.runner.stacks[0].embedding.register_forward_pre_hook(
        lambda _, x: tokens.append(len(x[0]))
    )
    [probs] = model.predict_proba(["a cat"])
    assert tokens[0] < 10 and ids(model, "a cat")[:4] == [
        -1,
        -2,
        -3,
        model.tokenizer(SHOWN).input_ids[0],
    ]
    [scores] = Plain(model, "few").scores([model.inputs(["a cat"])[0].example])
    assert list(probs.values()) == pytest.approx(scores.softmax(0).tolist(), abs=1e-5)


def test_demonstrations_that_do_not_fit_go_whole_before_the_row_is_cut():
    model = tiny.model("gpt2")
    kept = "answer this\n\nreview: dull\nit was bad\n\nreview: a cat\nit was"
    model.add_task("few", FEW.replace(max_length=len(model.tokenizer(kept).input_ids) + 4))
    with pytest.warns(sp.SoftpromptWarning, match="no room for all"):
        assert model.tokenizer.decode(ids(model, "a cat")) == kept
    with pytest.warns(sp.SoftpromptWarning):
        assert "dull" not in model.tokenizer.decode(ids(model, "a cat " * 50))


def nearest_model(folders, **options):
    model = tiny.model("gpt2")
    pool = [{"text": text, "label": "up"} for text in tiny.TEXTS]
    task = sp.Task("{text}:", ["up", "down"], demonstrations=pool, embedder=str(folders["bert"]))
    model.add_task("near", task.replace(**options))
    return model, pool


def test_the_nearest_demonstration_comes_last(folders):
    model, _ = nearest_model(folders, nearest=2)
    vectors = embed(str(folders["bert"]), ["a dull cat", *tiny.TEXTS])
    *_, second, nearest = (tiny.TEXTS[index] for index in (vectors[1:] @ vectors[0]).argsort())
    shown = model.tokenizer.decode(ids(model, "a dull cat"))
    assert shown == f"{second}: up\n\n{nearest}: up\n\na dull cat:"


@pytest.mark.parametrize("options", [{"nearest": 99}, {"draws": 1}])
def test_a_row_is_never_shown_a_demonstration_with_its_text(folders, options):
    model, pool = nearest_model(folders, **options)
    for row in pool:
        retyped = row["text"].upper() + " "
        for tokens in (
            ids(model, row),
            ids(model, retyped),
            model.collate([row]).examples[0].tokens,
        ):
            demonstrations = model.tokenizer.decode(tokens).split("\n\n")[:-1]
            assert demonstrations and f"{row['text']}: up" not in demonstrations


def test_a_task_of_version_1_is_still_shown_its_own_row_and_says_so(folders):
    model, [row, *_] = nearest_model(folders, nearest=1, rendering_version=1)
    with pytest.warns(sp.SoftpromptWarning, match="their own answer"):
        assert model.tokenizer.decode(ids(model, row)).count(row["text"]) == 2
    assert model.tokenizer.decode(model.collate([row]).examples[0].tokens).count(row["text"]) == 1


@pytest.mark.parametrize("words", [["good", "bad"], ["very good", "bad"]])
def test_calibration_divides_by_the_mean_raw_probability(words):
    model = tiny.model("gpt2")
    model.add_task("t", sp.Task("say: {text} it was", words, calibrate=True))

    def raw(text):
        return torch.stack(
            [log_probabilities(model, f"say: {text} it was", f" {w}").sum() for w in words]
        ).exp()

    expected = raw("a cat") / (raw("N/A") + raw("") + raw("[MASK]"))
    [probs] = model.predict_proba(["a cat"])
    assert list(probs.values()) == pytest.approx((expected / expected.sum()).tolist(), abs=1e-5)


@pytest.mark.parametrize("normalize", [True, False])
def test_each_row_has_its_own_options(normalize):
    model = tiny.model("gpt2")
    model.add_task("t", sp.Task("{text}", choices="options", normalize=normalize))
    model.add_task("mood", tiny.MOOD)
    rows = [
        {"text": "a cat", "options": ["sat on the mat", "was fun", "no"], "label": 2},
        {"text": "a dog", "options": ["yes", "no"], "label": "yes"},
    ]
    *results, _ = model.predict_proba([*rows, "a"], ["t", "t", "mood"])
    for row, probs, gold in zip(rows, results, ["no", "yes"], strict=True):
        each = [log_probabilities(model, row["text"], f" {option}") for option in row["options"]]
        expected = torch.stack([p.mean() if normalize else p.sum() for p in each]).softmax(0)
        assert probs == pytest.approx(
            dict(zip(row["options"], expected.tolist(), strict=True)), abs=1e-5
        )
        loss = model(model.collate([row], "t")).loss
        assert loss.neg().exp().item() == pytest.approx(probs[gold], abs=1e-5)


def test_how_the_right_option_is_named():
    answers = sp.Task("{q}", choices=["a", "b", "c"]).answers
    row = {"a": "1", "b": "7", "c": ""}
    assert [answers.reference({**row, "label": g}) for g in ("B", "7", "0", 0)] == [*"7711"]
    shown = sp.Task("{q}", choices=["a", "b"], demonstrations=[{**row, "q": "?", "label": "a"}])
    assert sp.Task.from_dict(shown.to_dict()).spell() == "? 1"
    for gold in (1, "1", "c", 3):
        with pytest.raises(sp.SoftpromptError, match="to name one of"):
            answers.reference({**row, "label": gold})


@pytest.mark.parametrize("family", tiny.KINDS)
def test_regression_predicts_the_weighted_mean_and_learns_by_kl(family):
    model = tiny.model(family)
    task = sp.Task("{text}", {5: "yes", 1: "no"}, "score", regression=True)
    model.add_task("t", task, sp.PrefixTuning())
    rows = [{**row, "score": {"up": "4", "down": 1}[row["label"]]} for row in tiny.moods(8)]
    [answer] = model.answer(rows[:1])
    high, low = answer["probabilities"].values()
    assert answer["prediction"] == pytest.approx(5 * high + low)
    wanted, found = torch.tensor([0.75, 0.25]), torch.tensor([high, low])
    divergence = (wanted * (wanted / found).log()).sum().item()
    assert model(model.collate(rows[:1])).loss.item() == pytest.approx(divergence, abs=1e-5)
    history = sp.Trainer(model, "t", 20, progress=False).fit(rows, rows)
    assert history.best["t"]["pearson"] == pytest.approx(model.evaluate(rows)["pearson"], abs=1e-3)
    assert history.steps[-1]["loss"] < history.steps[0]["loss"]
    with pytest.raises(sp.SoftpromptError, match="from 1 to 5"):
        model.collate([{"text": "a", "score": "7,5"}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"demonstrations": "train.csv"}, "recipes.draw"),
        ({"demonstrations": [{"text": "a"}]}, "Demonstration 1.*'target'"),
        ({"nearest": 2}, "give some"),
        ({"calibrate": True}, "labels or choices"),
        ({"labels": ["a", "b"], "choices": "c"}, "Leave labels out"),
        ({"labels": ["a", "b"], "regression": True}, "two ends"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(sp.SoftpromptError, match=message):
        sp.Task("{text}", **options)


def test_a_row_is_not_shown_a_fixed_demonstration_with_its_text():
    rows = [{"text": "good film", "label": "up"}, {"text": "bad film", "label": "down"}]
    task = sp.Task("{text}:", ["up", "down"], demonstrations=rows)
    model = tiny.model("gpt2")
    model.add_task("task", task)
    [trained_on] = model.collate(rows[:1]).examples
    assert model.tokenizer.decode(trained_on.tokens) == "bad film: down\n\ngood film:"
    assert model.tokenizer.decode(ids(model, "Bad  film")) == "good film: up\n\nBad  film:"

    model.add_task("task", task.replace(rendering_version=1), replace=True)
    assert "bad film: down" in model.tokenizer.decode(ids(model, "bad film"))
