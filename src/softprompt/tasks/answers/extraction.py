"""Choose the kind of answer for a task with `extract=`."""

from softprompt.tasks.answers.answer_in_text import AnswerInText
from softprompt.tasks.answers.base import Answers
from softprompt.tasks.answers.scored import LabelWords
from softprompt.tasks.answers.spans import Spans
from softprompt.tasks.answers.tag_scheme import TagScheme


def make_extraction(target: str, extract: str, words: LabelWords, tag_scheme: str) -> Answers:
    """With labels the answer is labelled spans of the column `extract`, and with none, a piece."""
    if words or tag_scheme == "plain":
        return Spans(target, extract, TagScheme(words, plain=tag_scheme == "plain"))
    return AnswerInText(target, extract)
