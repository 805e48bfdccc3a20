"""What `print(model)` shows."""

from collections.abc import Sequence

from softprompt.engine import ModelRunner
from softprompt.errors import SoftpromptError, format_list, one_line
from softprompt.files.prompt_file import PromptFile

MAX_TASKS = 20
MAX_LABELS = 6


def describe_model(runner: ModelRunner, files: Sequence[PromptFile], num_tasks: int) -> str:
    """Describe a backbone, and the first few of its tasks from their files."""
    backbone = runner.model
    name = one_line(backbone.name_or_path or type(backbone).__name__, max_length=200)
    dtype = str(backbone.dtype).removeprefix("torch.")
    num_parameters = sum(parameter.numel() for parameter in backbone.parameters())
    lines = [
        f"PromptModel on {name}",
        f"  backbone: {runner.kind}, {num_parameters:,} parameters, {dtype} on {runner.device}",
        f"  runner: {runner.description}",
    ]
    for file in files:
        lines.append(f"  task {file.name!r}: {_describe_prompt(file)}")
        labels = file.task.labels
        if labels:
            lines.append(f"    {len(labels):,} labels: {format_list(labels, MAX_LABELS)}")
    if num_tasks > len(files):
        lines.append(f"  and {num_tasks - len(files):,} more tasks")
    if not num_tasks:
        lines.append("  no tasks yet")
    return "\n".join(lines)


def _describe_prompt(file: PromptFile) -> str:
    if file.method is None:
        return "a hard prompt, with nothing learned"
    method = one_line(file.method)
    if file.is_ensemble:
        method = f"an ensemble of {len(file.members)} x {method}"
    try:
        size = f"a file of {len(file.to_bytes()) / 1000:,.0f} kB"
    except SoftpromptError:  # Printing must work even after training has diverged.
        size = "can't be saved"
    return f"{method} of length {file.length}, {file.num_parameters:,} parameters, {size}"
