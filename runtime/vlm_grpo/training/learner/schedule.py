"""The learning rate as a function of the step, so a resumed run has no scheduler state to restore."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from vlm_grpo.config.components import ScheduleConfig
from vlm_grpo.core.findings import InputError, describe

_WITHOUT_KEYWORDS = ("linear", "constant", "constant_with_warmup")


def learning_rate_schedule(config: ScheduleConfig, total_steps: int) -> Callable[[int], float]:
    """Maps the number of steps already taken to the learning rate of the next step."""
    warmup = config.warmup_steps or math.ceil(config.warmup_ratio * total_steps)
    # transformers' `constant` schedule silently ignores the warm-up.
    name = "constant_with_warmup" if config.lr_scheduler_type == "constant" else config.lr_scheduler_type
    dummy_optimizer = torch.optim.SGD([torch.zeros(1)], lr=config.learning_rate)
    try:
        if config.lr_scheduler_kwargs and name in _WITHOUT_KEYWORDS:
            raise ValueError("it takes no keyword arguments")
        factor = get_scheduler(name, dummy_optimizer, warmup, total_steps, config.lr_scheduler_kwargs).lr_lambdas[
            0
        ]
    except (TypeError, ValueError) as error:
        message = f"The {config.lr_scheduler_type} schedule cannot be built ({describe(error)})."
        raise InputError("bad-value", message, "Correct --lr_scheduler_kwargs.") from error
    return lambda steps_taken: config.learning_rate * factor(steps_taken)
