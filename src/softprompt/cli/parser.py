"""The list of commands. Each one's module holds its own arguments."""

import keyword
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from softprompt import __version__

COMMANDS = {
    "train": "learn a prompt from a data file",
    "write": "save a hard prompt, with nothing learned",
    "compare": "score wordings, demonstrations and prompts",
    "search": "find a template and label words for a few rows",
    "predict": "answer each row of a file",
    "evaluate": "score a prompt on rows that hold their answers",
    "inspect": "show what prompt files hold",
    "serve": "serve a folder of prompts over HTTP",
    "export": "write a prompt as a PEFT folder or a .npy array",
    "import": "make a prompt file of a PEFT folder or a .npy array",
    "push": "put a prompt and its card on the Hugging Face Hub",
    "demo": "learn intents, tags and entities from bundled tickets",
}


def build_parser(argv: Sequence[str]) -> ArgumentParser:
    """A parser for these words. Only the command that they name is imported."""
    parser = ArgumentParser(
        "softprompt", description="Teach a frozen language model a task by learning only a prompt."
    )
    parser.add_argument("--version", action="version", version=f"softprompt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if name in argv[:1]:
            module_name = f"{name}_" if keyword.iskeyword(name) else name
            module = import_module(f"softprompt.cli.{module_name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
