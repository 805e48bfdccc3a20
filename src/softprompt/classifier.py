"""`PromptClassifier`: a prompt on a frozen backbone, as a scikit-learn estimator."""

import copy
import os
import threading
from collections.abc import Iterable, Mapping
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from softprompt.data.sources import read_rows
from softprompt.encoders import PrefixTuning, PromptEncoder, PromptTuning
from softprompt.errors import SoftpromptError, short_repr
from softprompt.model import PromptModel
from softprompt.tasks import Label, Task
from softprompt.tasks.rows import Row, as_python
from softprompt.training import Trainer

TASK_NAME = "classifier"
_LOADING_LOCK = threading.Lock()


class PromptClassifier(ClassifierMixin, BaseEstimator):
    """A text classifier for scikit-learn's `Pipeline`, `cross_val_score` and `GridSearchCV`.

    All classifiers on one backbone share its weights, which are loaded once in each process.
    Pickling one keeps its prompt and the backbone's name, but not those weights.

    Args:
        backbone: A model's name on the Hugging Face Hub, a folder, or a `PromptModel`.
        template: The task's template. With several fields, give rows as dicts or a DataFrame.
        label_words: A word or phrase for each class. By default each is its own name.
        method: An unused encoder, which is copied for each fit. By default `PrefixTuning()`,
            or `PromptTuning()` on a backbone that can't take a prefix.
        validation: A share of the rows to hold out, which picks the step and fits a temperature.
        **trainer_options: Options of `Trainer`, such as `steps` and `learning_rate`. They are
            parameters of the estimator too, so a grid can search over any of them.

    Attributes:
        classes_: The classes, in the order of the columns of `predict_proba`.
        model_: A `PromptModel` whose one task is named `"classifier"`, to save or to report on.
        history_: What `Trainer.fit` returned.
    """

    def __init__(
        self,
        backbone: str | os.PathLike[str] | PromptModel,
        *,
        template: str = "{text}",
        label_words: Mapping[Any, str] | None = None,
        method: PromptEncoder | None = None,
        validation: float | None = None,
        **trainer_options: Any,
    ) -> None:
        self.backbone = backbone
        self.template = template
        self.label_words = label_words
        self.method = method
        self.validation = validation
        self._trainer_options = trainer_options

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the estimator's parameters, with the trainer's options that were given."""
        return super().get_params(deep) | self._trainer_options

    def set_params(self, **parameters: Any) -> Self:
        """Change the estimator's parameters, or any of the trainer's options."""
        options = {
            name: parameters.pop(name) for name in Trainer.option_names() & parameters.keys()
        }
        self._trainer_options = self._trainer_options | options
        return super().set_params(**parameters)

    def fit(self, X: Iterable[Row], y: Iterable[Label]) -> Self:
        """Train a new prompt on the texts `X` and their classes `y`, and return the estimator."""
        unknown = self._trainer_options.keys() - Trainer.option_names()
        if unknown:
            raise SoftpromptError(
                f"PromptClassifier has no option {min(unknown)!r}. Its trainer's options are "
                f"{', '.join(sorted(Trainer.option_names()))}."
            )
        targets = _read_classes(y)
        classes = np.unique(targets)
        task = Task(self.template, self._labels(classes), target="class to learn")
        inputs = _read_inputs(X, task)
        if len(inputs) != len(targets):
            raise SoftpromptError(
                f"Expected one class for each text, but found {len(targets)} for {len(inputs)}."
            )
        rows = []
        for row, target in zip(inputs, targets.tolist(), strict=True):
            rows.append({**task.fields(row), task.target: target})

        model = self._empty_model()
        encoder = copy.deepcopy(self.method)
        if encoder is None:
            encoder = PrefixTuning() if model.takes_prefix else PromptTuning()
        model.add_task(TASK_NAME, task, encoder)
        options: dict[str, Any] = {"progress": False, **self._trainer_options}
        trainer = Trainer(model, TASK_NAME, **options)
        self.history_ = trainer.fit(rows, self.validation)
        self.classes_ = classes
        self.model_ = model
        return self

    def predict_proba(self, X: Iterable[Row]) -> np.ndarray:
        """Return `[texts, classes]`: the probability of each of `classes_` for each text."""
        check_is_fitted(self)
        rows = _read_inputs(X, self.model_.get_task(TASK_NAME))
        probabilities = [list(row.values()) for row in self.model_.predict_proba(rows, TASK_NAME)]
        return np.array(probabilities).reshape(len(rows), len(self.classes_))

    def predict(self, X: Iterable[Row]) -> np.ndarray:
        """Return the likeliest class of each text."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def __sklearn_clone__(self) -> Self:
        # The default would make a deep copy of a backbone that was given as a model.
        return type(self)(**self.get_params(deep=False))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if isinstance(self.backbone, PromptModel):
            raise SoftpromptError(
                "A classifier that was given a PromptModel can't be pickled or sent to another "
                "process. Give the backbone's name or folder instead."
            )
        if "model_" in state:
            state["model_"] = self.model_.prompt_file(TASK_NAME)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        prompt_file = state.pop("model_", None)
        super().__setstate__(state)
        if prompt_file is not None:
            self.model_ = self._empty_model()
            self.model_.load_task(prompt_file)

    def _labels(self, classes: np.ndarray) -> dict[Label, str]:
        """A fold may lack some of the classes that `label_words` has."""
        words = {as_python(label): word for label, word in (self.label_words or {}).items()}
        return {label: words.get(label, str(label)) for label in classes.tolist()}

    def _empty_model(self) -> PromptModel:
        if isinstance(self.backbone, PromptModel):
            return self.backbone.without_tasks()
        if not isinstance(self.backbone, str | os.PathLike):
            raise SoftpromptError(
                "Expected the backbone's name, its folder or a PromptModel, but found "
                f"{short_repr(self.backbone)}."
            )
        name = os.fspath(self.backbone)
        with _LOADING_LOCK:
            return _load(name, _folder_version(name)).without_tasks()


@lru_cache(maxsize=2)
def _load(name: str, folder_version: object) -> PromptModel:
    """`folder_version` is only part of the cache's key."""
    return PromptModel.from_pretrained(name)


def _folder_version(name: str) -> object:
    """Changes if a model is saved over the folder, or the name comes to mean another folder."""
    folder = Path(name)
    if not folder.is_dir():
        return None
    files = frozenset((file.name, file.stat().st_mtime_ns) for file in folder.iterdir())
    return folder.resolve(), files


def _read_classes(classes: Iterable[Label]) -> np.ndarray:
    """Return `[texts]`, with each text's class."""
    cells = np.asarray(classes, dtype=object)
    has_lists = any(isinstance(cell, list | tuple | set | np.ndarray) for cell in cells.flat)
    if has_lists or cells.shape[1:] not in ((), (1,)):
        raise SoftpromptError(
            "Expected one class for each text, but found lists. For several labels a row, train "
            "sp.Task(..., multi_label=True) with sp.Trainer."
        )
    for number, cell in enumerate(cells.flat, 1):
        if not isinstance(cell, str | Real | np.bool_) or cell != cell:  # Only NaN differs so.
            raise SoftpromptError(
                f"Row {number}: expected a class, but found {short_repr(cell)}. Give each text a "
                "name or a number, and leave out those that have none."
            )
    targets: np.ndarray = column_or_1d(classes, warn=True)
    check_classification_targets(targets)
    return targets


def _read_inputs(inputs: Iterable[Row], task: Task) -> list[Row]:
    """A table of one column, as a `ColumnTransformer` gives, counts as a list of its texts."""
    if isinstance(inputs, str):
        raise SoftpromptError(f"Expected a list of texts, but found {short_repr(inputs)}.")
    if getattr(inputs, "shape", ())[1:] == (1,):
        inputs = np.asarray(inputs)[:, 0].tolist()
    return read_rows(inputs, task.columns)
