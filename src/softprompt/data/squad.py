"""Read SQuAD's JSON as it is published, in which questions are nested under their paragraphs."""

from collections.abc import Iterator
from typing import Any

from softprompt.data.data_file import DataFile
from softprompt.data.records import with_location
from softprompt.errors import SoftpromptError, short_repr
from softprompt.tasks.rows import Row


def is_squad_article(value: object) -> bool:
    """Whether a JSON value is one of SQuAD's articles, with paragraphs that hold questions."""
    paragraphs = value.get("paragraphs") if isinstance(value, dict) else None
    if not isinstance(paragraphs, list):
        return False
    return any(isinstance(paragraph, dict) and "qas" in paragraph for paragraph in paragraphs)


def read_squad_articles(file: DataFile, articles: list[Any]) -> Iterator[Row]:
    """Yield a row for each question, with the columns that `datasets` gives SQuAD."""
    for article_number, article in enumerate(articles, 1):
        in_article = f"{file}, article {article_number}"
        for paragraph_number, paragraph in enumerate(_list(article, "paragraphs", in_article), 1):
            in_paragraph = f"{in_article}, paragraph {paragraph_number}"
            for question_number, question in enumerate(_list(paragraph, "qas", in_paragraph), 1):
                location = f"{in_paragraph}, question {question_number}"
                yield with_location(_row(article, paragraph, question, location), location)


def _row(article: dict[str, Any], paragraph: dict[str, Any], question: Any, location: str) -> Row:
    text = _get(question, "question", location)
    row = {
        "id": question.get("id", ""),
        "title": article.get("title", ""),
        "context": _get(paragraph, "context", location),
        "question": text,
    }
    if "answers" in question:  # A file of questions to answer has none.
        # SQuAD 2.0 leaves this list empty where the paragraph doesn't hold the answer.
        answers = _list(question, "answers", location)
        row["answers"] = {
            "text": [_get(answer, "text", location) for answer in answers],
            "answer_start": [_get(answer, "answer_start", location) for answer in answers],
        }
    return row


def _get(parent: object, key: str, location: str) -> Any:
    if not isinstance(parent, dict) or key not in parent:
        raise SoftpromptError(
            f"{location}: expected an object with {key!r}, as in SQuAD, but found "
            f"{short_repr(parent)}."
        )
    return parent[key]


def _list(parent: object, key: str, location: str) -> list[Any]:
    value = _get(parent, key, location)
    if not isinstance(value, list):
        raise SoftpromptError(
            f"{location}: expected a list in {key!r}, as in SQuAD, but found {short_repr(value)}."
        )
    return value
