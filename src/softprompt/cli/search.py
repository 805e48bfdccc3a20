"""`softprompt search`"""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from softprompt.cli import guess, options
from softprompt.cli.common import encoder
from softprompt.cli.console import report, say
from softprompt.errors import SoftpromptError
from softprompt.files.atomic import check_new_folder
from softprompt.files.prompt_file import check_prompt_output
from softprompt.model import PromptModel
from softprompt.recipes.contest import Trial
from softprompt.recipes.searching import search


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "a Hub name or folder", required=True)
    add = command.add_argument
    file, count = (
        partial(add, type=options.file_path, metavar="FILE"),
        partial(add, type=int, metavar="N"),
    )
    file("--data", required=True, help=f"labelled rows: {options.DATA}")
    file("--output", required=True, help="the prompt file to write")
    file("--validation", help="rows that judge the candidates (default: half of the data)")
    options.add_template_option(command)
    options.add_task_options(command)
    count("--templates", default=4, help="how many generated ones to try (default: 4)")
    count("--words", default=4, help="how many sets of label words to try (default: 4)")
    count("--draws", help="also try similar demonstrations, averaged over N draws")
    add("--generator", metavar="NAME", help="the T5 that writes templates (default: t5-base)")
    add(
        "--method",
        choices=[*options.METHODS, "none"],
        help="what each candidate learns (default: prefix)",
    )
    count("--length", help="learned tokens (default: the method's own)")
    add("--tune", type=Path, metavar="FOLDER", help="tune the backbone instead, and save it here")
    count("--steps", help="for each candidate (default: 40)")
    command.set_defaults(before_bos=False)


def run(arguments: Namespace) -> None:
    output, folder = arguments.output, arguments.tune
    check_prompt_output(output, [arguments.data, arguments.validation])
    if folder:
        if arguments.method or arguments.length:
            raise SoftpromptError("--tune learns no prompt. Leave out --method and --length.")
        if folder.resolve() in output.resolve().parents:
            raise SoftpromptError(f"--tune's folder is for the model. Put {output.name} beside it.")
        check_new_folder(folder)
    rows = guess.read(arguments, arguments.data, [arguments.template])
    task = guess.task(arguments, rows, arguments.template)
    if not task.labels:
        raise SoftpromptError("The search is for tasks with labels. Name them with --labels.")
    given = {name: getattr(arguments, name) for name in ("steps", "generator", "draws")}
    found = search(
        PromptModel.from_pretrained(arguments.model, arguments.dtype, arguments.device),
        output.stem,
        task,
        rows,
        arguments.validation,
        encoder=None if folder or arguments.method == "none" else encoder(arguments),
        tune=bool(folder),
        templates=arguments.templates,
        words=arguments.words,
        seed=arguments.seed,
        report=_tell,
        **{name: value for name, value in given.items() if value is not None},
    )
    model = found.model
    if folder:
        from softprompt.training.full_tuning import save_backbone

        model = save_backbone(model, folder)
    model.save_task(output.stem, output)
    report({"task": output.stem, "output": str(output), **_facts(found.best)})


def _facts(trial: Trial) -> dict[str, Any]:
    task = trial.task
    words = {label: own[0] for label, own in task.verbalizer.items()}
    return {"template": task.template, "labels": words, "draws": task.draws, **trial.scores}


def _tell(trial: Trial) -> None:
    task, scores = trial
    figures = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
    words = "/".join(own[0] for own in task.verbalizer.values())
    say(f"{figures}: {task.template!r}, {words!r}" + ", with demonstrations" * bool(task.draws))
