"""A loaded model, with the two ways to run it: the shared-prompt row and transformers' plain batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vlm_grpo.models.adapter import Adapter, Features
from vlm_grpo.models.attention import AttentionPlan
from vlm_grpo.models.distribution import TokenDistribution
from vlm_grpo.models.encoding import EncodedMedia, Prompt, Stretch
from vlm_grpo.models.features import FeatureStore
from vlm_grpo.models.joining import joined_inputs
from vlm_grpo.models.packing import PackedRow, Segment
from vlm_grpo.models.routing import Routing
from vlm_grpo.models.varlen import Kernel

FeatureSource = Callable[[EncodedMedia], Features]


@dataclass
class Policy:
    model: Any
    adapter: Adapter
    distribution: TokenDistribution
    features: FeatureStore
    shares_prompt: bool
    shares_media: bool
    lora: Any = None  # peft's wrapper; its layers live inside `model`
    routing: Routing | None = None
    # Entered around every use. A LoRA reference is the policy's own model with the adapter switched off.
    active: Callable[[], AbstractContextManager[Any]] = nullcontext
    varlen: Kernel | None = None

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def head(self) -> nn.Module:
        return self.adapter.head(self.model)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    @property
    def trains_vision(self) -> bool:
        return any(self.adapter.part_of(name) != "language" for name in self.trainable())

    def segment(self, prompt: Prompt, completions: Sequence[Sequence[int]] = ()) -> Segment:
        return Segment(prompt.token_ids, self.adapter.positions(self.model, prompt.inputs), completions)

    def pack(self, segments: Sequence[Segment]) -> PackedRow:
        return PackedRow(segments, self.device, self.varlen, self.distribution.placeholder_ids)

    def positions(self, stretches: Sequence[Stretch], axes: Sequence[int]) -> Tensor:
        """From 0. Each stretch goes on from the largest position before it, as text does after an image."""
        parts, first = [], 0
        for stretch in stretches:
            if isinstance(stretch, Prompt):
                own = self.adapter.positions(self.model, stretch.inputs)
            else:
                own = torch.arange(len(stretch))
            parts.append((first + own).expand(*axes, -1))
            first += int(own.max()) + 1
        return torch.cat(parts, dim=-1)

    def run_packed(
        self, row: PackedRow, prompts: Sequence[Prompt], features: FeatureSource, plan: AttentionPlan | None = None
    ) -> Tensor:
        """The head's input at every place of the row."""
        inputs = {"input_ids": row.input_ids, "position_ids": row.position_ids, "attention_plan": plan or row}
        inputs |= self._encoder_outputs([media for prompt in prompts for media in prompt.media], features)
        return self.adapter.head_inputs(self.model, row.input_ids.shape[1], **inputs)[0]

    def plain_inputs(self, prompt: Prompt, tails: Tensor, features: FeatureSource) -> dict[str, Any]:
        """transformers' inputs for one row a tail: the whole prompt, then that tail."""
        count, added = tails.shape
        inputs: dict[str, Any] = {}
        for name, tensor in prompt.inputs.items():
            if self.shares_media and name.startswith("pixel_"):
                continue
            if not isinstance(tensor, Tensor):
                inputs[name] = tensor * count  # a list, with one entry an image or a row
                continue
            tensor = tensor.to(self.device).repeat(count, *[1] * (tensor.ndim - 1))
            if name == "input_ids":
                tensor = torch.cat([tensor, tails.to(self.device)], dim=1)
            elif name.endswith("token_type_ids"):
                tensor = nn.functional.pad(tensor, (0, added))
            elif name in ("attention_mask", "cross_attention_mask"):
                tensor = torch.cat([tensor, tensor[:, -1:].repeat_interleave(added, dim=1)], dim=1)
            inputs[name] = tensor
        return inputs | (self._encoder_outputs(prompt.media * count, features) if self.shares_media else {})

    def episode_inputs(
        self, rows: Sequence[Sequence[Stretch]], features: FeatureSource, pad_left: bool
    ) -> dict[str, Any]:
        """transformers' inputs for rows that each have images of their own."""
        joined = joined_inputs(rows, self.distribution.end_ids[0], pad_left, with_pixels=not self.shares_media)
        inputs = {name: one.to(self.device) if isinstance(one, Tensor) else one for name, one in joined.items()}
        media = [media for row in rows for one in row if isinstance(one, Prompt) for media in one.media]
        return inputs | (self._encoder_outputs(media, features) if self.shares_media else {})

    def _encoder_outputs(self, media: Sequence[EncodedMedia], features: FeatureSource) -> dict[str, Any]:
        dtype = self.model.get_input_embeddings().weight.dtype
        by_kind: dict[str, list[Features]] = {}
        for one in media:
            by_kind.setdefault(one.kind, []).append(tuple(tensor.to(dtype) for tensor in features(one)))
        outputs = {kind: self.adapter.encoder_output(found) for kind, found in by_kind.items()}
        return {"mm_encoder_outputs": outputs} if outputs else {}
