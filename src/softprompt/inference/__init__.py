"""The one route from rows to their answers, for `PromptModel`, the server and validation.

`rendering` turns rows into `requests`, the `scheduler` runs those within its budgets, and each
request turns what the model computed into its output.
"""

from softprompt.inference.offline import first_token_logits, run, validate
from softprompt.inference.rendering import (
    all_task_requests,
    label_requests,
    map_by_task,
    prediction_requests,
    task_requests,
    text_requests,
)
from softprompt.inference.requests import (
    LabelRequest,
    Probabilities,
    Request,
    RequestOutput,
    TextRequest,
)
from softprompt.inference.scheduler import Scheduler
from softprompt.inference.submission import OnBatch, StepOutput, Submission

__all__ = [
    "LabelRequest",
    "OnBatch",
    "Probabilities",
    "Request",
    "RequestOutput",
    "Scheduler",
    "StepOutput",
    "Submission",
    "TextRequest",
    "all_task_requests",
    "first_token_logits",
    "label_requests",
    "map_by_task",
    "prediction_requests",
    "run",
    "task_requests",
    "text_requests",
    "validate",
]
