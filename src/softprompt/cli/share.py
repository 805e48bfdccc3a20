"""`softprompt export` and `softprompt import`"""

from argparse import Namespace

from softprompt.cli import guess
from softprompt.cli.common import open_backbone, open_prompts
from softprompt.cli.console import report
from softprompt.errors import SoftpromptError
from softprompt.files import hub, peft
from softprompt.files.prompt_file import PromptFile, check_prompt_output
from softprompt.tasks import Task


def export(arguments: Namespace) -> None:
    path = hub.locate(arguments.file)
    file = PromptFile.read(path)
    if arguments.output.resolve() == path.resolve():
        raise SoftpromptError(f"--output would overwrite {path}. Name a folder or a .npy file.")
    open_prompts({file.name: file}, arguments).export_task(file.name, arguments.output)
    report({"output": str(arguments.output), "template": file.task.template})


def import_(arguments: Namespace) -> None:
    path = hub.locate(arguments.source)
    check_prompt_output(arguments.output, [path, path / peft.WEIGHTS, path / peft.CONFIG])
    labels = arguments.labels and guess.given_labels(arguments.labels)
    task = Task(arguments.template, labels, arguments.target)
    model = open_backbone(peft.backbone_name(path), path, arguments)
    name = model.load_task(path, arguments.output.stem, task, same_backbone=arguments.same_backbone)
    model.save_task(name, arguments.output)
    report({"task": name, "output": str(arguments.output)})
