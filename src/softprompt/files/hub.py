"""Find a prompt on the disk or the Hugging Face Hub, and put one on the Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from softprompt.errors import SoftpromptError, first_line
from softprompt.files import peft
from softprompt.files.card import write_card
from softprompt.files.prompt_file import PromptFile

NAME = "prompt.safetensors"
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _is_id(name: str) -> bool:
    # Where such a folder exists, a mistyped path must not fetch a stranger's repository.
    return bool(_ID.fullmatch(name)) and not Path(name).parent.exists()


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A prompt file, an array or a PEFT folder on this machine, downloaded if need be."""
    if not isinstance(source, str | os.PathLike):
        raise SoftpromptError(f"Expected a path or a Hub id, but found {type(source).__name__}.")
    path = Path(source)
    named_as_file = path.suffix.lower() in (".safetensors", ".npy")
    if isinstance(source, str) and _is_id(source) and not named_as_file:
        return _download(source, revision)
    if revision is not None:
        raise SoftpromptError(f"A revision goes with a Hub id, but {source} is a path.")
    if not path.exists():
        raise SoftpromptError(f"Expected a prompt at {path}, but there is no such file or folder.")
    if path.name in (peft.CONFIG, peft.WEIGHTS) and path.is_file():
        return path.parent
    return path / NAME if (path / NAME).is_file() else path


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(repository, name, revision=revision))

    with _reporting(f"{repository} is not a file here, and can't be fetched from the Hub"):
        try:
            return fetch(NAME)
        except EntryNotFoundError:
            folder = fetch(peft.CONFIG).parent
            revision = folder.name  # The commit, so that both files are of one version.
            return fetch(peft.WEIGHTS).parent


def push(file: PromptFile, repository: str, private: bool, backbone: str | None) -> str:
    """Commit the prompt and its card together, and return the commit's id."""
    from huggingface_hub import CommitOperationAdd, HfApi

    if backbone:
        file = replace(file, backbone=replace(file.backbone, name=backbone))
    if not file.backbone.name or Path(file.backbone.name).is_absolute():
        raise SoftpromptError(
            f"The prompt's backbone is {file.backbone}, which others can't load. "
            "Give that model's Hub name, as backbone= or --backbone."
        )
    content, api = file.to_bytes(), HfApi()
    with _reporting(f"Can't push to {repository}"):
        repository = api.create_repo(repository, private=private, exist_ok=True).repo_id
        if not private or api.model_info(repository).private:
            files = {NAME: content, "README.md": write_card(file, repository).encode()}
            operations = [CommitOperationAdd(name, data) for name, data in files.items()]
            return api.create_commit(repository, operations, commit_message="Add the prompt").oid
    raise SoftpromptError(
        f"{repository} exists and is public. To publish there, pass private=False or --public."
    )


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client passes on its HTTP library's own errors.
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise SoftpromptError(
            f"{failure}: {reason} (Check the name, the network and `hf auth login`.)"
        ) from error
