"""A plain copy of a sharded model, which holds weights only while they are gathered.

Sampling runs on it, so decoding pays for no engine's hooks and makes no collective call. The rest of the trainer
reads names, shapes and the config from it.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vlm_grpo.models.device import Placement
from vlm_grpo.models.fp32_head import forget_converted_heads
from vlm_grpo.models.policy import Policy


def hollow_copy(policy: Policy, placement: Placement) -> tuple[Any, Any]:
    """The model and its LoRA wrapper."""
    memo: dict[int, Any] = {id(policy.routing): policy.routing}  # its hooks serve both models
    for weight in policy.model.parameters():
        widens = placement.dtype == torch.float32 and weight.is_floating_point()
        hollow = _hollow(weight.shape, torch.float32 if widens else weight.dtype, placement.device)
        memo[id(weight)] = nn.Parameter(hollow, weight.requires_grad)
    model, lora = copy.deepcopy((policy.model, policy.lora), memo)
    move_buffers(model, placement.device)
    return model, lora


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)


@contextmanager
def filled(model: nn.Module, weights: Iterable[nn.Parameter], fetch: Callable[[str], Tensor]) -> Iterator[None]:
    wanted = set(weights)
    named = [(name, weight) for name, weight in model.named_parameters() if weight in wanted]
    try:
        for name, weight in named:
            weight.data = fetch(name)
        yield
    finally:
        for _, weight in named:
            weight.data = _hollow(weight.shape, weight.dtype, weight.device)
        forget_converted_heads(model)


def _hollow(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Takes no memory, and any use of it shows."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)
