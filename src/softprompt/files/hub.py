"""Find a prompt on the disk or the Hugging Face Hub, and put one on the Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from softprompt.errors import SoftpromptError, first_line, format_list, short_repr
from softprompt.files import peft
from softprompt.files.card import hub_card
from softprompt.files.prompt_file import PromptFile

PROMPT_NAME = "prompt.safetensors"
"""The name of the prompt file in a repository."""
_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The oldest models, such as gpt2, have no owner.
_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def is_hub_name(name: str) -> bool:
    """Whether a model's name has the form of one on the Hub, which no full path has."""
    return _MODEL_NAME.fullmatch(name) is not None


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The path of a prompt file, an array or a PEFT folder, downloaded if `source` is a Hub id."""
    if not isinstance(source, str | os.PathLike):
        raise SoftpromptError(f"Expected a path or a Hub id, but found {type(source).__name__}.")
    if isinstance(source, str) and _names_repository(source):
        return _download(source, revision)
    path = Path(source)
    if revision is not None:
        raise SoftpromptError(f"A revision goes with a Hub id, but {source} is a path.")
    if not path.exists():
        raise SoftpromptError(f"Expected a prompt at {path}, but there is no such file or folder.")
    if path.name in (peft.CONFIG_NAME, peft.WEIGHTS_NAME) and path.is_file():
        return path.parent
    if (path / PROMPT_NAME).is_file():
        return path / PROMPT_NAME
    _refuse_folder_of_prompts(path)
    return path


def _refuse_folder_of_prompts(path: Path) -> None:
    """`serve` takes such a folder, so it is an easy thing to pass where one prompt is needed."""
    names = sorted(file.name for file in path.glob("*.safetensors"))
    is_peft_folder = peft.WEIGHTS_NAME in names or (path / peft.CONFIG_NAME).exists()
    if names and not is_peft_folder:
        raise SoftpromptError(
            f"Expected one prompt, but {path} is a folder that holds {format_list(names)}. "
            f"Give a file's path, such as {path / names[0]}."
        )


def _names_repository(source: str) -> bool:
    path = Path(source)
    if not _REPOSITORY_ID.fullmatch(source) or path.suffix.lower() in (".safetensors", ".npy"):
        return False
    # Where such a folder exists, a mistyped path must not fetch a stranger's repository.
    return not path.parent.exists()


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    with _hub_errors(f"{repository} is not a file here, and can't be fetched from the Hub"):
        try:
            return Path(hf_hub_download(repository, PROMPT_NAME, revision=revision))
        except EntryNotFoundError:
            folder = Path(hf_hub_download(repository, peft.CONFIG_NAME, revision=revision)).parent
            # The folder is named after the commit, so both files are of one version.
            hf_hub_download(repository, peft.WEIGHTS_NAME, revision=folder.name)
            return folder


def push(
    file: PromptFile,
    repository: str,
    private: bool,
    backbone: str | None = None,
    embedder: str | None = None,
) -> str:
    """Commit a prompt and its card together, and return the commit's id.

    Args:
        file: The prompt.
        repository: `owner/name`. It is created if need be.
        private: With True, a public repository is refused. With False, a private one is made
            public.
        backbone: The Hub name of a backbone that was loaded from a folder.
        embedder: Likewise, for the sentence encoder that picks the task's demonstrations.
    """
    from huggingface_hub import CommitOperationAdd, HfApi

    file = _with_hub_names(file, backbone, embedder)
    content = file.to_bytes()
    api = HfApi()
    with _hub_errors(f"Can't push to {repository}"):
        repository = api.create_repo(repository, private=private, exist_ok=True).repo_id
        is_private = api.model_info(repository).private
    if private and not is_private:
        raise SoftpromptError(
            f"{repository} exists and is public. To publish there, pass private=False or --public."
        )
    operations = [
        CommitOperationAdd(PROMPT_NAME, content),
        CommitOperationAdd("README.md", hub_card(file, repository).encode()),
    ]
    with _hub_errors(f"Can't push to {repository}"):
        commit = api.create_commit(repository, operations, commit_message="Add the prompt")
    if is_private and not private:
        with _hub_errors(f"The prompt was pushed, but {repository} is still private"):
            api.update_repo_settings(repository, private=False)
    return commit.oid


def _with_hub_names(file: PromptFile, backbone: str | None, embedder: str | None) -> PromptFile:
    """A copy that names no folder of this machine: others can't load it, and it may be private."""
    if backbone:
        file = replace(file, backbone=replace(file.backbone, name=backbone))
    if not is_hub_name(file.backbone.name):
        raise SoftpromptError(
            f"The prompt's backbone is {file.backbone}, which others can't load. "
            "Give that model's Hub name, as backbone= or --backbone."
        )
    if embedder:
        file = replace(file, task=file.task.replace(embedder=embedder))
    # An embedder is saved as it was typed, and a relative path can look like a Hub name.
    if not is_hub_name(file.task.embedder) or Path(file.task.embedder).is_dir():
        raise SoftpromptError(
            f"The task's embedder is the folder {short_repr(file.task.embedder)}, which others "
            "can't load. Give that model's Hub name, as embedder= or --embedder."
        )
    return file


@contextmanager
def _hub_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client passes on its HTTP library's own errors.
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise SoftpromptError(
            f"{failure}: {reason} (Check the name, the network and `hf auth login`.)"
        ) from error
