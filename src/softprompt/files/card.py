"""What is told of a prompt file: its facts, and the Hub's card made of them."""

import json
import re
from typing import Any

from softprompt.files.prompt_file import PromptFile


def describe(file: PromptFile) -> dict[str, Any]:
    task = file.task.to_dict()
    options = {k: v for k, v in task.items() if k not in ("template", "labels", "target")}
    if "demonstrations" in options:
        options["demonstrations"] = len(options["demonstrations"])
    return {
        "name": file.name,
        "method": file.method or "hard prompt",
        "length": file.length,
        **({"ensemble of": len(file.members)} if file.others else {}),
        "parameters": sum(tensor.size for own in file.members for tensor in own.values()),
        "backbone": file.backbone.name,
        "architecture": file.backbone.architecture,
        "template": file.task.template,
        "labels": {name: list(words) for name, words in file.task.verbalizer.items()},
        "target": file.task.target,
        "options": options,
        "run": dict(file.run),
        "scores": {name: round(value, 4) for name, value in file.scores.items()},
    }


def as_text(facts: dict[str, Any]) -> str:
    """A line per fact. A stranger's text is escaped, so that it can't steer a terminal."""
    lines = []
    for name, value in facts.items():
        if value:
            plain = isinstance(value, str) and name != "template"
            text = value if plain else json.dumps(value, ensure_ascii=False)
            text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
            lines.append(f"{name:14}{text}")
    return "\n".join(lines)


def write_card(file: PromptFile, repository: str) -> str:
    from huggingface_hub import ModelCardData

    header = ModelCardData(
        library_name="softprompt",
        base_model=file.backbone.name,
        base_model_relation="adapter",
        pipeline_tag="text-classification" if file.task.labels else "text-generation",
        tags=["soft-prompt"],
    )
    row = file.task.sample_row("Your text")
    usage = (
        "import softprompt as sp\n\n"
        f"model = sp.PromptModel.from_pretrained({file.backbone.name!r})\n"
        f"task = model.load_task({repository!r})\n"
        f"print(model.predict([{row!r}], task))"
    )
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {repository}",
        "A task for a frozen language model, made with softprompt.",
        "## Use",
        _fenced(usage, "python"),
        "## The task" + (", and its scores on validation data" if file.scores else ""),
        _fenced(as_text(describe(file)), "text"),
    ]
    return "\n\n".join(sections) + "\n"


def _fenced(text: str, language: str) -> str:
    """A fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
