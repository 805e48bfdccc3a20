"""A report as plain text for a terminal."""

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from softprompt.errors import one_line
from softprompt.tasks import Label

if TYPE_CHECKING:
    from softprompt.report.report import Report

MAX_LABELS = 100
MAX_MATRIX_LABELS = 12
"""With more labels, a matrix is too wide to read, and its largest mistakes are listed instead."""
NUM_CONFUSIONS = 10
NUM_ERRORS = 5
WANTED_ACCURACIES = (0.9, 0.95, 0.99)


def format_report(report: "Report") -> str:
    """The parts that the report has, with a blank line between them."""
    sections = [
        _metrics(report),
        _labels(report),
        _confusion(report),
        _confidence(report),
        _worst_errors(report),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def label_name(label: Label | None) -> str:
    """How a label is shown, in text and in pictures."""
    return "(none)" if label is None else one_line(str(label), max_length=44)


def weakest_labels(report: "Report") -> list[Label]:
    """The labels from the lowest F1 up."""
    return sorted(report.labels, key=lambda label: report.labels[label].f1)


def _metrics(report: "Report") -> list[str]:
    header = [f"{one_line(report.task)}, on {len(report.errors):,} rows", "score"]
    if report.commonest:
        header.append("commonest answer")
    rows = []
    for name, value in report.metrics.items():
        rows.append([one_line(name), f"{value:.3f}"])
        if name in report.commonest:
            rows[-1].append(f"{report.commonest[name]:.3f}")
    return _table(header, rows)


def _labels(report: "Report") -> list[str]:
    rows = []
    for label in weakest_labels(report)[:MAX_LABELS]:
        score = report.labels[label]
        shares = [f"{share:.3f}" for share in (score.precision, score.recall, score.f1)]
        rows.append([label_name(label), *shares, f"{score.support:,}"])
    lines = _table(["Labels, weakest first", "precision", "recall", "f1", "support"], rows)
    if len(report.labels) > MAX_LABELS:
        lines.append(f"  and {len(report.labels) - MAX_LABELS:,} more")
    return lines


def _confusion(report: "Report") -> list[str]:
    rows: list[list[str]] = []
    if len(report.labels) > MAX_MATRIX_LABELS:
        for (right, predicted), count in report.confusion.most_common():
            if right != predicted and len(rows) < NUM_CONFUSIONS:
                rows.append([f"{label_name(right)} -> {label_name(predicted)}", f"{count:,}"])
        return _table(["Commonest mistakes: right -> predicted", "count"], rows)

    labels, counts = report.confusion_matrix()
    numbers = [f"[{number}]" for number in range(1, len(labels) + 1)]
    for number, label, row_counts in zip(numbers, labels, counts, strict=True):
        cells = [str(count) if count else "." for count in row_counts]
        rows.append([f"{number} {label_name(label)}", *cells])
    return _table(["Right label, predicted as", *numbers], rows)


def _confidence(report: "Report") -> list[str]:
    if report.calibration_error is None:
        return []
    rows = []
    for accuracy in WANTED_ACCURACIES:
        point = report.threshold_for(accuracy)
        if point is None:
            rows.append([f"{accuracy:.0%}", "none"])
        else:
            rows.append([f"{accuracy:.0%}", f"{point.threshold:g}", f"{point.coverage:.1%}"])
    table = _table(["Answers that are right", "threshold", "rows answered"], rows)
    return [*table, f"Calibration error: {report.calibration_error:.3f}"]


def _worst_errors(report: "Report") -> list[str]:
    num_wrong = sum(error > 0 for error in report.errors)
    if not num_wrong:
        return ["No row is wrong."]
    lines = [f"Worst errors, of {num_wrong:,} in {len(report.errors):,} rows"]
    for row in report.worst_errors[:NUM_ERRORS]:
        predicted = "(no answer)" if row.predicted is None else _answer(row.predicted)
        if row.probability is not None:
            predicted += f" (confidence {row.probability:.2f})"
        lines.append(f"  {one_line(row.location, max_length=300)}: {one_line(row.text)}")
        lines.append(f"    expected:  {_answer(row.expected)}")
        lines.append(f"    predicted: {predicted}")
    return lines


def _answer(text: str) -> str:
    return one_line(text) or "(none)"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the first column aligned left and the others right. With no rows, none."""
    if not rows:
        return []
    table = [header, *([f"  {first}", *others] for first, *others in rows)]
    widths = [0] * len(header)
    for cells in table:
        for column, cell in enumerate(cells):
            widths[column] = max(widths[column], _width(cell))
    lines = []
    for first, *others in table:
        cells = [first + " " * (widths[0] - _width(first))]
        cells += [cell.rjust(width) for cell, width in zip(others, widths[1:], strict=False)]
        lines.append("  ".join(cells))
    return lines


def _width(text: str) -> int:
    """How many of a terminal's columns the text takes: two for a Chinese character or an emoji."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
