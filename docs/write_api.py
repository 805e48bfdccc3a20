"""Write api.md from the docstrings. `make docs` runs this."""

import inspect
import re
from pathlib import Path

import softprompt as sp
from softprompt.training.history import History

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "Tasks and models": ["Task", "PromptModel"],
    "Methods": ["PrefixTuning", "PromptTuning", "PTuning"]
    + [f"init.{name}" for name in ("task", "text", "labels", "vocabulary", "noise")],
    "Your own method": ["PromptEncoder", "Setting", "Prompt"],
    "Training": ["Trainer"],
    "Recipes": [f"recipes.{name}" for name in sp.recipes.__all__],
    "Serving": ["serve.create_app", "serve.Limits"],
    "Errors": ["SoftpromptError", "SoftpromptWarning"],
}


def page():
    parts = ["# API reference", "Made from the docstrings by `make docs`. `sp` is `softprompt`."]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            thing = sp
            for part in name.split("."):
                thing = getattr(thing, part)
            parts += entries(f"sp.{name}", thing) if callable(thing) else []
        parts += entries("History", History) if title == "Training" else []
    return "\n\n".join(parts) + "\n"


def entries(name, thing, level="###"):
    yield f"{level} `{name}`"
    if call := signature(thing):
        yield f"`{name.rpartition('.')[2]}{call}`"
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(thing.__doc__))
    text = re.sub(r"(?m)^(Args|Attributes):\n", "", text)
    yield re.sub(r"(?m)^ {4}(\w+):", r"- `\1`:", text)
    for own, member in vars(thing).items() if inspect.isclass(thing) else ():
        member = getattr(member, "__func__", member)
        documented = (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__
        if documented and not own.startswith("_"):
            yield from entries(f"{thing.__name__}.{own}", member, "####")


def signature(thing):
    if isinstance(thing, property) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return None
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
