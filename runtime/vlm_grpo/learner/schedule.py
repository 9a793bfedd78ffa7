"""The learning rate as a function of the step, which leaves a resumed run nothing to restore."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import InputError, describe

_WITHOUT_KEYWORDS = ("linear", "constant", "constant_with_warmup")


def learning_rate_schedule(settings: Settings, total_steps: int) -> Callable[[int], float]:
    """Maps the number of steps already taken to the next one's rate."""
    warmup = settings.warmup_steps or math.ceil(settings.warmup_ratio * total_steps)
    # transformers' `constant` drops the warm-up without a word.
    name = "constant_with_warmup" if settings.lr_scheduler_type == "constant" else settings.lr_scheduler_type
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=settings.learning_rate)
    try:
        if settings.lr_scheduler_kwargs and name in _WITHOUT_KEYWORDS:
            raise ValueError("it takes no keywords")
        factor = get_scheduler(name, stand_in, warmup, total_steps, settings.lr_scheduler_kwargs).lr_lambdas[0]
    except (TypeError, ValueError) as error:
        message = f"The {settings.lr_scheduler_type} schedule cannot be built ({describe(error)})."
        raise InputError("bad-value", message, "Correct --lr_scheduler_kwargs.") from error
    return lambda steps_taken: settings.learning_rate * factor(steps_taken)
