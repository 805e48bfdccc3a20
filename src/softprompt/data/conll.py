"""Read CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from softprompt.data.data_file import DataFile, format_suffix, open_text, option_hint
from softprompt.data.headers import SAMPLE_LINES, Line
from softprompt.data.records import with_location
from softprompt.errors import SoftpromptError, format_list
from softprompt.tasks.rows import Row

BIO_TAG = re.compile(r"O|[BIESLU]-.+")
"""A tag of the BIO scheme, or of BIOES or BILOU."""
_UNUSED = "_"
"""The name of a column that is not read."""
_CONLLU_COLUMNS = [_UNUSED, "tokens", _UNUSED, "tags", *[_UNUSED] * 6]  # FORM and UPOS.
# `#` alone is also a word, so a comment needs more: `# sent_id = 1`, or MultiCoNER's `# id 1`.
_COMMENT = re.compile(r"# ?([\w. -]+ = |(id \S|newdoc|newpar))")
_CONLLU_EXTRA_ID = re.compile(r"\d+[-.]\d+")


def read_conll(file: DataFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield each sentence as a row with a list of `tokens` and a list of `tags`.

    The words are in the first column and the tags in the last, unless `file.columns` says
    otherwise. In CoNLL-U they are the FORM and UPOS columns.
    """
    names: Sequence[str] = ()
    for sentence in _sentences(file):
        names = names or _column_names(file, sentence)
        for line in sentence:
            if len(line.cells) != len(names):
                raise SoftpromptError(
                    f"{file}, line {line.number}: expected {len(names)} columns, with a word and "
                    f"its tags, but found {format_list(line.cells)}. Give each word a line, and "
                    "put a blank line after each sentence."
                )
        row = {
            name: [line.cells[index] for line in sentence]
            for index, name in enumerate(names)
            if name != _UNUSED
        }
        yield with_location(row, f"{file}, line {sentence[0].number}")


def looks_like_conll(file: DataFile) -> bool:
    """Whether the first lines of a `.txt` or `.tsv` file are words, each with a BIO tag last."""
    lines = [line for line in islice(_lines(file), SAMPLE_LINES) if line.cells]
    if any(len(line.cells) < 2 or " " in line.cells[0] for line in lines):
        return False
    tags = {line.cells[-1] for line in lines}
    return "O" in tags and all(map(BIO_TAG.fullmatch, tags))


def _column_names(file: DataFile, sentence: Sequence[Line]) -> Sequence[str]:
    width = len(sentence[0].cells)
    if file.columns:
        return file.columns
    if format_suffix(file) == ".conllu":
        return _CONLLU_COLUMNS
    if width == 1:
        return ["tokens"]
    is_numbered = all(line.cells[0] == str(number) for number, line in enumerate(sentence, 1))
    if width > 2 and is_numbered:
        example = [_UNUSED, "tokens", "tags", *[_UNUSED] * (width - 3)]
        raise SoftpromptError(
            f"{file}, line {sentence[0].number}: the first column numbers the words, so it isn't "
            f"clear which hold the words and the tags. Name them, with {_UNUSED} for the others, "
            f"as in {option_hint('columns', example)}."
        )
    return ["tokens", *[_UNUSED] * (width - 2), "tags"]


def _sentences(file: DataFile) -> Iterator[list[Line]]:
    sentence: list[Line] = []
    for line in _lines(file):
        if line.cells:
            sentence.append(line)
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence


def _lines(file: DataFile) -> Iterator[Line]:
    """Each word's line, and a line with no cells wherever a sentence ends."""
    is_conllu = format_suffix(file) == ".conllu"
    with open_text(file) as stream:
        for number, text in enumerate(stream, 1):
            # Only these count as spaces, since a no-break space may be a word.
            text = text.strip(" \t\r\n")
            if not text or text.startswith("-DOCSTART-"):
                yield Line(number, [])
                continue
            if _COMMENT.match(text) or (is_conllu and text.startswith("#")):
                continue
            separator = r" *\t[ \t]*" if "\t" in text else " +"
            cells = re.split(separator, text)
            # CoNLL-U lists a contraction such as `don't` before its words, which have the tags.
            if not (is_conllu and _CONLLU_EXTRA_ID.fullmatch(cells[0])):
                yield Line(number, cells)
