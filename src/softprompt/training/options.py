"""Read those of a trainer's options that need more than a glance."""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import cast

import torch
from accelerate import Accelerator

from softprompt.errors import SoftpromptError, format_list, short_repr
from softprompt.model import PromptModel

AUTOCAST_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
FP16_LOSS_SCALE = 2.0**10


def check_learning_rate(rate: object) -> None:
    if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
        raise SoftpromptError(f"learning_rate must be a number above 0, but is {short_repr(rate)}.")


def data_by_task[T](
    data: T | Mapping[str, T] | None, names: Sequence[str], role: str
) -> dict[str, T]:
    """Return `{name: data}` for the tasks that have any. `role` names the data in an error."""
    if data is None:
        return {}
    if isinstance(data, Mapping) and data.keys() <= set(names):
        return {name: cast(T, rows) for name, rows in data.items() if rows is not None}
    if len(names) == 1:
        return {names[0]: cast(T, data)}  # A dict of columns is data too.
    found = f"the keys {format_list(data)}" if isinstance(data, Mapping) else type(data).__name__
    raise SoftpromptError(
        f"Expected the {role} data as {{name: data}} for {format_list(names)}, but found {found}."
    )


def choose_precision(given: str | None, accelerator: Accelerator | None, model: PromptModel) -> str:
    """The option, or else the user's accelerator's, or else what `accelerate launch` was told."""
    # accelerate's global state is never asked, since any earlier trainer may have left it there.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    precision = given or (accelerator.mixed_precision if accelerator else launched)
    if precision not in AUTOCAST_DTYPES:
        raise SoftpromptError(
            f"mixed_precision must be 'no', 'bf16' or 'fp16', but is {precision!r}."
        )
    if {AUTOCAST_DTYPES[precision], model.backbone.dtype} == {torch.bfloat16, torch.float16}:
        raise SoftpromptError(
            f"mixed_precision is {precision!r}, but the backbone is in the other half "
            "precision. Choose one of them."
        )
    return precision


def initial_loss_scale(precision: str, model: PromptModel) -> float:
    """Small gradients vanish in fp16 unless the loss is scaled up first."""
    uses_fp16 = precision == "fp16" or model.backbone.dtype == torch.float16
    return FP16_LOSS_SCALE if uses_fp16 else 1.0


def choose_accumulation(given: int, accelerator: Accelerator | None) -> int:
    """The option, unless the user's accelerator or `accelerate launch` asks for more passes."""
    if accelerator is not None:
        return max(given, accelerator.gradient_accumulation_steps)
    launched = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
    return max(given, int(launched)) if launched.isdigit() else given
