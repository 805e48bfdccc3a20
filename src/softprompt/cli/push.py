"""`softprompt push`"""

from argparse import Namespace

from softprompt.cli.console import report
from softprompt.files import hub
from softprompt.files.prompt_file import PromptFile


def run(arguments: Namespace) -> None:
    file = PromptFile.read(arguments.file)
    revision = hub.push(file, arguments.repository, not arguments.public, arguments.backbone)
    report({"repository": arguments.repository, "revision": revision})
