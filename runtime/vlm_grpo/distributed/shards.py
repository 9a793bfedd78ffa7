"""The interface to one sharded model, which is implemented for FSDP and for DeepSpeed."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from vlm_grpo.distributed.optimizer import AnyOptimizer


class Shards(Protocol):
    """Every method is a collective: all ranks must call it together."""

    def run(self, compute: Callable[[], Any]) -> Any:
        """Runs `compute` as one pass through the model. `compute` may call any of the model's modules."""

    def backward(self, compute: Callable[[], Tensor]) -> None:
        """Like `run`, followed by the backward pass of the loss. Gradients are averaged over the ranks."""

    def reshard(self) -> None:
        """Frees the weights that are still gathered after a series of passes."""

    def weight(self, name: str) -> Tensor:
        """One complete weight, on the device, in the dtype that it has in an unsharded run."""

    def make_optimizer(self, dummy_backward: Callable[[], None]) -> AnyOptimizer: ...


class Root(nn.Module):
    """Runs an arbitrary function as the `forward` of a root module.

    FSDP and DeepSpeed attach their hooks to the root module's `forward`, but the trainer calls submodules of the
    model directly.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.compute: Callable[[], Any] = tuple

    def forward(self) -> Any:
        compute, self.compute = self.compute, tuple
        return compute()


Dtypes = Mapping[str, torch.dtype]
