import datasets
import evaluate
import pytest
import tiny
import torch
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU

import softprompt as sp
from softprompt.metrics import bleu, choose, measure, rouge


def test_label_metrics():
    task = sp.Task("{text}", [0, 1])
    scores = measure(
        choose(task, ["accuracy", "f1", "matthews", "pearson"]), [0, 1, 1, 1], [0, 0, 1, 1]
    )
    expected = {
        "accuracy": 0.75,
        "f1": (2 / 3 + 4 / 5) / 2,
        "matthews": 3**-0.5,
        "pearson": 3**-0.5,
    }
    assert scores == pytest.approx(expected)


def test_text_metrics_use_every_reference():
    predictions = ["the cat sat on the mat", "A Dog Ran Far Away"]
    references = [["no", "the cat sat on the mat"], ["a dog ran far away"]]
    scores = measure(choose(tiny.ECHO, None), predictions, references)
    assert scores == pytest.approx(
        {"exact_match": 0.5, "bleu": 100, "rouge1": 100, "rouge2": 100, "rougeL": 100}
    )


@pytest.mark.parametrize(
    "text",
    [
        "кот спит на окне",
        "बिल्ली सो रही है",
        "猫在窗边睡觉。",
        "แมวนอนหลับ",
        "Paris",
        "New York",
        "👍",
    ],
)
def test_a_perfect_answer_scores_100_and_an_unrelated_one_0(text):
    for prediction, expected in [(text, 100), ("собака 犬", 0)]:
        scores = [bleu([prediction], [[text]]), *rouge([prediction], [[text]]).values()]
        assert scores == pytest.approx([expected] * 4)


def test_rouge_counts_words_or_characters_as_the_script_needs():
    assert rouge(["кот спит"], [["кот ест рыбу"]])["rouge1"] == pytest.approx(40)
    assert rouge(["猫在睡觉"], [["狗在睡觉"]])["rouge2"] == pytest.approx(200 / 3)
    assert rouge(["काम"], [["कीम"]])["rouge1"] == 0  # They differ only in a vowel sign.


@pytest.mark.parametrize(
    ("tokenizer", "prediction", "reference"),
    [
        ("13a", "The cat's 2 kittens sat, on a mat.", "the cat's 2 kittens sat on_the mat."),
        ("zh", "我的猫在2楼的窗边睡觉，很安静。", "我的猫在2楼窗边睡觉，非常安静。"),  # noqa: RUF001
        ("char", "猫がソファーで寝ています。", "猫はソファーで寝ている。"),
    ],
)
def test_bleu_is_that_of_sacrebleus_tokenizer_for_the_language(tokenizer, prediction, reference):
    expected = BLEU(lowercase=True, tokenize=tokenizer).corpus_score([prediction], [[reference]])
    assert bleu([prediction], [[reference]]) == pytest.approx(expected.score)


def test_english_rouge_is_the_librarys():
    prediction, reference = "The cat's 2 kittens sat, on a mat.", "the cat sat on_the mat (2.5m)"
    scores = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, prediction)
    expected = {name: 100 * score.fmeasure for name, score in scores.items()}
    assert rouge([prediction], [[reference]]) == pytest.approx(expected)


def test_nested_results_are_flattened_after_the_overall_ones():
    def report(predictions, references):
        return {"cat": {"f1": 0.5}, "precisions": torch.tensor([1, 2]), "note": "a", "f1": 0.25}

    assert list(measure([report], [], []).items()) == [
        ("f1", 0.25),
        ("cat_f1", 0.5),
        ("precisions_0", 1),
        ("precisions_1", 2),
    ]


class Agreement(evaluate.Metric):
    def _info(self):
        features = datasets.Features(
            dict.fromkeys(["predictions", "references"], datasets.Value("int32"))
        )
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"agree": sum(p == r for p, r in zip(predictions, references, strict=True))}


def test_functions_and_evaluate_metrics_can_be_passed(tmp_path):
    def rows(predictions, references):
        return len(references)

    model = tiny.model("bert")
    model.add_task("t", tiny.MOOD)
    scores = model.evaluate(
        tiny.moods(), metrics=["accuracy", rows, Agreement(cache_dir=str(tmp_path))]
    )
    assert scores["rows"] == 24 and scores["agree"] == round(24 * scores["accuracy"])
