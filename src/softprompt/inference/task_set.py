"""A model's tasks by name, and how a call's `task` argument pairs them with its rows."""

from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from softprompt.bound_task import ENCODER_LOCK, BoundTask
from softprompt.data.sources import Data, read_rows
from softprompt.encoders import PromptEncoder
from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.tasks.rows import Row

TaskNames = str | Iterable[str] | None
"""One task's name, or a name for each row. It may be None while the model has a single task."""


class TaskSet:
    """Any number of threads may look tasks up, add them and remove them at once.

    Attributes:
        by_name: The tasks, in the order of adding. Other threads may be looping over this dict,
            so it is replaced and never changed.
        encoders: The modules of the tasks that learn, each under its `module_key`.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, BoundTask] = {}
        self.encoders = nn.ModuleDict()

    def check_unused(self, name: str, encoder: PromptEncoder | None, replace: bool) -> None:
        """Refuse a name that is taken, unless it is to be replaced, and another task's encoder."""
        if not isinstance(name, str) or not name:
            raise SoftpromptError(f"A task's name must be text, but is {short_repr(name)}.")
        if name in self.by_name and not replace:
            raise SoftpromptError(
                f"There is already a task named {name!r}. Choose another, or pass replace=True."
            )
        for other_name, other in self.by_name.items():
            if encoder is not None and other.encoder is encoder and other_name != name:
                raise SoftpromptError(
                    f"That encoder belongs to {other_name!r}. Make a new one for {name!r}."
                )

    def add(self, name: str, bound_task: BoundTask, replace: bool) -> None:
        """Add a task, and put its encoder in the others' train or eval mode."""
        with ENCODER_LOCK:
            self.check_unused(name, bound_task.encoder, replace)
            if bound_task.encoder is not None:
                bound_task.encoder.train(self.encoders.training)
            self._set({**self.by_name, name: bound_task})

    def remove(self, name: str) -> None:
        """Drop the task called `name`."""
        with ENCODER_LOCK:
            removed = self.get(name)
            self._set({other: task for other, task in self.by_name.items() if task is not removed})

    def get(self, name: str) -> BoundTask:
        """Return the task called `name`, or raise an error that lists the tasks."""
        bound_task = self.by_name.get(name) if isinstance(name, str) else None
        if bound_task is None:
            raise SoftpromptError(
                f"No task is named {short_repr(name)}. The model has: {format_list(self.by_name)}."
            )
        return bound_task

    def get_each(self, names: Sequence[str]) -> list[BoundTask]:
        """Return each name's task. A name is looked up once, in case a thread replaces its task."""
        bound_tasks = {name: self.get(name) for name in dict.fromkeys(names)}
        return [bound_tasks[name] for name in names]

    def name_or_only(self, name: str | None) -> str:
        """Return the name that was given or, with None, that of the only task."""
        if name is not None:
            return name
        names = list(self.by_name)
        if len(names) != 1:
            raise SoftpromptError(
                f"Say which task with task=. The model has: {format_list(names)}."
            )
        return names[0]

    def select(self, names: str | Iterable[str] | None) -> dict[str, BoundTask]:
        """Return the named tasks or, with None, all of them. There must be at least one."""
        if names is None:
            selected = self.by_name
        elif isinstance(names, Iterable) and not isinstance(names, str):
            selected = {name: self.get(name) for name in names}
        else:
            selected = {names: self.get(names)}
        if not selected:
            raise SoftpromptError(
                f"There is no task to ask. The model has: {format_list(self.by_name)}."
            )
        return selected

    def read(self, data: Data, task: TaskNames) -> tuple[list[Row], list[BoundTask]]:
        """Return the rows, and each one's task."""
        rows, names = self.read_with_names(data, task)
        return rows, self.get_each(names)

    def read_with_names(self, data: Data, task: TaskNames) -> tuple[list[Row], list[str]]:
        """Return the rows, and the name of each one's task."""
        if task is None or isinstance(task, str):
            name = self.name_or_only(task)
            rows = read_rows(data, self.get(name).task.columns)
            return rows, [name] * len(rows)
        if not isinstance(task, Iterable) or isinstance(task, Mapping | set):
            raise SoftpromptError(
                f"task must be a name or a list of names, but is {short_repr(task)}."
            )
        names = list(task)
        rows = read_for_tasks(data, map(self.get, names))
        if len(names) != len(rows):
            raise SoftpromptError(
                f"Expected one task per row, but found {len(names)} for {len(rows)} rows."
            )
        return rows, names

    def _set(self, bound_tasks: dict[str, BoundTask]) -> None:
        self.encoders._modules = {
            module_key(name): bound_task.encoder
            for name, bound_task in bound_tasks.items()
            if bound_task.encoder is not None
        }
        self.by_name = bound_tasks


def read_for_tasks(data: Data, bound_tasks: Iterable[BoundTask]) -> list[Row]:
    """Read rows that may have the columns of any of the tasks."""
    columns = {column for bound_task in bound_tasks for column in bound_task.task.columns}
    return read_rows(data, list(columns))


def module_key(name: str) -> str:
    """Return a task's name as one that `nn.ModuleDict` accepts."""
    return "task:" + name.replace("%", "%25").replace(".", "%2E")
