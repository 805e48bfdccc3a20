"""`softprompt write`: save a hard prompt, as `train` saves a learned one."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from softprompt.cli import guess, options
from softprompt.cli.console import report
from softprompt.data.records import row_locations
from softprompt.errors import SoftpromptError
from softprompt.files.prompt_file import check_prompt_output
from softprompt.model import PromptModel
from softprompt.recipes.demonstrations import order_by_entropy
from softprompt.tasks.rows import map_rows


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "a Hub name or folder", required=True)
    add = command.add_argument
    add("--data", type=Path, metavar="FILE", help=f"for labels and demonstrations: {options.DATA}")
    add(
        "--output",
        type=options.file_path,
        required=True,
        metavar="FILE",
        help="the prompt file to write",
    )
    options.add_template_option(command)
    options.add_task_options(command)
    options.add_demonstration_options(command)
    add("--order", action="store_true", help="order the demonstrations by entropy")
    add("--calibrate", action="store_true", help="divide out the bias towards some labels")


def run(arguments: Namespace) -> None:
    check_prompt_output(arguments.output, [arguments.data])
    if not arguments.data and (arguments.shots or not arguments.template):
        raise SoftpromptError("Give --data to take demonstrations from, or a --template alone.")
    rows = guess.read(arguments, arguments.data, [arguments.template]) if arguments.data else []
    task = guess.with_shots(arguments, guess.task(arguments, rows, arguments.template), rows)
    map_rows(task.fields, rows, row_locations(rows))
    if arguments.order and not arguments.shots:
        raise SoftpromptError("--order goes with --shots, which says how many to order.")
    model = PromptModel.from_pretrained(arguments.model, arguments.dtype, arguments.device)
    if arguments.order:
        task = order_by_entropy(model, task, rows[:: len(rows) // 48 + 1], seed=arguments.seed)[0]
    model.add_task(arguments.output.stem, task.replace(calibrate=arguments.calibrate))
    model.save_task(arguments.output.stem, arguments.output)
    report({"task": arguments.output.stem, "output": str(arguments.output)})
