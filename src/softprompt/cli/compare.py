"""`softprompt compare`"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from softprompt.cli import guess
from softprompt.cli.common import open_backbone
from softprompt.cli.console import report, say
from softprompt.errors import SoftpromptError
from softprompt.files import charts, hub
from softprompt.files.data import read_rows
from softprompt.files.prompt_file import PromptFile
from softprompt.recipes import comparison
from softprompt.tasks import Task


def run(arguments: Namespace) -> None:
    if arguments.plot:
        charts.check_path(arguments.plot)
    paths = [hub.locate(source) for source in arguments.prompt]
    files = [PromptFile.read(path) for path in paths]
    rows = read_rows(arguments.data, ["text", arguments.target or "label"])
    if not rows:
        raise SoftpromptError(f"{arguments.data} has no rows.")
    shots = arguments.shots or ([0, 4] if arguments.pool else [0])
    if any(shots) and (not arguments.pool or arguments.pool.resolve() == arguments.data.resolve()):
        raise SoftpromptError("Demonstrations need a --pool of rows other than those of --data.")
    pool = arguments.pool and read_rows(arguments.pool, ["text", arguments.target or "label"])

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
    model = open_backbone(named, Path(arguments.data), arguments)
    for source, path in zip(arguments.prompt, paths, strict=True):
        groups[repr(source)] = [model.load_task(path, source, replace=True)]

    scores = comparison.compare(model, rows, groups, progress=True)
    if arguments.json:
        report(scores)
    else:
        print(comparison.table(scores))
    if arguments.plot:
        comparison.box_plot(scores, arguments.plot)
        say(f"Drew {arguments.plot}.")
