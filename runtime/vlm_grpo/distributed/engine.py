"""The base engine, with a complete model on every rank: one process, or DDP. Sharded engines subclass it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.config.components import EngineConfig
from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.distributed.optimizer import AnyOptimizer, Optimizer, ReplicatedOptimizer
from vlm_grpo.models.device import reporting_out_of_memory
from vlm_grpo.models.encoding import EncodedMedia, Encoder
from vlm_grpo.models.file_layout import in_file_layout
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.quantization import QuantizedLinear


class Pass(IntEnum):
    """The kinds of pass through a model, cheapest first. Each kind uses a different set of weights."""

    VISION = 1
    LANGUAGE = 2
    BOTH = 3  # the model's own forward pass, with pixels


class Engine:
    is_sharded = False
    samples_on_shards = False  # if False, the sampler runs on complete weights

    def __init__(self, policy: Policy, config: EngineConfig, mesh: Mesh) -> None:
        self.policy, self.mesh, self.world, self._config = policy, mesh, mesh.world, config
        # Tensors from the model's files that transformers does not load. Only the main rank holds them. They do
        # not train, and are copied into every saved model.
        self.unused_tensors: dict[str, Tensor] = {}

    def add_frozen(self, model: Policy, encoder: Encoder | None = None) -> Policy:
        """Places a model that never trains, such as the reference. Use the returned policy from then on.

        Pass `encoder` if the model does not use the policy's encoder.
        """
        return model

    def make_optimizer(self) -> AnyOptimizer:
        kind = Optimizer if self.mesh.data_size == 1 else ReplicatedOptimizer
        return kind(self.policy.trainable(), self._config.optimizer)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Wraps any use of the built-in sampler. All ranks must enter this context together."""
        yield

    @contextmanager
    def sampling_batch(self) -> Iterator[None]:
        """Wraps one batch inside `sampling`.

        Ranks may do unequal amounts of work inside this context, `scoring` and `accumulating`.
        """
        with self._local_passes("sample"):
            yield

    @contextmanager
    def scoring(self, policy: Policy) -> Iterator[None]:
        """Wraps passes of the policy or the reference that need no gradients."""
        with policy.active(), self._local_passes("reference"):
            yield

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Wraps the calls of `backward` for one update. The gradients are summed over all ranks."""
        with self._local_passes("update"):
            yield

    def _local_passes(self, phase: str) -> AbstractContextManager[None]:
        """Wraps passes that involve no other rank.

        If such a pass runs out of memory, all ranks can still stop and save.
        """
        return reporting_out_of_memory(lambda: phase) if self.world.size > 1 else nullcontext()

    def expect(self, policy: Policy, passes: Sequence[tuple[Pass, bool]]) -> None:
        """Announces this rank's passes in `scoring` or `accumulating`: the kind, and whether it has gradients."""

    def dummy_media(self, policy: Policy) -> EncodedMedia:
        """A small image, for a rank that takes part in a vision pass and has no image of its own."""
        raise NotImplementedError("Only the passes of a sharded model involve other ranks.")

    def backward(self, kind: Pass, loss: Callable[[], Tensor]) -> None:
        value = loss()
        if value.requires_grad:  # False for a text row when only the vision modules train
            value.backward()

    def weight(self, name: str) -> Tensor:
        """One complete weight of the policy. All ranks must call this together."""
        return self.policy.runner.weight(name)

    @torch.no_grad()
    def merged_weights(self, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields each complete weight with LoRA merged, under the name that it has without LoRA.

        4-bit weights are dequantized. All ranks must iterate together, and must not stop early.
        """
        model: Any = self.policy.model
        for name, weight in model.named_parameters():
            path = name.rpartition(".")[0]
            is_packed = name.endswith(".packed") and isinstance(model.get_submodule(path), QuantizedLinear)
            has_adapter = path.endswith(".base_layer") and (is_packed or name.endswith(".weight"))
            if ".lora_" in name or (trained_only and not (has_adapter or weight.requires_grad)):
                continue
            value = model.get_submodule(path).weight if is_packed else self.weight(name)
            if has_adapter:
                layer = path.removesuffix(".base_layer")
                down, up = (self.weight(f"{layer}.lora_{side}.default.weight").float() for side in "AB")
                delta = up @ down * model.get_submodule(layer).scaling["default"]
                value = (value.float() + delta).to(value.dtype)
            yield plain_name(f"{path}.weight" if is_packed else name), value

    def file_tensors(self, for_vllm: bool = False, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """`merged_weights` and the saved buffers, named and laid out as in the model's published files."""
        model = self.policy.model
        saved = model.state_dict(keep_vars=True).keys()
        buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved and not trained_only]
        for name, tensor in itertools.chain(buffers, self.merged_weights(trained_only)):
            yield from in_file_layout(model, self.policy.family, {name: tensor}, for_vllm).items()


def plain_name(name: str) -> str:
    return name.replace(".base_layer.", ".")
