"""`softprompt push`: put a prompt file and its card on the Hugging Face Hub."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from softprompt.cli.console import report
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, metavar="FILE", help="a prompt file")
    add("repository", metavar="OWNER/NAME")
    add("--public", action="store_true", help="make the repository public, with its history")
    add("--backbone", metavar="NAME", help="the Hub name of a model that came from a folder")
    add("--embedder", metavar="NAME", help="likewise, for the encoder that picks demonstrations")


def run(arguments: Namespace) -> None:
    file = PromptFile.read(arguments.file)
    revision = hub.push(
        file,
        arguments.repository,
        private=not arguments.public,
        backbone=arguments.backbone,
        embedder=arguments.embedder,
    )
    report({"repository": arguments.repository, "revision": revision})
