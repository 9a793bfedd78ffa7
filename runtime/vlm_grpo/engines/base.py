"""A whole model on every rank: one process, or DDP. The sharded engines override what differs."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.config.schema import Settings
from vlm_grpo.engines.replicated import ReplicatedOptimizer
from vlm_grpo.learner.optimizer import AnyOptimizer, Optimizer
from vlm_grpo.models.device import naming_out_of_memory
from vlm_grpo.models.file_layout import in_file_layout
from vlm_grpo.models.policy import Policy
from vlm_grpo.ranks.world import World


class Pass(IntEnum):
    """The kinds of pass through a model that touch different weights. Cheap ones come first."""

    VISION = 1
    LANGUAGE = 2
    BOTH = 3  # the model's own forward pass, with pixels


class Engine:
    is_sharded = False
    samples_on_shards = False  # rather than on whole weights

    def __init__(self, policy: Policy, reference: Policy | None, settings: Settings, world: World) -> None:
        self.policy, self.reference, self.settings, self.world = policy, reference, settings, world
        # Of the model's files, on the main rank. They do not train, and every saved model gets them back.
        self.unused_tensors: dict[str, Tensor] = {}

    def make_optimizer(self) -> AnyOptimizer:
        return (Optimizer if self.world.size == 1 else ReplicatedOptimizer)(self.policy.trainable(), self.settings)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """All ranks enter together, around any use of the built-in sampler."""
        yield

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Inside `sampling`, around one batch. Within this and the next two, ranks may do unequal work."""
        with self._local_passes("sample"):
            yield

    @contextmanager
    def scoring(self, policy: Policy) -> Iterator[None]:
        """Around passes of the policy or the reference without gradients."""
        with policy.active(), self._local_passes("reference"):
            yield

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around the calls of `backward` for one update. Their gradients add up over all ranks."""
        with self._local_passes("update"):
            yield

    def _local_passes(self, phase: str) -> AbstractContextManager[None]:
        """No other rank takes part in them, so after one runs out of memory, all can still stop and save."""
        return naming_out_of_memory(lambda: phase) if self.world.size > 1 else nullcontext()

    def backward(self, kind: Pass, loss: Callable[[], Tensor]) -> None:
        value = loss()
        if value.requires_grad:  # not so for text rows when only vision trains
            value.backward()

    def weight(self, name: str) -> Tensor:
        """One whole weight of the policy. All ranks ask together, as for the reference's."""
        return self.policy.model.get_parameter(name).detach()

    def reference_weight(self, name: str) -> Tensor:
        assert self.reference is not None
        return self.reference.model.get_parameter(name).detach()

    def set_reference_weight(self, name: str, value: Tensor) -> None:
        self.reference_weight(name).copy_(value)

    @torch.no_grad()
    def merged_weights(self, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Whole weights, one at a time, under the plain model's names and with LoRA merged.

        All ranks iterate together, to the end.
        """
        model: Any = self.policy.model
        for name, weight in model.named_parameters():
            layer = name.removesuffix(".base_layer.weight")
            if layer != name:
                down, up = (self.weight(f"{layer}.lora_{side}.default.weight").float() for side in "AB")
                delta = up @ down * model.get_submodule(layer).scaling["default"]
                yield plain_name(name), (self.weight(name).float() + delta).to(weight.dtype)
            elif ".lora_" not in name and (weight.requires_grad or not trained_only):
                yield plain_name(name), self.weight(name)

    def file_tensors(self, for_vllm: bool = False) -> Iterator[tuple[str, Tensor]]:
        """`merged_weights` and the saved buffers, named and laid out as in the model's published files."""
        model = self.policy.model
        saved = model.state_dict(keep_vars=True).keys()
        buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
        for name, tensor in itertools.chain(buffers, self.merged_weights()):
            yield from in_file_layout(model, self.policy.adapter, {name: tensor}, for_vllm).items()


def plain_name(name: str) -> str:
    return name.replace(".base_layer.", ".")
