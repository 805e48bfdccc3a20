"""`softprompt search`: find a template and label words for a few labelled rows."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from softprompt.cli import guess, options
from softprompt.cli.common import build_encoder, open_model
from softprompt.cli.console import report, say
from softprompt.errors import SoftpromptError
from softprompt.files.atomic import check_new_folder, lock_output
from softprompt.files.prompt_file import check_prompt_output
from softprompt.tasks import Label, Task

if TYPE_CHECKING:
    from softprompt.recipes import Trial


def add_arguments(command: ArgumentParser) -> None:
    options.add_backbone_options(command, "a Hub name or folder", required=True)
    add = command.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help=f"labelled rows: {options.DATA}")
    options.add_prompt_output_option(command)
    options.add_validation_options(
        command, "rows that judge the candidates (default: half of the data)"
    )
    options.add_data_options(command)
    options.add_template_option(command)
    options.add_task_options(command)
    add("--templates", type=int, default=4, metavar="N", help="generated ones to try (default: 4)")
    add("--words", type=int, default=4, metavar="N", help="sets of label words to try (default: 4)")
    add("--draws", type=int, metavar="N", help="also try similar demonstrations, over N draws")
    add("--generator", metavar="NAME", help="the T5 that writes templates (default: t5-base)")
    add(
        "--method",
        choices=[*options.METHODS, "none"],
        help="what each candidate learns (default: prefix)",
    )
    add("--length", type=int, metavar="N", help="learned tokens (default: set by the method)")
    add("--tune", type=Path, metavar="FOLDER", help="tune the backbone instead, and save it here")
    add("--steps", type=int, metavar="N", help="for each candidate (default: 40)")


def run(arguments: Namespace) -> None:
    _check_outputs(arguments)
    with lock_output(arguments.output):
        _search(arguments)


def _search(arguments: Namespace) -> None:
    rows, target = guess.read_examples(arguments, arguments.data, [arguments.template])
    task = guess.infer_task(arguments, rows, target, arguments.template)
    if not task.labels:
        raise SoftpromptError("The search is for tasks with labels. Name them with --labels.")
    guess.check_rows(task, rows)
    validation = guess.read_validation(arguments, task)

    from softprompt.recipes import save_backbone, search

    model = open_model(arguments)
    task = guess.adapt_template(arguments, task, model)
    learns_prompt = not arguments.tune and arguments.method != "none"
    encoder = build_encoder(arguments, model) if learns_prompt else None
    optional = {option: getattr(arguments, option) for option in ("steps", "generator", "draws")}
    name = arguments.output.stem
    found = search(
        model,
        name,
        task,
        rows,
        validation,
        encoder=encoder,
        tune=bool(arguments.tune),
        templates=arguments.templates,
        words=arguments.words,
        seed=arguments.seed,
        report=_print_trial,
        **{option: value for option, value in optional.items() if value is not None},
    )
    model = save_backbone(found.model, arguments.tune) if arguments.tune else found.model
    model.save_task(name, arguments.output)
    best = found.best
    say("The same rows chose this prompt and scored it, so expect less of it on new rows.")
    report(
        {
            "task": name,
            "output": str(arguments.output),
            "template": best.task.template,
            "labels": _label_words(best.task),
            "draws": best.task.draws,
            **best.scores,
        }
    )


def _check_outputs(arguments: Namespace) -> None:
    output, folder = arguments.output, arguments.tune
    check_prompt_output(output, [arguments.data, arguments.validation])
    if not folder:
        return
    if arguments.method or arguments.length:
        raise SoftpromptError("--tune learns no prompt. Leave out --method and --length.")
    if folder.resolve() in output.resolve().parents:
        raise SoftpromptError(f"--tune's folder is for the model. Put {output.name} beside it.")
    check_new_folder(folder)


def _label_words(task: Task) -> dict[Label, str]:
    return {label: synonyms[0] for label, synonyms in task.verbalizer.items()}


def _print_trial(trial: "Trial") -> None:
    scores = ", ".join(f"{metric} {value:.3f}" for metric, value in trial.scores.items())
    words = "/".join(_label_words(trial.task).values())
    note = ", with demonstrations" if trial.task.draws else ""
    say(f"{scores}: {trial.task.template!r}, {words!r}{note}")
