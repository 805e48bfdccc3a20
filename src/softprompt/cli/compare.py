"""`softprompt compare`"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from softprompt.cli import guess, options
from softprompt.cli.common import open_backbone
from softprompt.cli.console import report, say
from softprompt.errors import SoftpromptError
from softprompt.files import charts, hub
from softprompt.files.prompt_file import PromptFile
from softprompt.recipes import comparison
from softprompt.tasks import Task


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(
        command, "a Hub name or folder (default: the one that a --prompt names)"
    )
    add = command.add_argument
    count, repeated = partial(add, type=int, metavar="N"), partial(add, action="append", default=[])
    add(
        "--data",
        type=Path,
        required=True,
        metavar="FILE",
        help=f"the rows to score: {options.DATA}",
    )
    repeated(
        "--template",
        type=options.typed_text,
        metavar="TEXT",
        help=f"{options.TEMPLATE}; repeat it for several",
    )
    repeated("--prompt", metavar="FILE", help=f"{options.PROMPT} to show beside them; repeat it")
    options.add_task_options(command)
    add("--pool", type=Path, metavar="FILE", help="other rows, to draw demonstrations from")
    count("--shots", nargs="+", help="numbers of demonstrations (default: 0; with a pool, 0 4)")
    count("--sets", default=5, help="draws of demonstrations (default: 5)")
    count("--orders", default=2, help="orders of each draw (default: 2)")
    add("--calibrate", action="store_true", help="also score each with calibration")
    add("--plot", type=Path, metavar="IMAGE", help="draw a box plot")
    add("--json", action="store_true", help="print every score, in place of the table")


def run(arguments: Namespace) -> None:
    if arguments.plot:
        charts.check_path(arguments.plot)
    files = [PromptFile.read(hub.locate(source)) for source in arguments.prompt]
    rows = guess.read(arguments, arguments.data, arguments.template)
    shots = arguments.shots or ([0, 4] if arguments.pool else [0])
    if any(shots) and (not arguments.pool or arguments.pool.resolve() == arguments.data.resolve()):
        raise SoftpromptError("Demonstrations need a --pool of rows other than those of --data.")
    pool = arguments.pool and guess.read(arguments, arguments.pool, arguments.template)

    groups: dict[str, Sequence[Task | str]] = {}
    for template in arguments.template or [None]:
        task = guess.task(arguments, [*rows, *(pool or ())], template)
        for count in shots:
            tasks = comparison.variants(
                task, pool, count, arguments.sets, arguments.orders, arguments.seed
            )
            title = f"{task.template!r}, {count}-shot"
            groups[title] = tasks
            if arguments.calibrate:
                groups[f"{title}, calibrated"] = [own.replace(calibrate=True) for own in tasks]
    named = files[0].backbone.name if files else ""
    model = open_backbone(named, arguments.data, arguments)
    for source, file in zip(arguments.prompt, files, strict=True):
        groups[repr(source)] = [model.load_task(file, source, replace=True)]

    scores = comparison.compare(model, rows, groups, progress=True)
    say(f"Metric:   {(metric := comparison.metric_of(task).__name__)}")
    if arguments.json:
        report(scores)
    else:
        print(comparison.table(scores))
    if arguments.plot:
        comparison.box_plot(scores, arguments.plot, metric)
        say(f"Drew {arguments.plot}.")
