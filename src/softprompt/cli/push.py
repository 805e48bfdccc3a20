"""`softprompt push`"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from softprompt.cli.console import report
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, metavar="FILE", help="a prompt file")
    add("repository", metavar="OWNER/NAME")
    add("--public", action="store_true", help="default: a private repository")
    add("--backbone", metavar="NAME", help="the Hub name of a model that came from a folder")


def run(arguments: Namespace) -> None:
    file = PromptFile.read(arguments.file)
    revision = hub.push(file, arguments.repository, not arguments.public, arguments.backbone)
    report({"repository": arguments.repository, "revision": revision})
