"""The files that a run writes."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from softprompt.data.data_file import DataFile
from softprompt.errors import SoftpromptError
from softprompt.files.atomic import lock_output, remove_file
from softprompt.files.prompt_file import PromptFile, check_prompt_output


@dataclass(frozen=True)
class Outputs:
    """Each task's prompt file, and the checkpoint. A run with no `output` has neither."""

    prompts: dict[str, Path] = field(default_factory=dict)
    checkpoint: Path | None = None

    @classmethod
    def choose(cls, output: str | os.PathLike[str] | None, tasks: str | Sequence[str]) -> "Outputs":
        """Read a trainer's `output` as a file or as a folder, given its `tasks`."""
        if output is None:
            return cls()
        path = Path(output)
        names = [tasks] if isinstance(tasks, str) else list(dict.fromkeys(tasks))
        ends_in_slash = os.fspath(output).endswith(("/", os.sep))  # Windows takes both slashes.
        if len(names) == 1 and not ends_in_slash and (isinstance(tasks, str) or path.suffix):
            return cls({names[0]: path}, Path(f"{path}.checkpoint"))

        for name in names:
            if Path(name).name != name:
                raise SoftpromptError(f"The task {name!r} can't name a file in {path}. Rename it.")
        prompts = {name: path / f"{name}.safetensors" for name in names}
        return cls(prompts, path / "training.checkpoint")

    def reserve(self, inputs: Iterable[object], locks: ExitStack) -> None:
        """Check that the files can be written, and keep other runs from them until `locks` ends."""
        sources = [data.path if isinstance(data, DataFile) else data for data in inputs]
        input_paths = [Path(data) for data in sources if isinstance(data, str | os.PathLike)]
        for path in self.prompts.values():
            check_prompt_output(path, input_paths)
            locks.enter_context(lock_output(path))
        if self.checkpoint is not None:  # Runs of different tasks in one folder would share it.
            locks.enter_context(lock_output(self.checkpoint))

    def last_good(self) -> "Outputs":
        """Where a run that has diverged writes, so that it replaces no finished run's prompts."""
        prompts = {n: p.with_suffix(f".last-good{p.suffix}") for n, p in self.prompts.items()}
        return Outputs(prompts, self.checkpoint)

    def write(self, files: dict[str, PromptFile]) -> None:
        """Write each task's prompt file, and only then remove the checkpoint."""
        for name, path in self.prompts.items():
            files[name].write(path)
        if self.checkpoint is not None:
            remove_file(self.checkpoint)
