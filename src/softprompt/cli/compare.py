"""`softprompt compare`: score wordings, demonstrations and saved prompts on the same rows."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from softprompt.cli import guess, options
from softprompt.cli.common import open_backbone
from softprompt.cli.console import report, say, show
from softprompt.errors import SoftpromptError
from softprompt.files import charts, hub
from softprompt.files.prompt_file import PromptFile
from softprompt.tasks import Task
from softprompt.tasks.rows import Row


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(
        command, "a Hub name or folder (default: the one that a --prompt names)"
    )
    add = command.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help=f"rows to score: {options.DATA}")
    options.add_data_options(command)
    add(
        "--template",
        type=options.typed_text,
        action="append",
        default=[],
        metavar="TEXT",
        help=f"{options.TEMPLATE}; repeat it for several",
    )
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="FILE",
        help=f"{options.PROMPT} to show beside them; repeat it for several",
    )
    options.add_task_options(command)
    add("--pool", type=Path, metavar="FILE", help="other rows, to draw demonstrations from")
    add(
        "--shots",
        type=int,
        nargs="+",
        metavar="N",
        help="numbers of demonstrations (default: 0; with a pool, 0 4)",
    )
    add("--sets", type=int, default=5, metavar="N", help="draws of demonstrations (default: 5)")
    add("--orders", type=int, default=2, metavar="N", help="orders of each draw (default: 2)")
    add("--calibrate", action="store_true", help="also score each with calibration")
    add("--plot", type=options.file_path, metavar="IMAGE", help="draw a box plot")
    add("--json", action="store_true", help="print every score, in place of the table")


def run(arguments: Namespace) -> None:
    if arguments.plot:
        charts.check_path(arguments.plot)
    files = [PromptFile.read(hub.locate(source)) for source in arguments.prompt]
    if not (arguments.model or files):
        raise SoftpromptError("Name the backbone with --model, or give a --prompt that names it.")
    rows, target = guess.read_examples(arguments, arguments.data, arguments.template)
    shots = arguments.shots or ([0, 4] if arguments.pool else [0])
    if any(shots) and (not arguments.pool or arguments.pool.resolve() == arguments.data.resolve()):
        raise SoftpromptError("Demonstrations need a --pool of rows other than those of --data.")
    pool: list[Row] = []
    if arguments.pool:
        pool, _ = guess.read_examples(arguments, arguments.pool, arguments.template)
    tasks = [
        guess.infer_task(arguments, rows + pool, target, template)
        for template in arguments.template or [None]
    ]
    for task in tasks:
        guess.check_rows(task, rows + pool)

    from softprompt.recipes import comparison

    backbone_name, named_by = (files[0].backbone.name, files[0].path) if files else ("", None)
    model = open_backbone(backbone_name, named_by, arguments)
    tasks = [guess.adapt_template(arguments, task, model) for task in tasks]
    groups: dict[str, Sequence[Task | str]] = {}
    for task in tasks:
        for count in shots:
            variants = comparison.variants(
                task, pool, count, arguments.sets, arguments.orders, arguments.seed
            )
            title = f"{task.template!r}, {count}-shot"
            groups[title] = variants
            if arguments.calibrate:
                calibrated = [variant.replace(calibrate=True) for variant in variants]
                groups[f"{title}, calibrated"] = calibrated
    for source, file in zip(arguments.prompt, files, strict=True):
        groups[repr(source)] = [model.load_task(file, source, replace=True)]

    scores = comparison.compare(model, rows, groups, progress=True)
    metric = comparison.metric_of(tasks[0]).__name__
    say(f"Metric:   {metric}")
    if arguments.json:
        report(scores)
    else:
        show(comparison.table(scores))
    if arguments.plot:
        comparison.box_plot(scores, arguments.plot, metric)
        say(f"Drew {arguments.plot}.")
