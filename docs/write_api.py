"""Write api.md from the docstrings. `make docs` runs this."""

import inspect
import re
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

import softprompt as sp
from softprompt import batch, report, training
from softprompt.recipes import few_shot_splits, reasoning

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = (
    "This page lists every public name, with `sp` standing for `softprompt`. `make docs` writes it "
    "from the docstrings. If you are new here, start with [the tutorial](tutorial.md)."
)


def exported(*names: str) -> dict[str, object]:
    """Return what these names give under `sp`, by their headings."""
    return {f"sp.{name}": attrgetter(name)(sp) for name in names}


def returned(*classes: type) -> dict[str, object]:
    """Return classes that users are handed but never import, by their headings."""
    return {cls.__name__: cls for cls in classes}


SECTIONS = {
    "Tasks and models": exported("Task", "PromptModel", "DataFile"),
    "Methods": exported("PrefixTuning", "PromptTuning", "PTuning"),
    "Starting points": exported(
        "init.task", "init.text", "init.labels", "init.vocabulary", "init.noise"
    ),
    "Your own method": exported("PromptEncoder", "Setting", "Prompt"),
    "Training": exported("Trainer") | returned(training.History, batch.Batch, batch.Output),
    "Reports": returned(report.Report, report.LabelScore, report.WrongRow, report.CoveragePoint),
    "scikit-learn": exported("PromptClassifier"),
    "Recipes": exported(*[f"recipes.{name}" for name in sp.recipes.__all__]),
    "What recipes return": returned(
        few_shot_splits.Split, few_shot_splits.Spread, reasoning.Reasoning
    ),
    "Serving": exported(*[f"serve.{name}" for name in sp.serve.__all__]),
    "Errors": exported("SoftpromptError", "SoftpromptWarning"),
}


def page() -> str:
    """Return the whole page as Markdown."""
    contents = [f"- [{title}](#{title.lower().replace(' ', '-')})" for title in SECTIONS]
    parts = ["# API reference", INTRODUCTION, "\n".join(contents)]
    for title, objects in SECTIONS.items():
        parts.append(f"## {title}")
        for name, value in objects.items():
            parts += entry(name, value)
    return "\n\n".join(parts) + "\n"


def entry(name: str, value: object, level: str = "###") -> Iterator[str]:
    """Yield the paragraphs on one name and, for a class, on its documented members."""
    yield f"{level} `{name}`"
    if isinstance(value, sp.Task):
        yield f"A ready-made task, `{value!r}`."
        return
    is_exception = inspect.isclass(value) and issubclass(value, Exception)
    if not (isinstance(value, property) or is_exception):
        yield f"`{name.rpartition('.')[2]}{signature(value)}`"
    yield as_markdown(value.__doc__)
    if not inspect.isclass(value):
        return
    for member_name, member in vars(value).items():
        member = getattr(member, "__func__", member)  # A class method wraps its function.
        is_method = inspect.isfunction(member) or isinstance(member, property)
        if is_method and member.__doc__ and not member_name.startswith("_"):
            yield from entry(f"{value.__name__}.{member_name}", member, "####")


def as_markdown(docstring: str) -> str:
    """Turn the sections of a docstring in Google's style into lists and sentences."""
    text = inspect.cleandoc(docstring)
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^Args:\n", "", text)
    text = re.sub(r"(?m)^Attributes:\n", "Its attributes are:\n\n", text)
    text = re.sub(r"(?m)^(Returns|Yields|Raises):\n {4}", r"**\1:** ", text)
    text = re.sub(r"(?m)^ {4}([\w*]+(?:, \w+)*):", r"- `\1`:", text)
    return re.sub(r"(?m)^ {4}", "", text)


def signature(function: object) -> str:
    """Return the parameters and their defaults, without their types."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
