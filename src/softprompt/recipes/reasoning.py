"""Chain of thought (Wei; Kojima, 2022), with self-consistency (Wang and others, 2022)."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from softprompt.data.sources import Data, read_rows
from softprompt.errors import require_count
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Task
from softprompt.tasks.rows import Row, get_cell, map_rows

_ANSWER_MARKER = re.compile(r"answer is:?", re.IGNORECASE)
_ANSWER_REQUEST = "\nTherefore, the answer is"
_NUMBER = re.compile(
    r"""
    (?:(?<![\w)])-)?                # A minus sign, unless it is a subtraction.
    (?:
        \d+(?:,\d{3}(?!\d))*        # Digits, perhaps in groups of three,
        (?:\.\d+|/[1-9]\d*)?        # and then decimals or a denominator;
        | (?<![\w.])\.\d+           # or decimals alone.
    )
    """,
    re.VERBOSE,
)
_FULL_STOP = re.compile(r"\.(?!\w)")
_ENDS_IN_ABBREVIATION = re.compile(
    r"\b(?:[A-Z]|[a-z]\.[a-z]|(?i:mrs?|ms|dr|prof|rev|gen|capt|st|mt|ft|jr|sr|inc|ltd|co|vs))$"
)
_OPTION_LETTER = re.compile(r"(?i:option |choice )?[A-Z]")
_INITIAL = re.compile(r" *[A-Z]\.")
_SENTENCE_OPENING = re.compile(
    r" *(?:$|(?:A|An|The|This|That|It|He|She|They|We|I|In|So|Then|Thus|Therefore|Because)\b(?!\.))"
)


@dataclass(frozen=True)
class Reasoning:
    """What `reason` found for one row."""

    answer: str | None
    """The commonest answer, with ties going to the first; None if no chain gave one."""
    votes: dict[str, int]
    """How many chains gave each answer."""
    chains: list[str]
    """The text of each chain of thought."""


def chain_of_thought(examples: Iterable[Mapping[str, Any]] = (), **options: Any) -> Task:
    """Make a task that reasons about a row's `{question}` before it answers.

    Args:
        examples: Worked examples, each with a `question`, a `rationale` and an `answer`. With
            none, the model is only asked to think step by step.
        options: Further options of `Task`, such as `chat` or `generation`.

    Returns:
        A task to add to a model, and then to run with `reason`.
    """
    rows = list(examples)
    locations = [f"Example {number}" for number in range(1, len(rows) + 1)]
    demonstrations = map_rows(_as_demonstration, rows, locations)
    template = "Q: {question}\nA:"
    if not demonstrations:
        template += " Let's think step by step."
    generation = {"max_new_tokens": 256, "stop_strings": "\nQ:"}
    generation.update(options.pop("generation", None) or {})
    return Task(template, demonstrations=demonstrations, generation=generation, **options)


def final_number(chain: str) -> str | None:
    """Extract the first number after "answer is" or, failing that, the last number in a chain.

    Each value has one spelling, so `"1,200.50"` gives `"1200.5"` and `"1/2"` gives `"0.5"`.
    The result is None if the chain has no number.
    """
    stated = _NUMBER.findall(_stated_answer(chain))
    anywhere = _NUMBER.findall(chain)
    if stated:
        number = stated[0]
    elif anywhere:
        number = anywhere[-1]
    else:
        return None
    numerator, _, denominator = number.replace(",", "").partition("/")
    value = Decimal(numerator) / Decimal(denominator or 1)
    return f"{value.normalize() + 0:f}"  # Adding zero turns -0 into 0.


def final_words(chain: str) -> str | None:
    """Extract what follows "answer is" in a chain, to the end of its sentence, in lower case.

    The full stop of an initial or a common English abbreviation, as in "St. Louis", does not end
    the sentence. The result is None if the chain states no answer.
    """
    answer = _stated_answer(chain).strip().partition("\n")[0]
    for stop in _FULL_STOP.finditer(answer):
        before = answer[: stop.start()]
        after = answer[stop.end() :]
        if _ends_sentence(before, after):
            answer = before
            break
    return answer.strip().lower() or None


def reason(
    model: PromptModel,
    rows: Data,
    task: str,
    samples: int = 1,
    extract: Callable[[str], str | None] = final_number,
    **options: Any,
) -> list[Reasoning]:
    """Generate a chain of thought for each row, and extract its answer.

    Args:
        model: The model that holds the task.
        rows: The questions.
        task: The name of a task that generates, such as one from `chain_of_thought`.
        samples: With more than one, that many chains are sampled for each row, and they vote.
        extract: A function from a chain's text to its answer, or to None.
        options: Generation options, as for `model.generate`.

    Returns:
        For each row, an object with its `answer`, the `votes` for each answer and the `chains`.
    """
    definition = model.get_task(task)
    require_count("samples", samples, 1, 1000)
    if samples > 1:
        options = {"do_sample": True, "temperature": 0.7, "top_k": 40, **options}
    repeated_rows = [row for row in read_rows(rows, definition.columns) for _ in range(samples)]
    chains = model.generate(repeated_rows, task, **options)
    if not definition.demonstrations:
        # With no examples to follow, a model rarely states its answer until it is asked to.
        chains = _ask_for_answers(model, definition, repeated_rows, chains)

    results = []
    for start in range(0, len(chains), samples):
        row_chains = chains[start : start + samples]
        answers = [extract(chain) for chain in row_chains]
        votes = Counter(answer for answer in answers if answer).most_common()
        winner = votes[0][0] if votes else None
        results.append(Reasoning(winner, dict(votes), row_chains))
    return results


def _as_demonstration(example: Mapping[str, Any]) -> dict[str, str]:
    chain = f"{get_cell(example, 'rationale')} The answer is {get_cell(example, 'answer')}."
    return {"question": get_cell(example, "question"), "target": chain}


def _stated_answer(chain: str) -> str:
    """Return all that follows the first "answer is", or nothing."""
    marker = _ANSWER_MARKER.search(chain)
    return chain[marker.end() :] if marker else ""


def _ends_sentence(before: str, after: str) -> bool:
    """Whether the full stop between two parts of an answer ends its sentence."""
    if _OPTION_LETTER.fullmatch(before):
        return not _INITIAL.match(after)  # "B. Paris is larger", but "J. K. Rowling".
    if _ENDS_IN_ABBREVIATION.search(before):
        return bool(_SENTENCE_OPENING.match(after))  # "Main St. It is near", but "St. Louis".
    return True


def _ask_for_answers(
    model: PromptModel, task: Task, rows: list[Row], chains: list[str]
) -> list[str]:
    """Continue each chain that states no answer with the words that call for one."""
    unanswered = [index for index, chain in enumerate(chains) if not _ANSWER_MARKER.search(chain)]
    if not unanswered:
        return chains
    plain_template = re.sub(r"\{(soft(:\d+)?|mask)\}", "", task.template)
    template = plain_template + " {chain so far}" + _ANSWER_REQUEST
    follow_ups = [
        {**task.fields(rows[index]), "chain so far": chains[index]} for index in unanswered
    ]
    with temporary_task(model, task.replace(template=template, generation=None)) as name:
        answers = model.generate(follow_ups, name, max_new_tokens=16)
    completed = list(chains)
    for index, answer in zip(unanswered, answers, strict=True):
        completed[index] += f"{_ANSWER_REQUEST} {answer}"
    return completed
