"""`PromptModel`: one frozen backbone and any number of tasks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from softprompt import engine, inference
from softprompt.bound_task import BoundTask
from softprompt.data.records import row_locations
from softprompt.data.sources import read_rows
from softprompt.encoders import PromptEncoder
from softprompt.errors import SoftpromptError, error_context, format_list, short_repr
from softprompt.files import hub, sharing
from softprompt.files.identity import Identity
from softprompt.files.prompt_file import PromptFile
from softprompt.metrics import Metric, choose, measure
from softprompt.tasks import Example, Label, Task, TokenIds, TruncationStats, Vocabulary
from softprompt.tasks.example import Kind
from softprompt.tasks.rows import Row, map_rows

Names = str | Iterable[str] | None
T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    """Rows as token ids, each with its task's name. It needs no moving to a device."""

    tasks: Sequence[str]
    examples: Sequence[Example]

    def __len__(self) -> int:
        return len(self.examples)


@dataclass(frozen=True)
class Output:
    loss: Tensor
    """The mean of `losses`."""
    losses: Tensor
    """One per row."""


class PromptModel(nn.Module):
    """A frozen transformers model that answers for many tasks at once.

    Wherever a method takes `task`, that is one name or one name per row, and may be left out
    while the model has a single task. Rows are dicts, strings, a `Dataset`, a DataFrame or the
    path of a data file.
    """

    def __init__(self, backbone: Any, tokenizer: Any) -> None:
        super().__init__()
        self.runner = engine.wrap(backbone)
        self.vocabulary = Vocabulary(tokenizer)
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.prompts = nn.ModuleDict()
        self._bound_tasks: dict[str, BoundTask] = {}

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: Any = None,
        device: Any = None,
        **options: Any,
    ) -> Self:
        """Load a backbone onto `device`, by default a GPU if there is one.

        `dtype` defaults to fp32 on a CPU and to the checkpoint's own elsewhere. Other options,
        such as `revision` or `device_map`, go to transformers.
        """
        return cls(*engine.load(os.fspath(name_or_folder), dtype, device, **options))

    @property
    def device(self) -> torch.device:
        """The device that the backbone reads its input on."""
        return self.runner.device

    @property
    def kind(self) -> Kind:
        """The backbone's architecture: `"decoder"`, `"encoder-decoder"` or `"masked"`."""
        return self.runner.kind

    @property
    def identity(self) -> Identity:
        """The backbone's name and fingerprint, by which a prompt file recognises it."""
        return self.runner.identity

    @property
    def tasks(self) -> dict[str, Task]:
        """Each task by its name, in the order of adding."""
        return {name: bound_task.task for name, bound_task in list(self._bound_tasks.items())}

    @property
    def sentinel_ids(self) -> list[int]:
        """The ids of T5's first two span markers, such as `<extra_id_0>`. Others have none."""
        return list(self.vocabulary.sentinels)

    def get_task(self, name: str) -> Task:
        """Return the task called `name`, or raise an error that lists the model's tasks."""
        return self.bound_task(name).task

    def tokenize(self, texts: Sequence[str]) -> list[TokenIds]:
        """Return each text's token ids, as it reads in running text after a space.

        No special token is added, and one that is spelt out in a text is read as plain text.
        """
        return self.vocabulary.encode_answers(texts)

    def generation_options(self, task: str | None = None, **options: Any) -> dict[str, Any]:
        """Return every option that `generate` would use for a task, under transformers' names.

        `options` override the task's, as they do there. `"eos_token_id"` lists the end tokens.
        """
        renderer = self.bound_task(self._name(task)).renderer
        chosen = asdict(renderer.generation(options))
        return {**chosen, "eos_token_id": list(renderer.layout.eos_ids)}

    def train(self, mode: bool = True) -> Self:
        """Set the prompts' mode. The backbone's dropout stays off."""
        self.training = mode
        self.prompts.train(mode)
        return self

    def add_task(
        self, name: str, task: Task, encoder: PromptEncoder | None = None, *, replace: bool = False
    ) -> None:
        """Add a task whose prompt `encoder` learns or, with none, a hard prompt."""
        if not isinstance(name, str) or not name:
            raise SoftpromptError(f"A task's name must be text, but is {short_repr(name)}.")
        if not isinstance(task, Task) or not isinstance(encoder, PromptEncoder | None):
            raise SoftpromptError(
                "Expected add_task(name, sp.Task(...), sp.PrefixTuning()) or the like, but found "
                f"{short_repr(encoder if isinstance(task, Task) else task)}. Mind the parentheses."
            )
        if name in self._bound_tasks and not replace:
            raise SoftpromptError(
                f"There is already a task named {name!r}. Choose another, or pass replace=True."
            )
        owners = [
            n for n, b in list(self._bound_tasks.items()) if b.encoder is encoder and n != name
        ]
        if encoder is not None and owners:
            raise SoftpromptError(
                f"That encoder belongs to {owners[0]!r}. Make a new one for {name!r}."
            )
        bound_task = BoundTask(task, encoder, self.runner, self.vocabulary)
        self.prompts[_key(name)] = encoder.train(self.training) if encoder else nn.Module()
        self._bound_tasks[name] = bound_task

    def remove_task(self, name: str) -> None:
        """Drop a task and its prompt."""
        self.bound_task(name)
        del self._bound_tasks[name], self.prompts[_key(name)]

    def encoder(self, name: str) -> PromptEncoder:
        """The module that holds a task's learned parameters."""
        encoder = self.bound_task(name).encoder
        if encoder is None:
            raise SoftpromptError(
                f"{name!r} is a hard prompt, with nothing to learn. "
                "Add it with an encoder, such as sp.PrefixTuning()."
            )
        return encoder

    def bound_task(self, name: str) -> BoundTask:
        if not isinstance(name, str) or name not in self._bound_tasks:
            raise SoftpromptError(
                f"No task is named {short_repr(name)}. The model has: {format_list(self.tasks)}."
            )
        return self._bound_tasks[name]

    def prompt_file(self, name: str) -> PromptFile:
        """What `save_task` would write, in memory."""
        return sharing.to_file(name, self.bound_task(name), self.runner)

    def save_task(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a task and its finished prompt to one file, whole or not at all."""
        self.prompt_file(name).write(Path(path))

    def export_task(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a prompt as a PEFT folder or, to a path that ends in `.npy`, as an array."""
        sharing.export(self.prompt_file(name), self.bound_task(name), self.runner, Path(path))

    def push_task(
        self, name: str, repository: str, *, private: bool = True, backbone: str | None = None
    ) -> str:
        """Put a task and its card on the Hugging Face Hub, and return the new revision.

        `backbone` is the Hub name of a model that was loaded from a folder.
        """
        return hub.push(self.prompt_file(name), repository, private, backbone)

    def load_task(
        self,
        source: str | os.PathLike[str] | PromptFile,
        name: str | None = None,
        task: Task | None = None,
        *,
        replace: bool = False,
        revision: str | None = None,
        same_backbone: bool = False,
    ) -> str:
        """Add a frozen task, and return its name.

        Args:
            source: A prompt file, a Hub id, a PEFT folder or a `.npy` array.
            name: Takes the place of the name that it was saved with.
            task: Takes the place of the saved task. A PEFT folder or an array needs one.
            revision: A branch, tag or commit on the Hub.
            same_backbone: Vouch that the model that a PEFT folder names is this one.
        """
        if isinstance(source, PromptFile):
            file = source
        elif sharing.is_foreign(path := hub.locate(source, revision)):
            with error_context(f"Can't use {source}"):
                stem = Path(source).stem
                file = sharing.read_foreign(path, stem, task, self.runner, same_backbone)
        else:
            file = PromptFile.read(path, partial(sharing.vet, backbone=self.runner))
        with error_context(f"Can't use {file.path or file.name if file is source else source}"):
            name, task = file.name if name is None else name, task or file.task
            self.add_task(name, task, sharing.to_encoder(file, task, self.runner), replace=replace)
        if task == file.task and file.run:
            self.bound_task(name).record(file.run, file.scores)
        return name

    def predict(self, rows: Any, task: Names = None, **options: Any) -> list[Any]:
        """Each row's answer, in order: a label's name, or text generated with the `options`."""
        return [answer for answer, _ in self._answer(inference.answer, rows, task, options)]

    def answer(self, rows: Any, task: Names = None, **options: Any) -> list[dict[str, Any]]:
        """Each row's `"prediction"` and, where its task has labels, their `"probabilities"`."""
        return [
            {"prediction": answer} | ({} if probs is None else {"probabilities": probs})
            for answer, probs in self._answer(inference.answer, rows, task, options)
        ]

    def inputs(self, rows: Any, task: Names = None, **options: Any) -> list[engine.ModelInput]:
        """What the backbone is given for each row: its task's `prompt`, and its `example`'s ids."""
        jobs = self._answer(lambda _, *args: inference.prepare(*args), rows, task, options)
        if any(isinstance(job, inference.ScoringRequest) and job.readings > 1 for job in jobs):
            raise SoftpromptError("An ensemble, or a task with draws=, has several inputs a row.")
        return [job.row for job in jobs]

    def logits(self, rows: Any, task: Names = None) -> Tensor:
        """`[rows, vocabulary]`, on the CPU: the logits of the first token of each row's answer."""
        return self._answer(inference.logits, rows, task)

    def predict_proba(self, rows: Any, task: Names = None) -> list[dict[Label, float]]:
        """Each row's probability for each of its task's labels."""
        return self._answer(inference.classify, rows, task)

    def generate(self, rows: Any, task: Names = None, **options: Any) -> list[str]:
        """Free text, without the input. Options override each task's own."""
        return self._answer(inference.generate, rows, task, options)

    def evaluate(
        self, data: Any, task: str | None = None, metrics: Metric | None = None, **options: Any
    ) -> dict[str, float]:
        """Score a task's predictions on rows that hold their answers."""
        name = self._name(task)
        spec = self.bound_task(name).task
        chosen = choose(spec, metrics)
        rows = read_rows(data, spec.needs)
        if not rows:
            raise SoftpromptError("There are no rows to evaluate on.")
        references = map_rows(spec.answers.reference, rows, row_locations(rows))
        return measure(chosen, self.predict(rows, name, **options), references)

    def collate(self, rows: Any, task: Names = None) -> Batch:
        """Make a batch for `forward` from rows that hold their answers."""
        rows, names = self._read(rows, task)
        stats = TruncationStats()
        examples = inference.per_task(
            rows,
            [*map(self.bound_task, names)],
            lambda b, own, at: b.renderer.encode_for_training(own, at, stats),
        )
        stats.warn()
        return Batch(names, examples)

    def forward(self, batch: Batch) -> Output:
        """A batch's mean `loss`, and each row's in `losses`."""
        if not isinstance(batch, Batch) or not batch:
            raise SoftpromptError(
                f"Expected rows from model.collate(...), but found {short_repr(batch)}."
            )
        prompts = {name: self.bound_task(name).prompt() for name in dict.fromkeys(batch.tasks)}
        rows = [
            engine.ModelInput(prompts[name], e)
            for name, e in zip(batch.tasks, batch.examples, strict=True)
        ]
        losses = engine.losses(rows, engine.scores(self.runner, rows))
        return Output(losses.mean(), losses)

    def _answer(self, work: Callable[..., T], rows: Any, task: Names, *args: Any) -> T:
        rows, names = self._read(rows, task)
        bound_tasks = {name: self.bound_task(name) for name in dict.fromkeys(names)}
        stats = TruncationStats()
        with torch.no_grad():
            answers = work(self.runner, rows, [bound_tasks[name] for name in names], stats, *args)
        stats.warn()
        return answers

    def _read(self, data: Any, task: Names) -> tuple[list[Row], list[str]]:
        """The rows, and the name of each one's task."""
        if task is None or isinstance(task, str):
            name = self._name(task)
            rows = read_rows(data, self.bound_task(name).task.columns)
            return rows, [name] * len(rows)
        if not isinstance(task, Iterable) or isinstance(task, Mapping | set):
            raise SoftpromptError(
                f"task must be a name or a list of names, but is {short_repr(task)}."
            )
        names = list(task)
        columns = {column for name in names for column in self.bound_task(name).task.columns}
        rows = read_rows(data, list(columns))
        if len(names) != len(rows):
            raise SoftpromptError(
                f"Expected one task per row, but found {len(names)} for {len(rows)} rows."
            )
        return rows, names

    def _name(self, task: str | None) -> str:
        if task is None and len(self._bound_tasks) != 1:
            raise SoftpromptError(
                f"Say which task with task=. The model has: {format_list(self.tasks)}."
            )
        return next(iter(self._bound_tasks)) if task is None else task


def _key(name: str) -> str:
    """A task's name as one that `nn.ModuleDict` accepts."""
    return "task:" + name.replace("%", "%25").replace(".", "%2E")
