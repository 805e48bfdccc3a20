"""`softprompt serve`"""

import os
import signal
from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from softprompt.cli import options
from softprompt.cli.common import open_backbone
from softprompt.cli.console import say
from softprompt.errors import (
    SoftpromptError,
    format_list,
    missing_packages,
    require_count,
    short_repr,
)

if TYPE_CHECKING:
    from softprompt.model import PromptModel

KEY_VARIABLE = "SOFTPROMPT_API_KEY"


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("folder", type=Path, metavar="FOLDER", help="each .safetensors file in it is a task")
    add("--host", default="127.0.0.1", help="default: %(default)s; others need an API key")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 picks a free one")
    add("--api-key", metavar="KEY", help="default: $SOFTPROMPT_API_KEY, which `ps` doesn't show")
    limit = partial(command.add_argument_group("limits").add_argument, type=int, metavar="N")
    limit("--max-body-bytes", help="of a request (default: 1 MiB)")
    limit("--max-rows", help="in a request (default: 256)")
    limit("--max-new-tokens", help="for a row (default: 512)")
    limit("--max-beams", help="default: 8")
    limit("--max-queue", help="rows that are waiting or running (default: 1,024)")
    options.add_backbone_options(command)


def run(arguments: Namespace) -> None:
    try:
        from softprompt.serve import Limits, access, create_app, http_server
    except ImportError as error:
        raise missing_packages("Serving", "fastapi", "uvicorn") from error
    host = arguments.host
    api_key = arguments.api_key or os.environ.get(KEY_VARIABLE) or None
    if api_key is None and not access.is_loopback(host):
        raise SoftpromptError(
            f"Other machines could reach {short_repr(host)}, so it needs an API key. "
            f"Set {KEY_VARIABLE}."
        )
    given = {field.name: getattr(arguments, f"max_{field.name}") for field in fields(Limits)}
    limits = Limits(**{name: value for name, value in given.items() if value is not None})
    # The port is taken before the model loads, so that one in use is found at once.
    with http_server.bind(host, require_count("--port", arguments.port, 0, 65535)) as listener:
        model, num_skipped = _load_folder(arguments)
        app = create_app(model, api_key, limits, num_skipped)
        listener.listen(2048)
        address = f"[{host}]" if ":" in host else host
        say(f"Serving {format_list(model.tasks)} at http://{address}:{listener.getsockname()[1]}")
        # uvicorn finishes what it has accepted, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda *_: None)
        http_server.create_server(app).run([listener])


def _load_folder(arguments: Namespace) -> tuple["PromptModel", int]:
    """The model with a task for each usable file, and the number of files that were skipped.

    Each task is named after its file, since two files can't share that name.
    """
    from softprompt.files.prompt_file import PromptFile, prompt_paths

    folder: Path = arguments.folder
    paths = prompt_paths(folder)
    backbone_names: dict[Path, str] = {}
    for path in paths:
        try:
            backbone_names[path] = PromptFile.read(path).backbone.name
        except SoftpromptError as error:
            say(f"Skipped: {error}")
    if not backbone_names:
        raise SoftpromptError(
            f"Expected a folder of .safetensors prompt files, but {folder} has none."
        )
    [(commonest_name, _)] = Counter(backbone_names.values()).most_common(1)
    model = open_backbone(commonest_name, folder, arguments)
    for path in backbone_names:
        try:
            _load_and_warm_up(model, path)
        except SoftpromptError as error:
            say(f"Skipped: {error}")
    if not model.tasks:
        raise SoftpromptError(f"No prompt in {folder} can be used with this backbone.")
    return model, len(paths) - len(model.tasks)


def _load_and_warm_up(model: "PromptModel", path: Path) -> None:
    """Finite tensors can still overflow, which one row shows. It also fills the prefix cache."""
    name = model.load_task(path, path.stem)
    try:
        model.predict([model.tasks[name].sample_row()], name, max_new_tokens=1, min_new_tokens=0)
    except SoftpromptError as error:
        model.remove_task(name)
        raise SoftpromptError(f"Can't use {path}: {error}") from None
