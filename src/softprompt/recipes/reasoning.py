"""Chain of thought (Wei; Kojima, 2022), with self-consistency (Wang and others, 2022)."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from softprompt.data.sources import read_rows
from softprompt.errors import require_count
from softprompt.model import PromptModel
from softprompt.recipes.model_tasks import temporary_task
from softprompt.tasks import Task
from softprompt.tasks.rows import get_cell, map_rows

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+|/[1-9]\d*)?|(?<![\w.])\.\d+)"
)
_MARKER = re.compile(r"answer is:?", re.IGNORECASE)


@dataclass(frozen=True)
class Reasoning:
    answer: str | None
    """The commonest answer, with ties going to the first; None if no chain gave one."""
    votes: dict[str, int]
    chains: list[str]


def chain_of_thought(examples: Iterable[Mapping[str, Any]] = (), **options: Any) -> Task:
    """A task that reasons about `{question}`. `options` are a `Task`'s.

    Examples have a `question`, a `rationale` and an `answer`. With none, the model is only asked
    to think step by step.
    """

    def worked(row: Mapping[str, Any]) -> dict[str, str]:
        chain = f"{get_cell(row, 'rationale')} The answer is {get_cell(row, 'answer')}."
        return {"question": get_cell(row, "question"), "target": chain}

    rows = list(examples)
    shots = map_rows(worked, rows, (f"Example {n + 1}" for n in range(len(rows))))
    template = "Q: {question}\nA:" + ("" if shots else " Let's think step by step.")
    generation = {"max_new_tokens": 256, "stop_strings": "\nQ:", **options.pop("generation", {})}
    return Task(template, demonstrations=shots, generation=generation, **options)


def final_number(chain: str) -> str | None:
    """The number after "answer is" or else the last one, in one spelling for each value."""
    _, *after = _MARKER.split(chain, 1)
    found = (after and _NUMBER.findall(after[0])[:1]) or _NUMBER.findall(chain)[-1:]
    if not found:
        return None
    above, _, below = found[0].replace(",", "").partition("/")
    return f"{(Decimal(above) / Decimal(below or 1)).normalize() + 0:f}"


def final_words(chain: str) -> str | None:
    """What follows "answer is", to the end of its sentence, in lower case."""
    _, *after = _MARKER.split(chain, 1)
    return re.split(r"\.(?!\d)|\n", after[0].strip())[0].strip().lower() or None if after else None


def reason(
    model: PromptModel,
    rows: Any,
    task: str,
    samples: int = 1,
    extract: Callable[[str], str | None] = final_number,
    **options: Any,
) -> list[Reasoning]:
    """Write a chain for each row or, with several `samples`, draw that many and let them vote."""
    spec = model.bound_task(task).task
    if require_count("samples", samples, most=1000) > 1:
        options = {"temperature": 0.7, "top_k": 40, **options}
    asked = [row for row in read_rows(rows, spec.columns) for _ in range(samples)]
    chains = model.generate(asked, task, **options)
    # With no examples to follow, a model rarely states its answer until it is asked to.
    silent = (
        [] if spec.demonstrations else [n for n, c in enumerate(chains) if not _MARKER.search(c)]
    )
    if silent:
        ending = "\nTherefore, the answer is"
        template = re.sub(r"\{(soft(:\d+)?|mask)\}", "", spec.template) + " {so far}" + ending
        again = [{**spec.fields(asked[n]), "so far": chains[n]} for n in silent]
        with temporary_task(model, spec.replace(template=template, generation=None)) as name:
            for n, text in zip(silent, model.generate(again, name, max_new_tokens=16), strict=True):
                chains[n] += f"{ending} {text}"
    results = []
    for start in range(0, len(chains), samples):
        own = chains[start : start + samples]
        votes = dict(Counter(filter(None, map(extract, own))).most_common())
        results.append(Reasoning(next(iter(votes), None), votes, own))
    return results
