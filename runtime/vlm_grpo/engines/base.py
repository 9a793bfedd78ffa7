"""The engine of one process, and the interface of the others."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from vlm_grpo.models.policy import Policy


class Engine:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """All ranks enter together. Inside, each may run the policy as often as it likes."""
        yield

    @torch.no_grad()
    def merged_weights(self, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Whole weights, one at a time, under the plain model's names and with LoRA merged.

        All ranks iterate together, to the end. A tensor is valid until the next is asked for.
        """
        model = self.policy.model
        for name, weight in model.named_parameters():
            if ".base_layer.weight" in name:
                delta = model.get_submodule(name.removesuffix(".base_layer.weight")).get_delta_weight("default")
                yield name.replace(".base_layer.", "."), (weight.float() + delta).to(weight.dtype)
            elif ".lora_" not in name and (weight.requires_grad or not trained_only):
                yield name.replace(".base_layer.", "."), weight.detach()
