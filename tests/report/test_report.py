"""`model.report`: its numbers, its text and its picture."""

import json
import random

import kinds
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import softprompt as sp
from softprompt.inference import RequestOutput
from softprompt.metrics import choose
from softprompt.report import make_report


def report_on(task, rows, probabilities):
    outputs = [RequestOutput(task.scored.decide(probs), probs) for probs in probabilities]
    references = [task.answers.reference(row) for row in rows]
    return make_report("task", task, choose(task, None), rows, references, outputs)


def random_report(labels, num_rows):
    rng = random.Random(0)
    rows = [{"text": f"row {n}", "label": rng.choice(labels)} for n in range(num_rows)]
    probabilities = []
    for row in rows:
        weights = [rng.random() ** 8 * (9 if label == row["label"] else 1) for label in labels]
        probs = [weight / sum(weights) for weight in weights]
        probabilities.append(dict(zip(labels, probs, strict=True)))
    return report_on(sp.Task("{text}", labels), rows, probabilities), rows, probabilities


def test_label_scores_and_confusion_are_scikit_learns():
    labels = ["a", "b", "c"]
    report, rows, probabilities = random_report(labels, 200)
    right = [row["label"] for row in rows]
    predicted = [max(probs, key=probs.get) for probs in probabilities]
    expected = zip(*precision_recall_fscore_support(right, predicted, average=None), strict=True)
    for score, values in zip(report.labels.values(), expected, strict=True):
        assert (score.precision, score.recall, score.f1, score.support) == pytest.approx(values)
    assert report.confusion_matrix() == (labels, confusion_matrix(right, predicted).tolist())
    assert report.commonest["accuracy"] == max(map(right.count, labels)) / 200


def test_confidence_is_measured_and_the_most_confident_errors_come_first():
    rows = [{"text": str(n), "label": label} for n, label in enumerate("aabab")]
    probs = [0.95, 0.95, 0.75, 0.55, 0.55]
    report = report_on(sp.Task("{text}", ["a", "b"]), rows, [{"a": p, "b": 1 - p} for p in probs])
    assert report.calibration_error == pytest.approx((2 * 0.05 + 0.75 + 2 * 0.05) / 5)
    assert [(row.location, row.probability) for row in report.worst_errors] == [
        ("Row 3", 0.75),
        ("Row 5", 0.55),
    ]
    point = report.threshold_for(0.9)
    assert (point.threshold, point.coverage, point.accuracy) == (0.76, 0.4, 1.0)
    assert report.threshold_for(0.6).coverage == 1
    with pytest.raises(sp.SoftpromptError, match="from 0 to 1"):
        report.threshold_for(95)


def test_a_threshold_gives_what_the_report_said():
    model = kinds.model_with("labels")
    curve = model.report(kinds.ROWS).coverage
    point = curve[-1]
    model.add_task(
        "careful", kinds.TASKS["labels"].replace(threshold=point.threshold), sp.PrefixTuning(2)
    )
    predictions = model.predict(kinds.ROWS, "careful")
    answered = [p == row["label"] for p, row in zip(predictions, kinds.ROWS, strict=True) if p]
    assert len(answered) / len(predictions) == point.coverage
    assert sum(answered) / len(answered) == point.accuracy


@pytest.mark.parametrize("kind", kinds.TASKS)
def test_every_kind_of_answer_has_a_report(kind):
    model = kinds.model_with(kind)
    report = model.report(kinds.ROWS[:8])
    assert report.metrics == model.evaluate(kinds.ROWS[:8])
    assert bool(report.labels) == (kind in ("labels", "threshold", "multi_label", "spans", "tags"))
    assert bool(report.coverage) == (kind in ("labels", "threshold", "multi_label", "choices"))
    as_json = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert as_json["wrong_rows"] == len(report.worst_errors) > 0
    assert report.worst_errors[0].location in str(report)
    assert report.plot().axes


def test_many_labels_print_as_a_narrow_list():
    labels = [f"a_rather_long_name_of_an_intent_{number}" for number in range(77)]
    text = str(random_report(labels, 600)[0])
    assert all(label in text for label in labels) and "Commonest mistakes" in text
    assert max(map(len, text.splitlines())) <= 100


def test_users_text_stays_text(tmp_path):
    labels = ["$\\nonsense{$", "<b>\x1b[2J\n"]
    rows = [
        {"text": "\x1b]0;title\x07\r\nRow 9: forged \u202e", "label": label} for label in labels
    ]
    report = report_on(
        sp.Task("{text}", labels), rows, [dict(zip(labels, [0.9, 0.1], strict=True))] * 2
    )
    assert all(line.isprintable() for line in str(report).split("\n"))
    assert report.worst_errors[0].text == rows[0]["text"]
    report.plot(tmp_path / "report.svg")
    assert "\x1b" not in (tmp_path / "report.svg").read_text()
