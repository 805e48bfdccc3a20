"""A report as a picture."""

from typing import TYPE_CHECKING

import numpy as np

from softprompt.files import charts
from softprompt.report.text import MAX_LABELS, label_name, weakest_labels
from softprompt.tasks import Label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from softprompt.report.report import Report

MAX_ANNOTATED_LABELS = 20
"""With more labels, the confusion matrix's cells are too small to hold their counts."""
PANEL_INCHES = 3.2
INCHES_PER_LABEL = 0.13
INCHES_PER_CHARACTER = 0.06


def draw_report(report: "Report") -> "Figure":
    """The labels' scores and confusion above, if there are labels, and the other panels below."""
    labels = weakest_labels(report)[:MAX_LABELS]
    lower_panels = [_draw_coverage, _draw_thresholds] if report.coverage else [_draw_errors]
    if labels:
        matrix_inches = max(PANEL_INCHES, INCHES_PER_LABEL * len(labels))
        name_inches = INCHES_PER_CHARACTER * max(len(label_name(label)) for label in labels)
        upper_inches = matrix_inches + name_inches + 0.8
        width = name_inches + PANEL_INCHES + matrix_inches + 1.8
        figure = charts.figure(width, upper_inches + PANEL_INCHES)
        heights = [upper_inches, PANEL_INCHES]
        [upper], [lower] = figure.subfigures(2, 1, squeeze=False, height_ratios=heights)
        left, right = upper.subplots(1, 2, sharey=True, width_ratios=[PANEL_INCHES, matrix_inches])
        _draw_label_scores(left, report, labels)
        _draw_confusion(right, report, labels)
    else:
        figure = charts.figure(2.5 * PANEL_INCHES, PANEL_INCHES + 0.4)
        lower = figure.subfigures()

    [all_axes] = lower.subplots(1, len(lower_panels), squeeze=False)
    for axes, draw in zip(all_axes, lower_panels, strict=True):
        draw(axes, report)
    scores = [f"{name} {value:.3f}" for name, value in list(report.metrics.items())[:3]]
    title = f"{report.task}, on {len(report.errors):,} rows: {', '.join(scores)}"
    figure.suptitle(charts.label(title, max_length=100))
    return figure


def _draw_label_scores(axes: "Axes", report: "Report", labels: list[Label]) -> None:
    scores = [report.labels[label] for label in labels]
    positions = np.arange(len(labels))
    axes.barh(positions - 0.2, [score.precision for score in scores], 0.4, label="precision")
    axes.barh(positions + 0.2, [score.recall for score in scores], 0.4, label="recall")
    axes.set(xlim=(0, 1), ylabel="right label, weakest first")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _draw_confusion(axes: "Axes", report: "Report", weakest: list[Label]) -> None:
    labels, rows = report.confusion_matrix(weakest)
    counts = np.array(rows)  # [right, predicted]
    # The square root lets a few mistakes show beside many right answers.
    shades = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    axes.imshow(shades, cmap="Blues", vmin=0, vmax=1, aspect="auto")

    is_small = len(labels) <= MAX_ANNOTATED_LABELS
    font_size = 8 if is_small else 7
    names = [charts.label(label_name(label), max_length=44) for label in labels]
    axes.set_xticks(range(len(labels)), names, rotation=90, fontsize=font_size)
    axes.set_yticks(range(len(labels)), names)
    for sharing in axes.get_shared_y_axes().get_siblings(axes):
        sharing.tick_params("y", labelsize=font_size)
    axes.set(title="Confusion (darker: more of the row)", xlabel="predicted label")
    if is_small:
        for row, column in np.argwhere(counts).tolist():
            color = "white" if shades[row, column] > 0.6 else "black"
            count = str(counts[row, column])
            axes.text(column, row, count, ha="center", va="center", color=color, fontsize=7)


def _draw_coverage(axes: "Axes", report: "Report") -> None:
    coverages = [point.coverage for point in report.coverage]
    axes.plot(coverages, [point.accuracy for point in report.coverage], ".-")
    axes.set(title="Accuracy against coverage", xlim=(0, 1.02))
    axes.set(xlabel="rows answered", ylabel="answers that are right")
    axes.grid(alpha=0.3)


def _draw_thresholds(axes: "Axes", report: "Report") -> None:
    points = report.coverage
    thresholds = [point.threshold for point in points]
    axes.plot(thresholds, [point.accuracy for point in points], label="answers that are right")
    axes.plot(thresholds, [point.coverage for point in points], label="rows answered")
    axes.set(title=f"Calibration error {report.calibration_error:.3f}", xlabel="threshold")
    axes.set(xlim=(0, 1), ylim=(0, 1.03))
    axes.grid(alpha=0.3)
    axes.legend()


def _draw_errors(axes: "Axes", report: "Report") -> None:
    axes.hist(report.errors, bins=20, range=(0, max(report.errors) or 1))
    axes.set(title="Rows by their error", xlabel="error (0 is right)", ylabel="rows")
