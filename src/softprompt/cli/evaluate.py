"""`softprompt evaluate`: score a prompt on rows that hold their answers."""

from argparse import ArgumentParser, Namespace

from softprompt.cli import options
from softprompt.cli.common import decoding, open_prompts
from softprompt.cli.console import report, say
from softprompt.data.records import row_locations
from softprompt.data.sources import read_labelled_rows
from softprompt.errors import SoftpromptError
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile
from softprompt.tasks.rows import map_rows


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("--prompt", required=True, metavar="FILE", help=options.PROMPT)
    options.add_inference_options(command)


def run(arguments: Namespace) -> None:
    file = PromptFile.read(hub.locate(arguments.prompt))
    rows = read_labelled_rows(options.data_file(arguments), file.task)
    if not rows:
        raise SoftpromptError(f"{arguments.data} has no rows.")
    map_rows(file.task.check_row, rows, row_locations(rows))  # Before the model is loaded.
    model = open_prompts({file.name: file}, arguments)
    say(f"Evaluating {file.name} on {len(rows):,} rows.")
    report(model.evaluate(rows, **decoding(arguments)))
