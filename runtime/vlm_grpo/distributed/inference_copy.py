"""An unsharded copy of a sharded model, which holds weights only while they are gathered.

The built-in sampler runs on the copy, so decoding runs no engine hooks and makes no collective call. The rest of
the trainer reads names, shapes and the config from the copy. Running a module whose weights are not gathered
raises an error.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from vlm_grpo.models.device import Placement
from vlm_grpo.models.fp32_head import forget_converted_heads
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.stored_weights import placeholder


class InferenceCopy:
    def __init__(self, policy: Policy, placement: Placement) -> None:
        memo: dict[int, Any] = {id(policy.routing): policy.routing}  # both models share one Routing object
        for weight in policy.model.parameters():
            upcasts = placement.dtype == torch.float32 and weight.is_floating_point()
            empty = placeholder(weight.shape, torch.float32 if upcasts else weight.dtype, placement.device)
            memo[id(weight)] = nn.Parameter(empty, weight.requires_grad)
        self.model, self.lora = copy.deepcopy((policy.model, policy.lora), memo)
        move_buffers(self.model, placement.device)
        self._guards: dict[nn.Module, RemovableHandle] = {}
        self._guard(self.model.modules())

    @contextmanager
    def gathered(self, part: nn.Module, fetch: Callable[[str], Tensor]) -> Iterator[None]:
        """Inside this context, the module `part` of the copy has its weights and can run."""
        wanted = set(part.parameters())
        named = [(name, weight) for name, weight in self.model.named_parameters() if weight in wanted]
        usable = [module for module in part.modules() if module in self._guards]
        for module in usable:
            self._guards.pop(module).remove()
        try:
            for name, weight in named:
                weight.data = fetch(name)
            yield
        finally:
            for _, weight in named:
                weight.data = placeholder(weight.shape, weight.dtype, weight.device)
            forget_converted_heads(self.model)
            self._guard(usable)

    def _guard(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if next(module.parameters(recurse=False), None) is not None:
                self._guards[module] = module.register_forward_pre_hook(_raise_not_gathered)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)


def _raise_not_gathered(module: nn.Module, _inputs: Any) -> None:
    raise RuntimeError(
        f"{type(module).__name__} belongs to a sharded model, and its weights are not gathered. "
        "Run the model through policy.runner, or inside engine.sampling()."
    )
