"""What FSDP and DeepSpeed each make of one model."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from vlm_grpo.learner.optimizer import AnyOptimizer


class Shards(Protocol):
    """Every call is collective."""

    def run(self, compute: Callable[[], Any]) -> Any:
        """One pass through the model, whichever of its modules `compute` calls."""

    def backward(self, compute: Callable[[], Tensor]) -> None:
        """The same, for a loss. Gradients are averaged over the ranks."""

    def rest(self) -> None:
        """After a series of passes: free what is still gathered."""

    def weight(self, name: str) -> Tensor:
        """Whole, on the device, in the dtype that it has in one process."""

    def make_optimizer(self, idle_backward: Callable[[], None]) -> AnyOptimizer: ...


class Root(nn.Module):
    """Both libraries hang their bookkeeping on one module's forward, and the trainer calls a model's parts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.compute: Callable[[], Any] = tuple

    def forward(self) -> Any:
        compute, self.compute = self.compute, tuple
        return compute()


Dtypes = Mapping[str, torch.dtype]
