"""How good a task's answers are, and where they go wrong: as text, as a picture and as a dict."""

from softprompt.report.confidence import CoveragePoint
from softprompt.report.labels import LabelScore
from softprompt.report.report import Report, WrongRow, make_report

__all__ = ["CoveragePoint", "LabelScore", "Report", "WrongRow", "make_report"]
