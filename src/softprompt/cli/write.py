"""`softprompt write`: save a hard prompt, as `train` saves a learned one."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from softprompt.cli import guess, options
from softprompt.cli.common import open_model
from softprompt.cli.console import report
from softprompt.data.records import row_locations
from softprompt.errors import SoftpromptError
from softprompt.files.atomic import lock_output
from softprompt.files.prompt_file import check_prompt_output
from softprompt.tasks.rows import Row, map_rows

_MAX_PROBES = 48
"""How many of the data's rows judge an order of the demonstrations."""


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "a Hub name or folder", required=True)
    add = command.add_argument
    add("--data", type=Path, metavar="FILE", help=f"for labels and demonstrations: {options.DATA}")
    options.add_prompt_output_option(command)
    options.add_data_options(command)
    options.add_template_option(command)
    options.add_task_options(command)
    options.add_demonstration_options(command)
    add("--order", action="store_true", help="order the demonstrations by entropy")
    add("--calibrate", action="store_true", help="divide out the bias towards some labels")


def run(arguments: Namespace) -> None:
    check_prompt_output(arguments.output, [arguments.data])
    if not arguments.data and (arguments.shots or not arguments.template):
        raise SoftpromptError("Give --data to take demonstrations from, or a --template alone.")
    if arguments.order and not arguments.shots:
        raise SoftpromptError("--order goes with --shots, which says how many to order.")
    rows: list[Row] = []
    target = arguments.target
    if arguments.data:
        rows, target = guess.read_examples(arguments, arguments.data, [arguments.template])
    task = guess.infer_task(arguments, rows, target, arguments.template)
    map_rows(task.check_input, rows, row_locations(rows))
    task = guess.add_demonstrations(arguments, task, rows)

    model = open_model(arguments)
    task = guess.adapt_template(arguments, task, model)
    if arguments.order:
        from softprompt.recipes import order_by_entropy

        probes = rows[:: len(rows) // _MAX_PROBES + 1]
        task = order_by_entropy(model, task, probes, seed=arguments.seed)[0]
    name = arguments.output.stem
    model.add_task(name, task.replace(calibrate=arguments.calibrate))
    with lock_output(arguments.output):
        model.save_task(name, arguments.output)
    report({"task": name, "output": str(arguments.output)})
