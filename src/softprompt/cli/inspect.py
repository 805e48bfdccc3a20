"""`softprompt inspect`: show what prompt files hold. Only `--words` needs the model, or torch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from softprompt.cli import options
from softprompt.cli.console import report, say, show
from softprompt.errors import SoftpromptError
from softprompt.files import hub, similarity
from softprompt.files.card import Summary, describe, format_summary
from softprompt.files.prompt_file import PromptFile


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("files", nargs="+", metavar="FILE", help=options.PROMPT)
    add("--json", action="store_true", help="print a JSON line for each file")
    add("--words", action="store_true", help="show each embedding's nearest words; loads the model")
    add("--similarity", type=Path, metavar="IMAGE", help="draw how alike the prompts are")
    options.add_backbone_options(command)


def run(arguments: Namespace) -> None:
    files, summaries, errors = [], [], []
    for source in arguments.files:
        try:
            path = hub.locate(source)
            file = PromptFile.read(path)
        except SoftpromptError as error:  # One bad file shouldn't hide the others.
            errors.append(str(error))
            continue
        files.append(file)
        summaries.append({"file": source, **describe(file), "bytes": path.stat().st_size})
    if files:
        _show(summaries, files, arguments)
    if errors:
        raise SoftpromptError("\nerror: ".join(errors))


def _show(summaries: list[Summary], files: list[PromptFile], arguments: Namespace) -> None:
    if arguments.similarity:
        _add_similarity(summaries, files, arguments.similarity)
    if arguments.words:
        _add_words(summaries, files, arguments)
    if arguments.json:
        for summary in summaries:
            report(summary)
    else:
        show("\n\n".join(map(format_summary, summaries)))


def _add_similarity(summaries: list[Summary], files: list[PromptFile], image: Path) -> None:
    table = similarity.similarities(files)
    similarity.draw(table, [file.name for file in files], image)
    say(f"Drew {image}.")
    for summary, row in zip(summaries, table.round(3).tolist(), strict=True):
        summary["similarity"] = row


def _add_words(summaries: list[Summary], files: list[PromptFile], arguments: Namespace) -> None:
    if not any("embeddings" in file.tensors for file in files):
        raise SoftpromptError(
            f"{files[0].name!r} has no learned embeddings, and only those have nearest words. "
            "Use --words with prompt tuning or P-tuning."
        )
    from softprompt.cli.common import open_prompts
    from softprompt.recipes import nearest_words

    # Numbered, since two files may have been saved under one name.
    files_by_name = {str(number): file for number, file in enumerate(files)}
    model = open_prompts(files_by_name, arguments)
    for summary, (name, file) in zip(summaries, files_by_name.items(), strict=True):
        if "embeddings" in file.tensors:
            for number, words in enumerate(nearest_words(model, name), 1):
                summary[f"token {number}"] = words
