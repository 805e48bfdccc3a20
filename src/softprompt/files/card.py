"""Describe a prompt file: for `inspect`, as a model card, and as the README of a PEFT export."""

import json
import re
from collections.abc import Mapping

from softprompt.errors import escape_unprintable
from softprompt.files.prompt_file import PromptFile

Summary = dict[str, object]
"""Facts about a prompt file, as JSON values."""


def describe(file: PromptFile) -> Summary:
    """What a prompt file holds. Demonstrations are counted, and not shown."""
    summary: Summary = {
        "name": file.name,
        "method": file.method or "hard prompt",
        "length": file.length,
    }
    if file.is_ensemble:
        summary["ensemble of"] = len(file.members)
    if "read_once" in file.placement.flags:
        summary["reads once"] = True
    return summary | {
        "parameters": file.num_parameters,
        "backbone": file.backbone.name,
        "architecture": file.backbone.architecture,
        "template": file.task.template,
        "labels": {label: list(words) for label, words in file.task.verbalizer.items()},
        "target": file.task.target,
        "options": _task_options(file),
        "temperature": None if file.temperature == 1 else round(file.temperature, 4),
        "run": dict(file.run),
        "scores": {name: round(value, 4) for name, value in file.scores.items()},
    }


def _task_options(file: PromptFile) -> dict[str, object]:
    options = file.task.to_dict()
    for shown_elsewhere in ("template", "labels", "target"):
        del options[shown_elsewhere]
    if "demonstrations" in options:
        options["demonstrations"] = len(options["demonstrations"])
    return options


def format_summary(summary: Mapping[str, object]) -> str:
    """A line for each fact that isn't empty."""
    lines = []
    for name, value in summary.items():
        if not value:
            continue
        # A template is quoted, since the spaces at its ends matter.
        if isinstance(value, str) and name != "template":
            text = value
        else:
            text = json.dumps(value, ensure_ascii=False)
        lines.append(f"{name:14}{escape_unprintable(text)}")
    return "\n".join(lines)


def hub_card(file: PromptFile, repository: str) -> str:
    """The README of a prompt's repository on the Hugging Face Hub."""
    row = file.task.sample_row("Your text")
    usage = (
        "import softprompt as sp\n\n"
        f"model = sp.PromptModel.from_pretrained({file.backbone.name!r})\n"
        f"task = model.load_task({repository!r})\n"
        f"print(model.predict([{row!r}], task))"
    )
    sections = [
        _front_matter(file, "softprompt"),
        f"# {repository}",
        "A task for a frozen language model, made with softprompt.",
        "## Use",
        _code_block(usage, "python"),
        "## The task, and its scores on validation data" if file.scores else "## The task",
        _code_block(format_summary(describe(file)), "text"),
    ]
    return "\n\n".join(sections) + "\n"


def peft_readme(file: PromptFile) -> str:
    """The README of a PEFT folder, whose own files have no place for a template or labels."""
    options = _task_options(file)
    options.pop("embedder", None)  # It may be a local path, and PEFT has no use for it.
    sections = [
        _front_matter(file, "peft"),
        "# A learned prompt in PEFT's format",
        "Load this folder with `peft.PeftModel.from_pretrained(backbone, folder)`. The prompt was "
        "trained on the template below, so fill each `{field}` of the template with your text, "
        "leave out any `{soft}`, and tokenise the result as usual.",
    ]
    if file.task.labels:
        sections.append(
            "Each label is listed with the words that stand for it. Predict the label whose words "
            "the model finds most probable as the answer."
        )
    if options:
        sections.append(
            "PEFT does not apply the `options`. Any instruction, demonstrations or chat template "
            "among them was part of the input in training, so add it to yours."
        )
    summary = describe(file) | {"options": options}
    sections.append(_code_block(format_summary(summary), "text"))
    return "\n\n".join(sections) + "\n"


def _front_matter(file: PromptFile, library: str) -> str:
    from huggingface_hub import ModelCardData  # Slow to import, and `inspect` has no use for it.

    metadata = ModelCardData(
        library_name=library,
        base_model=file.backbone.name or None,
        base_model_relation="adapter",
        pipeline_tag="text-classification" if file.task.labels else "text-generation",
        tags=["soft-prompt"],
    )
    return f"---\n{metadata.to_yaml()}\n---"


def _code_block(text: str, language: str) -> str:
    """A Markdown block with a fence that nothing in the text can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text}\n{fence}"
