"""`softprompt import`: make a prompt file of a PEFT folder or an array."""

from argparse import ArgumentParser, Namespace

from softprompt.cli import guess, options
from softprompt.cli.common import open_backbone
from softprompt.cli.console import report
from softprompt.files import hub, peft
from softprompt.files.atomic import lock_output
from softprompt.files.prompt_file import check_prompt_output
from softprompt.tasks import Task


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("source", metavar="SOURCE", help="a PEFT folder or its Hub id, or a .npy file")
    add(
        "--output",
        type=options.file_path,
        required=True,
        metavar="FILE",
        help="the prompt file to write",
    )
    add(
        "--template",
        type=options.typed_text,
        required=True,
        metavar="TEXT",
        help=f"as it was trained: {options.TEMPLATE}",
    )
    add("--labels", nargs="+", metavar="NAME[=WORD]", help="default: the task generates text")
    add("--target", metavar="COLUMN", help="where `evaluate` will find the answers")
    add("--same-backbone", action="store_true", help="--model is the one that the folder names")
    options.add_backbone_options(command)


def run(arguments: Namespace) -> None:
    path = hub.locate(arguments.source)
    check_prompt_output(arguments.output, [path, path / peft.WEIGHTS_NAME, path / peft.CONFIG_NAME])
    labels = guess.given_labels(arguments.labels) if arguments.labels else None
    task = Task(arguments.template, labels, arguments.target)
    model = open_backbone(peft.backbone_name(path), path, arguments)
    name = model.load_task(path, arguments.output.stem, task, same_backbone=arguments.same_backbone)
    with lock_output(arguments.output):
        model.save_task(name, arguments.output)
    report({"task": name, "output": str(arguments.output)})
