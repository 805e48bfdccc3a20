import datasets
import evaluate
import pytest
import tiny

import softprompt as sp
from softprompt.metrics import choose, measure


def test_label_metrics():
    task = sp.Task("{text}", [0, 1])
    figures = measure(
        choose(task, ["accuracy", "f1", "matthews", "pearson"]), [0, 1, 1, 1], [0, 0, 1, 1]
    )
    expected = {
        "accuracy": 0.75,
        "f1": (2 / 3 + 4 / 5) / 2,
        "matthews": 3**-0.5,
        "pearson": 3**-0.5,
    }
    assert figures == pytest.approx(expected)


def test_text_metrics_use_every_reference():
    predictions = ["the cat sat on the mat", "A Dog Ran Far Away"]
    references = [["no", "the cat sat on the mat"], ["a dog ran far away"]]
    figures = measure(choose(tiny.ECHO, None), predictions, references)
    assert figures == pytest.approx(
        {"exact_match": 0.5, "bleu": 100, "rouge1": 100, "rouge2": 100, "rougeL": 100}
    )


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
    figures = model.evaluate(
        tiny.moods(), metrics=["accuracy", rows, Agreement(cache_dir=str(tmp_path))]
    )
    assert figures["rows"] == 24 and figures["agree"] == round(24 * figures["accuracy"])
