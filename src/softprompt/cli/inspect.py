"""`softprompt inspect`. Only `--words` needs the model, or torch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from softprompt.cli import options
from softprompt.cli.console import report, say
from softprompt.errors import SoftpromptError
from softprompt.files import hub, similarity
from softprompt.files.card import as_text, describe
from softprompt.files.prompt_file import PromptFile


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("files", nargs="+", metavar="FILE", help=options.PROMPT)
    add("--json", action="store_true", help="print a JSON line for each file")
    add("--words", action="store_true", help="show each embedding's nearest words; loads the model")
    add("--similarity", type=Path, metavar="IMAGE", help="draw how alike the prompts are")
    options.add_backbone_options(command)


def run(arguments: Namespace) -> None:
    files, facts, errors = [], [], []
    for source in arguments.files:
        try:
            files.append(PromptFile.read(path := hub.locate(source)))
            facts.append({"file": source, **describe(files[-1]), "bytes": path.stat().st_size})
        except SoftpromptError as error:  # One bad file shouldn't hide the others.
            errors.append(str(error))
    if files:
        _show(facts, files, arguments)
    if errors:
        raise SoftpromptError("\nerror: ".join(errors))


def _show(facts: list[dict[str, Any]], files: list[PromptFile], arguments: Namespace) -> None:
    if arguments.similarity:
        table = similarity.similarities(files)
        similarity.draw(table, [file.name for file in files], arguments.similarity)
        say(f"Drew {arguments.similarity}.")
        for own, row in zip(facts, table.round(3).tolist(), strict=True):
            own["similarity"] = row
    if arguments.words:
        _add_words(facts, files, arguments)
    if arguments.json:
        for own in facts:
            report(own)
    else:
        print("\n\n".join(map(as_text, facts)))


def _add_words(facts: list[dict[str, Any]], files: list[PromptFile], arguments: Namespace) -> None:
    if not any("embeddings" in file.tensors for file in files):
        raise SoftpromptError(
            f"{files[0].name!r} has no learned embeddings, and only those have nearest words. "
            "Use --words with prompt tuning or P-tuning."
        )
    from softprompt.cli.common import open_prompts
    from softprompt.recipes.words import nearest_words

    names = [str(number) for number in range(len(files))]
    model = open_prompts(dict(zip(names, files, strict=True)), arguments)
    for own, name, file in zip(facts, names, files, strict=True):
        if "embeddings" in file.tensors:
            own |= {f"token {n}": row for n, row in enumerate(nearest_words(model, name), 1)}
