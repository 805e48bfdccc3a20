"""`softprompt export`: write a prompt file as a PEFT folder or an array."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from softprompt.cli import options
from softprompt.cli.common import open_prompts
from softprompt.cli.console import report
from softprompt.errors import SoftpromptError
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", help=options.PROMPT)
    add("--output", type=Path, required=True, metavar="PATH", help="a PEFT folder, or a .npy file")
    options.add_backbone_options(command)


def run(arguments: Namespace) -> None:
    path = hub.locate(arguments.file)
    file = PromptFile.read(path)
    if arguments.output.resolve() == path.resolve():
        raise SoftpromptError(f"--output would overwrite {path}. Name a folder or a .npy file.")
    model = open_prompts({file.name: file}, arguments)
    model.export_task(file.name, arguments.output)
    report({"output": str(arguments.output), "template": file.task.template})
