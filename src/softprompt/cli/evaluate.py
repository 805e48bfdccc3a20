"""`softprompt evaluate`: score a prompt on rows that hold their answers."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from softprompt.cli import options
from softprompt.cli.common import decoding, open_prompts, suggest_int8, with_answering_options
from softprompt.cli.console import is_main, report, say, show
from softprompt.data.records import row_locations
from softprompt.data.sources import read_labelled_rows
from softprompt.errors import SoftpromptError
from softprompt.files import charts, hub
from softprompt.files.prompt_file import PromptFile
from softprompt.tasks.rows import map_rows

if TYPE_CHECKING:
    from softprompt.report import Report


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--prompt", required=True, metavar="FILE", help=options.PROMPT)
    options.add_inference_options(command)
    add(
        "--report",
        nargs="?",
        const="text",
        choices=["text", "json"],
        help="print each label's scores, the confusions and the worst errors, not just the metrics",
    )
    add("--plot", type=options.file_path, metavar="IMAGE", help="draw that report")
    add(
        "--wanted-accuracy",
        type=options.share,
        metavar="P",
        help="find the lowest --threshold at which the answers given are this accurate",
    )


def run(arguments: Namespace) -> None:
    if arguments.plot:
        charts.check_path(arguments.plot)
    [file] = with_answering_options([PromptFile.read(hub.locate(arguments.prompt))], arguments)
    if arguments.wanted_accuracy is not None and not file.task.scored:
        raise SoftpromptError(
            f"--wanted-accuracy finds a threshold on labels' probabilities, but {file.name!r} "
            "gives none. Use --report to see its errors."
        )
    rows = read_labelled_rows(options.data_file(arguments), file.task)
    if not rows:
        raise SoftpromptError(f"{arguments.data} has no rows.")
    map_rows(file.task.check_row, rows, row_locations(rows))  # Before the model is loaded.
    model = open_prompts({file.name: file}, arguments)
    suggest_int8(model, arguments, len(rows))
    say(f"Evaluating {file.name} on {len(rows):,} rows.")
    if arguments.report or arguments.plot or arguments.wanted_accuracy is not None:
        _give_report(model.report(rows, **decoding(arguments)), arguments)
    else:
        report(model.evaluate(rows, **decoding(arguments)))


def _give_report(result: "Report", arguments: Namespace) -> None:
    values: dict[str, object] = dict(result.metrics)
    if arguments.report == "json":
        values = result.to_dict()
    if arguments.wanted_accuracy is not None:
        values["threshold"] = _find_threshold(result, arguments.wanted_accuracy)
    if arguments.report == "text":
        show(result)
    else:
        report(values)
    if arguments.plot and is_main():
        result.plot(arguments.plot)
        say(f"Drew {arguments.plot}.")


def _find_threshold(result: "Report", accuracy: float) -> float | None:
    point = result.threshold_for(accuracy)
    if point is None:
        say(f"No threshold gives an accuracy of {accuracy:g} on these rows.")
        return None
    say(
        f"With --threshold {point.threshold}, {point.coverage:.1%} of these rows are answered, "
        f"and {point.accuracy:.1%} of those answers are right."
    )
    return point.threshold
