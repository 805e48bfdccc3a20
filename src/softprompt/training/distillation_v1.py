"""Resume a distillation whose checkpoint has format 1."""

from softprompt.training.checkpoint import Checkpoint, RunConfig
from softprompt.training.outputs import Outputs
from softprompt.training.task_state import TaskState
from softprompt.training.trainer import Trainer


def resumes_format_1(trainer: Trainer) -> bool:
    """Whether a run that began in format 1 is waiting at the trainer's output."""
    path = Outputs.choose(trainer.output, trainer.tasks).checkpoint
    checkpoint = None if path is None else Checkpoint.read(path)
    return checkpoint is not None and checkpoint.config.began_in_format_1


class Format1StudentTrainer(Trainer):
    """A trainer that doesn't compare its rows with the checkpoint's.

    The checkpoint's digests cover every bit of the teacher's probabilities, and another release
    computes those only up to rounding.
    """

    def _restore(self, checkpoint: Checkpoint, config: RunConfig, states: list[TaskState]) -> None:
        for setting, value in checkpoint.config.settings.items():
            if setting.startswith(("the training data", "the validation data")):
                config.settings[setting] = value
        super()._restore(checkpoint, config, states)
