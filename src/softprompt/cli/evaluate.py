"""`softprompt evaluate`"""

from argparse import ArgumentParser, Namespace

from softprompt.cli import options
from softprompt.cli.common import decoding, open_prompts
from softprompt.cli.console import report, say
from softprompt.data.sources import read_rows
from softprompt.errors import SoftpromptError
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("--prompt", required=True, metavar="FILE", help=options.PROMPT)
    options.add_inference_options(command)


def run(arguments: Namespace) -> None:
    file = PromptFile.read(hub.locate(arguments.prompt))
    if not (rows := read_rows(arguments.data, file.task.needs)):
        raise SoftpromptError(f"{arguments.data} has no rows.")
    model = open_prompts({file.name: file}, arguments)
    say(f"Evaluating {file.name} on {len(rows):,} rows.")
    report(model.evaluate(rows, **decoding(arguments)))
