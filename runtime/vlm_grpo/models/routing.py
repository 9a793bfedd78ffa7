"""Routing replay: the learner uses the experts that the sampler chose.

If two experts have nearly equal scores, rounding can make two passes choose different experts. The passes then
compute different functions. With replay, the gate weights still come from the current logits, so the routers still
train.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Each returns (logits, weights, experts), with weights from a softmax.
_ROUTERS = ("Qwen3MoeTopKRouter", "Qwen3VLMoeTextTopKRouter", "Qwen3_5MoeTopKRouter")


def routers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in _ROUTERS]


class Routing:
    def __init__(self, model: Any) -> None:
        self._chosen: list[Tensor] | None = None
        self._forced: Tensor | None = None
        for layer, router in enumerate(routers_of(model)):
            router.register_forward_hook(partial(self._on_routing, layer))

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._chosen = []
        try:
            yield
        finally:
            self._chosen = None

    def take(self) -> Tensor:
        """The experts chosen in the last forward pass: [tokens, layers, experts per token]."""
        assert self._chosen
        chosen, self._chosen = self._chosen, []
        return torch.stack(chosen, dim=1).to("cpu", torch.int16)

    @contextmanager
    def replaying(self, experts: Tensor) -> Iterator[None]:
        """Keep this open through the backward pass, where checkpointed layers run again."""
        self._forced = experts
        try:
            yield
        finally:
            self._forced = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        chosen, forced, self._chosen, self._forced = self._chosen, self._forced, None, None
        try:
            yield
        finally:
            self._chosen, self._forced = chosen, forced

    def _on_routing(self, layer: int, router: Any, _inputs: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, weights, experts = output
        if self._chosen is not None:
            self._chosen.append(experts)
        if self._forced is None:
            return output
        experts = self._forced[:, layer].to(experts)
        if getattr(router, "norm_topk_prob", True):
            gates = logits.float().gather(1, experts).softmax(-1)
        else:
            gates = logits.float().softmax(-1).gather(1, experts)
        return logits, gates.to(weights.dtype), experts
