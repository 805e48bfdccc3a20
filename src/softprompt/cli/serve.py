"""`softprompt serve`"""

import logging
import os
import signal
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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
        from softprompt.serve import Limits, PromptFolder, access, create_app, http_server
    except ImportError as error:
        raise missing_packages("Serving", "fastapi", "uvicorn", "prometheus-client") from error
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
    port = require_count("--port", arguments.port, 0, 65535)
    with http_server.bind(host, port) as listener, _logging_to_stderr():
        model = _open_commonest_backbone(arguments)
        folder = PromptFolder(model, arguments.folder)
        if folder.num_skipped and not folder.names():
            raise SoftpromptError(
                f"No prompt in {arguments.folder} can be used with this backbone."
            )
        app = create_app(model, api_key, limits, folder=folder)
        listener.listen(2048)
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        say(f"Serving {format_list(folder.names())} at {url}")
        # uvicorn finishes what it has accepted, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda *_: None)
        http_server.create_server(app).run([listener])


def _open_commonest_backbone(arguments: Namespace) -> "PromptModel":
    """The model that `--model` names or, without it, that most of the folder's files name."""
    from softprompt.files.prompt_file import PromptFile, prompt_paths

    folder: Path = arguments.folder
    backbone_names: Counter[str] = Counter()
    errors = []
    for path in prompt_paths(folder):
        try:
            backbone_names[PromptFile.read(path).backbone.name] += 1
        except SoftpromptError as error:
            errors.append(error)
    if backbone_names:
        [(commonest_name, _)] = backbone_names.most_common(1)
        return open_backbone(commonest_name, folder, arguments)
    if arguments.model:
        return open_backbone(arguments.model, folder, arguments)
    for skipped in errors:
        say(f"Skipped: {skipped}")
    raise SoftpromptError(
        f"Expected a folder of .safetensors prompt files, but {folder} has none. "
        "To start with no task and add files later, name the backbone with --model."
    )


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("softprompt.serve")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
