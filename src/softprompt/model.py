"""`PromptModel`: one frozen backbone and any number of tasks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from softprompt import engine, inference
from softprompt.batch import Batch, Output, batch_inputs, collate
from softprompt.bound_task import ENCODER_LOCK, BoundTask
from softprompt.data.records import row_locations
from softprompt.data.sources import Data, read_labelled_rows
from softprompt.encoders import PromptEncoder
from softprompt.engine.embedder import embed
from softprompt.engine.loading import with_tokenizers_backend
from softprompt.errors import SoftpromptError, error_context, require_count, short_repr
from softprompt.files import hub, sharing
from softprompt.files.fingerprint import identify
from softprompt.files.identity import Identity
from softprompt.files.prompt_file import PromptFile
from softprompt.inference.task_set import TaskNames, TaskSet, read_for_tasks
from softprompt.metrics import Metric, choose, measure
from softprompt.report import Report, make_report, summary
from softprompt.state_dict import FinishedPrompts, leave_out_backbone
from softprompt.tasks import Label, Task, TokenIds, TruncationStats, Vocabulary
from softprompt.tasks.example import Kind
from softprompt.tasks.rows import Row, map_rows
from softprompt.tasks.task import EMBEDDER

Option = float | bool | str | Sequence[str] | None
"""The value of an option for generating, such as `max_new_tokens` or `stop_strings`."""


class PromptModel(nn.Module):
    """A frozen transformers model that answers for many tasks at once.

    Wherever a method takes `task`, that is one name or one name per row, and may be left out
    while the model has a single task. Rows are dicts, strings, a `Dataset`, a DataFrame or the
    path of a data file. Any number of threads may predict, add tasks and remove them at once.

    Args:
        backbone: A causal, masked or sequence-to-sequence language model, or a sentence encoder.
            It is frozen and put in eval mode. Use `from_pretrained` unless you have loaded one.
        tokenizer: The backbone's tokenizer.
    """

    def __init__(self, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._set_up(engine.wrap(backbone), Vocabulary(with_tokenizers_backend(tokenizer)))

    def _set_up(self, runner: engine.ModelRunner, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.runner = runner
        self.backbone = runner.model
        self.tokenizer = vocabulary.tokenizer
        self.vocabulary = vocabulary
        self._tasks = TaskSet()
        self.prompts = self._tasks.encoders
        self.finished_prompts = FinishedPrompts(self._tasks)
        leave_out_backbone(self)

    def __repr__(self) -> str:
        bound_tasks = self._tasks.by_name
        files = [
            sharing.to_prompt_file(name, bound_task, self.runner, self.identity)
            for name, bound_task in islice(bound_tasks.items(), summary.MAX_TASKS)
        ]
        return summary.describe_model(self.runner, files, len(bound_tasks))

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        **options: Any,
    ) -> Self:
        """Load a backbone and its tokenizer, and return a model with no tasks yet.

        Args:
            name_or_folder: A model's name on the Hugging Face Hub, or a folder that holds one.
            dtype: By default fp32 on a CPU, and the checkpoint's own elsewhere.
            device: By default a GPU, if there is one.
            **options: Passed to transformers, such as `revision` or `device_map`.
        """
        return cls(*engine.load(os.fspath(name_or_folder), dtype, device, **options))

    @property
    def device(self) -> torch.device:
        """The device on which the backbone takes its input."""
        return self.runner.device

    @property
    def kind(self) -> Kind:
        """The backbone's: `"decoder"`, `"encoder-decoder"`, `"masked"` or `"sentence-encoder"`."""
        return self.runner.kind

    @property
    def takes_prefix(self) -> bool:
        """Whether `PrefixTuning` works on this backbone. The other methods work on every one."""
        return bool(self.runner.sites)

    @property
    def identity(self) -> Identity:
        """The backbone's name and fingerprint, by which a prompt file recognises it."""
        return identify(self.runner, self.tokenizer)

    @property
    def sentinel_ids(self) -> list[int]:
        """The ids of T5's first two span markers, such as `<extra_id_0>`. Others have none."""
        return list(self.vocabulary.sentinels)

    @property
    def tasks(self) -> dict[str, Task]:
        """Each task by its name, in the order of adding."""
        return {name: bound_task.task for name, bound_task in self._tasks.by_name.items()}

    def train(self, mode: bool = True) -> Self:
        """Put the prompts in train or eval mode. The backbone's dropout always stays off."""
        with ENCODER_LOCK:
            self.training = mode
            self.prompts.train(mode)
        return self

    def without_tasks(self) -> Self:
        """Return a new model that shares this one's backbone, and has no tasks."""
        model = type(self).__new__(type(self))
        model._set_up(self.runner, self.vocabulary)
        return model

    def add_task(
        self, name: str, task: Task, encoder: PromptEncoder | None = None, *, replace: bool = False
    ) -> None:
        """Add a task, ready to predict with and, if it has an encoder, to train.

        Args:
            name: What other methods call the task.
            task: Its template and its kind of answer.
            encoder: The method that learns its prompt, such as `PrefixTuning()`. With none, the
                task is a hard prompt.
            replace: Whether it may take the place of a task that has this name.
        """
        if not isinstance(task, Task) or not isinstance(encoder, PromptEncoder | None):
            raise SoftpromptError(
                "Expected add_task(name, sp.Task(...), sp.PrefixTuning()) or the like, but found "
                f"{short_repr(encoder if isinstance(task, Task) else task)}. Mind the parentheses."
            )
        self._tasks.check_unused(name, encoder, replace)  # Before the encoder is built.
        self._tasks.add(name, BoundTask(task, encoder, self.runner, self.vocabulary), replace)

    def remove_task(self, name: str) -> None:
        """Drop the task called `name`, and its prompt. A call that is using it still finishes."""
        self._tasks.remove(name)

    def get_task(self, name: str) -> Task:
        """Return the task called `name`, or raise an error that lists the model's tasks."""
        return self.bound_task(name).task

    def encoder(self, name: str) -> PromptEncoder:
        """Return the module that holds the learned parameters of the task called `name`."""
        encoder = self.bound_task(name).encoder
        if encoder is None:
            raise SoftpromptError(
                f"{name!r} is a hard prompt, with nothing to learn. "
                "Add it with an encoder, such as sp.PrefixTuning()."
            )
        return encoder

    def bound_task(self, name: str) -> BoundTask:
        """Return the task called `name` with its renderer and its prompt, for softprompt's use."""
        return self._tasks.get(name)

    def prompt_file(self, name: str) -> PromptFile:
        """Return what `save_task` would write, in memory. `load_task` takes it."""
        return sharing.to_prompt_file(name, self.bound_task(name), self.runner, self.identity)

    def save_task(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a task and its finished prompt to one `.safetensors` file, whole or not at all."""
        self.prompt_file(name).write(Path(path))

    def export_task(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write a prompt as a PEFT folder or, to a path that ends in `.npy`, as an array."""
        sharing.export(self.prompt_file(name), self.bound_task(name), self.runner, Path(path))

    def push_task(
        self,
        name: str,
        repository: str,
        *,
        private: bool = True,
        backbone: str | None = None,
        embedder: str | None = None,
    ) -> str:
        """Put a task and its card on the Hugging Face Hub, and return the new revision.

        Args:
            name: The task's name.
            repository: Its place on the Hub, as `owner/name`.
            private: Whether only you can see the repository. False also makes an existing
                private repository public.
            backbone: The Hub name of a model that was loaded from a folder.
            embedder: The Hub name of a task's embedder that was loaded from a folder.
        """
        return hub.push(self.prompt_file(name), repository, private, backbone, embedder)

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
        """Add a saved task with its prompt frozen, and return its name.

        Args:
            source: A prompt file, a Hub id, a PEFT folder or a `.npy` array.
            name: Takes the place of the name that it was saved with.
            task: Takes the place of the saved task. A PEFT folder or an array needs one.
            replace: Whether it may take the place of a task that has this name.
            revision: A branch, tag or commit on the Hub.
            same_backbone: Vouch that the model that a PEFT folder names is this one.
        """
        if isinstance(source, PromptFile):
            file = source
            origin = source.path or source.name
        else:
            file = sharing.read_prompt(
                source,
                task,
                self.runner,
                self.identity,
                revision=revision,
                same_backbone=same_backbone,
            )
            origin = os.fspath(source)
        name = file.name if name is None else name
        if task is None:
            task = file.task
        elif isinstance(task, Task) and task.rendering_version != file.task.rendering_version:
            # A prompt answers only as well as it was trained if its text is laid out as it was.
            task = task.replace(rendering_version=file.task.rendering_version)
        with error_context(f"Can't use {origin}"):
            encoder = sharing.build_encoder(file, task, self.runner, self.identity)
            self.add_task(name, task, encoder, replace=replace)
        if task == file.task and file.run:
            self.bound_task(name).record(file.run, file.scores)
        return name

    def predict(self, rows: Data, task: TaskNames = None, **options: Option) -> list[Any]:
        """Return each row's answer, in order: a label, a list of labels or spans, a number or text.

        `options`, such as `max_new_tokens`, override those of the tasks that generate.
        """
        requests = self._prediction_requests(rows, task, options)
        return inference.run(self.runner, requests, lambda output: output.prediction)

    def answer(self, rows: Data, task: TaskNames = None, **options: Option) -> list[dict[str, Any]]:
        """Do as `predict` and `predict_proba` do, in one pass.

        Each row gives a dict with its `"prediction"` and, where its task has labels, their
        `"probabilities"`.
        """
        requests = self._prediction_requests(rows, task, options)
        return inference.run(self.runner, requests, inference.RequestOutput.to_dict)

    def predict_all(
        self, rows: Data, tasks: str | Iterable[str] | None = None, **options: Option
    ) -> list[dict[str, Any]]:
        """Ask several tasks of every row, and return a `{task: prediction}` for each row.

        Args:
            rows: Rows that have the fields of all those tasks.
            tasks: The tasks' names. By default, all of the model's tasks.
            **options: Override the options of the tasks that generate.
        """
        return self._ask_all(rows, tasks, options, lambda output: output.prediction)

    def answer_all(
        self, rows: Data, tasks: str | Iterable[str] | None = None, **options: Option
    ) -> list[dict[str, dict[str, Any]]]:
        """Do as `predict_all` does, but give each task's answer in the form of `answer`."""
        return self._ask_all(rows, tasks, options, inference.RequestOutput.to_dict)

    def predict_proba(self, rows: Data, task: TaskNames = None) -> list[dict[Label, float]]:
        """Return, for each row, a dict from each of its task's labels to its probability."""
        stats = TruncationStats()
        requests = inference.label_requests(*self._tasks.read(rows, task), stats)
        stats.warn()
        return inference.run(self.runner, requests, lambda output: output.probabilities or {})

    def generate(self, rows: Data, task: TaskNames = None, **options: Option) -> list[str]:
        """Return free text for each row, without its input, even if its task has labels.

        `options`, such as `num_beams` or `temperature`, override each task's own.
        """
        requests = self._text_requests(rows, task, options)
        return inference.run(self.runner, requests, lambda output: output.prediction)

    def logits(self, rows: Data, task: TaskNames = None) -> Tensor:
        """Return the logits of each answer's first token, as `[rows, vocabulary]` on the CPU."""
        requests = self._text_requests(rows, task, {"max_new_tokens": 1, "min_new_tokens": 0})
        return inference.first_token_logits(self.runner, requests)

    def evaluate(
        self,
        data: Data,
        task: str | None = None,
        metrics: Metric | Sequence[Metric] | None = None,
        **options: Option,
    ) -> dict[str, float]:
        """Score a task's predictions, and return each metric by its name.

        Args:
            data: Rows that hold their answers.
            task: The task's name.
            metrics: A metric's name, a function or a list of them; by default, the usual ones
                for the task's kind of answer.
            **options: Override the task's options for generating.
        """
        name = self._tasks.name_or_only(task)
        definition = self.get_task(name)
        chosen = choose(definition, metrics)
        rows, references = _read_with_references(data, definition)
        return measure(chosen, self.predict(rows, name, **options), references)

    def report(
        self, data: Data, task: str | None = None, metrics: Metric | None = None, **options: Option
    ) -> Report:
        """Show how good a task's answers are, and where they go wrong.

        The arguments are those of `evaluate`.

        Returns:
            The metrics, each label's precision and recall, the confusion matrix, the worst errors
            and accuracy against coverage. Print it, or call its `plot` or `to_dict`.
        """
        name = self._tasks.name_or_only(task)
        definition = self.get_task(name)
        chosen = choose(definition, metrics)
        rows, references = _read_with_references(data, definition)
        requests = self._prediction_requests(rows, name, options)
        outputs = inference.run(self.runner, requests, lambda output: output)
        return make_report(name, definition, chosen, rows, references, outputs)

    def inputs(
        self, rows: Data, task: TaskNames = None, **options: Option
    ) -> list[engine.ModelInput]:
        """Return what the backbone is given for each row: its `prompt`, and its `example`'s ids."""
        return [request.sole_input() for request in self._prediction_requests(rows, task, options)]

    def tokenize(self, texts: Sequence[str]) -> list[TokenIds]:
        """Return each text's token ids, as it reads in running text after a space.

        No special token is added, and one that is spelt out in a text is read as plain text.
        """
        return self.vocabulary.encode_answers(texts)

    def generation_options(self, task: str | None = None, **options: Option) -> dict[str, Any]:
        """Return every option that `generate` would use for a task, under transformers' names.

        `options` override the task's, as they do there. `"eos_token_id"` lists the end tokens.
        """
        renderer = self.bound_task(self._tasks.name_or_only(task)).renderer
        chosen = asdict(renderer.generation(options))
        return {**chosen, "eos_token_id": list(renderer.layout.eos_ids)}

    def collate(self, rows: Data, task: TaskNames = None) -> Batch:
        """Tokenise rows that hold their answers, and return a batch for `forward`."""
        return collate(self._tasks, rows, task)

    def forward(
        self, batch: Batch, *, gradient_checkpointing: bool = False, return_loss: bool = True
    ) -> Output:
        """Return a batch's mean `loss`, and each row's in `losses`.

        Args:
            batch: What `collate` returned.
            gradient_checkpointing: Save memory by running each layer again in the backward pass.
            return_loss: It has no effect, but tells transformers' `Trainer` that there is a loss.
        """
        inputs = batch_inputs(self._tasks, batch)
        scores = engine.scores(self.runner, inputs, checkpoint=gradient_checkpointing)
        losses = batch.row_means(engine.losses(inputs, scores))
        return Output(losses.mean(), losses)

    @torch.no_grad()
    def token_log_probs(self, batch: Batch) -> list[Tensor]:
        """Return the model's distribution at each token of each row's target text.

        Args:
            batch: What `collate` returned, for tasks that generate.

        Returns:
            For each row, `[tokens, vocabulary]` log-probabilities on the CPU. The tokens are those
            that training learns, with the end token.
        """
        by_example = iter(engine.token_log_probs(self.runner, batch_inputs(self._tasks, batch)))
        return [torch.cat(list(islice(by_example, len(examples)))) for examples in batch.rows]

    @torch.no_grad()
    def compact_prefix(self, teacher: Batch, student: Batch, length: int) -> Tensor | None:
        """Compact the keys and values of a long hard prompt into a short prefix, with no training.

        Args:
            teacher: Some rows, collated for the task that has the long prompt.
            student: The same rows, collated for a task that lacks it.
            length: The number of keys and values at each layer.

        Returns:
            A `[layers, 2, length, heads, head_size]` prefix, with which the student's rows attend
            nearly as the teacher's do. It is None unless the backbone is a decoder that runs
            packed, and the teacher's rows all open with at least `length` further tokens.
        """
        length = require_count("length", length)
        inputs = batch_inputs(self._tasks, teacher)
        examples = [example for _, example in batch_inputs(self._tasks, student)]
        return engine.compact_prefix(self.runner, inputs, examples, length)

    def _ask_all[T](
        self,
        data: Data,
        tasks: str | Iterable[str] | None,
        options: Mapping[str, Option],
        keep: Callable[[inference.RequestOutput], T],
    ) -> list[dict[str, T]]:
        bound_tasks = self._tasks.select(tasks)
        rows = read_for_tasks(data, bound_tasks.values())
        stats = TruncationStats()
        requests = inference.all_task_requests(rows, bound_tasks, stats, options)
        stats.warn()
        answers = iter(inference.run(self.runner, requests, keep))
        return [{name: next(answers) for name in bound_tasks} for _ in rows]

    def _prediction_requests(
        self, data: Data, task: TaskNames, options: Mapping[str, Option]
    ) -> list[inference.Request]:
        stats = TruncationStats()
        requests = inference.prediction_requests(*self._tasks.read(data, task), stats, options)
        stats.warn()
        return requests

    def _text_requests(
        self, data: Data, task: TaskNames, options: Mapping[str, Option]
    ) -> list[inference.TextRequest]:
        stats = TruncationStats()
        requests = inference.text_requests(*self._tasks.read(data, task), stats, options)
        stats.warn()
        return requests


def embed_sentences(texts: Sequence[str], embedder: str = EMBEDDER) -> np.ndarray:
    """Return a unit vector for each text, as `[texts, width]`, from the named sentence encoder."""
    return embed(embedder, texts)


def _read_with_references(data: Data, task: Task) -> tuple[list[Row], list[object]]:
    rows = read_labelled_rows(data, task)
    if not rows:
        raise SoftpromptError("There are no rows to evaluate on.")
    return rows, map_rows(task.answers.reference, rows, row_locations(rows))
