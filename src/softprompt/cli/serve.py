"""`softprompt serve`"""

import os
import signal
import socket
from argparse import ArgumentParser, Namespace
from collections import Counter
from functools import partial
from pathlib import Path

from softprompt.cli import options
from softprompt.cli.common import open_backbone
from softprompt.cli.console import say
from softprompt.errors import SoftpromptError, format_list, require_count, short_repr
from softprompt.files.identity import Identity
from softprompt.files.prompt_file import PromptFile, prompt_paths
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
        import uvicorn

        from softprompt.serve import Limits, access, create_app
    except ImportError as error:
        raise SoftpromptError(
            f"Serving needs {error.name}. Install the extra: pip install '.[serve]'."
        ) from error
    host, key = arguments.host, arguments.api_key or os.environ.get(KEY_VARIABLE) or None
    if key is None and not access.is_loopback(host):
        raise SoftpromptError(
            f"Other machines could reach {short_repr(host)}, so it needs an API key. Set {KEY_VARIABLE}."
        )
    given = {name: getattr(arguments, f"max_{name}") for name in vars(Limits())}
    limits = Limits(**{name: value for name, value in given.items() if value is not None})
    with _bind(host, require_count("--port", arguments.port, 0, 65535)) as listener:
        model, skipped = _load(arguments)
        app = create_app(model, key, limits, skipped)
        listener.listen(2048)
        address = f"[{host}]" if ":" in host else host
        say(f"Serving {format_list(model.tasks)} at http://{address}:{listener.getsockname()[1]}")
        # uvicorn finishes what it has accepted, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda *_: None)
        config = uvicorn.Config(app, log_level="warning", proxy_headers=False, ws="none")
        uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is found at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            "127.0.0.1" if host == "localhost" else host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise SoftpromptError(
            f"Can't listen on {host}, port {port}: {error.strerror}. Choose another."
        ) from error
    return listener


def _load(arguments: Namespace) -> tuple[PromptModel, int]:
    """Each task is named after its file, since two files can't share that name."""
    folder: Path = arguments.folder
    paths = prompt_paths(folder)
    backbones: dict[Path, Identity] = {}
    for path in paths:
        try:
            backbones[path] = PromptFile.read(path).backbone
        except SoftpromptError as error:
            say(f"Skipped: {error}")
    if not backbones:
        raise SoftpromptError(
            f"Expected a folder of .safetensors prompt files, but {folder} has none."
        )
    [(name, _)] = Counter(backbone.name for backbone in backbones.values()).most_common(1)
    model = open_backbone(name, folder, arguments)
    for path in backbones:
        try:
            _try_out(model, model.load_task(path, path.stem), path)
        except SoftpromptError as error:
            say(f"Skipped: {error}")
    if not model.tasks:
        raise SoftpromptError(f"No prompt in {folder} can be used with this backbone.")
    return model, len(paths) - len(model.tasks)


def _try_out(model: PromptModel, name: str, path: Path) -> None:
    """Finite tensors can still overflow. This also caches the task's opening."""
    try:
        model.predict([model.tasks[name].sample_row()], name, max_new_tokens=1, min_new_tokens=0)
    except SoftpromptError as error:
        model.remove_task(name)
        raise SoftpromptError(f"Can't use {path}: {error}") from None
