"""A loaded model, with the two ways to run it: the shared-prompt row and transformers' plain batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from vlm_grpo.core.findings import Finding
from vlm_grpo.models.attention import AttentionPlan
from vlm_grpo.models.cpu.thin_products import thin_products
from vlm_grpo.models.distribution import TokenDistribution
from vlm_grpo.models.encoding import EncodedMedia, EpisodePart, Prompt
from vlm_grpo.models.families.base import Features, ModelFamily
from vlm_grpo.models.features import FeatureStore
from vlm_grpo.models.packing import PackedRow, Segment
from vlm_grpo.models.routing import Routing
from vlm_grpo.models.runner import ModelRunner
from vlm_grpo.models.sequence_parallel import Team
from vlm_grpo.models.varlen import Kernel

FeatureSource = Callable[[EncodedMedia], Features]


@dataclass
class Policy:
    runner: ModelRunner
    distribution: TokenDistribution
    features: FeatureStore
    shares_prompt: bool
    shares_media: bool
    lora: Any = None  # peft's wrapper; its layers live inside `model`
    routing: Routing | None = None
    # A context to enter for every use. A LoRA reference is the policy's own model with the adapter disabled.
    active: Callable[[], AbstractContextManager[Any]] = nullcontext
    varlen: Kernel | None = None
    team: Team | None = None  # with sequence parallelism, the ranks that divide each of the learner's passes
    known_positions: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # of the prompts in use

    @property
    def model(self) -> Any:
        return self.runner.model

    @property
    def family(self) -> ModelFamily:
        return self.runner.family

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def head(self) -> Callable[[Tensor], Tensor]:
        return self.runner.head

    @contextmanager
    def decoding(self, report: Callable[[Finding], None]) -> Iterator[None]:
        """Wraps the built-in sampler's decoding. The weights do not change inside, and no gradient is computed.

        A step that is recorded inside this context must not be replayed after the context ends.
        """
        with thin_products(self.model, report), self._grouped_adapters():
            yield

    def _grouped_adapters(self) -> AbstractContextManager[None]:
        if not hasattr(self.model, "peft_config"):  # peft sets this on a model that has an unmerged adapter
            return nullcontext()
        from vlm_grpo.models.lora_layers import grouped_adapters

        language = [
            (name, one) for name, one in self.model.named_modules() if self.family.part_of(name) == "language"
        ]
        return grouped_adapters(language, self.model.get_input_embeddings().weight.dtype)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    @property
    def trains_vision(self) -> bool:
        return any(self.family.part_of(name) != "language" for name in self.trainable())

    def segment(self, prompt: Prompt, completions: Sequence[Sequence[int]] = ()) -> Segment:
        if (ids := prompt.inputs["input_ids"]) not in self.known_positions:
            self.known_positions[ids] = self.family.positions(self.model, prompt.inputs)
        return Segment(prompt.token_ids, self.known_positions[ids], completions)

    def pack(self, segments: Sequence[Segment]) -> PackedRow:
        return PackedRow(segments, self.device, self.varlen, self.distribution.placeholder_ids)

    def positions(self, parts: Sequence[EpisodePart], axes: Sequence[int]) -> Tensor:
        """The positions of consecutive parts of an episode, starting at 0.

        Each part continues from the largest earlier position, as text does after an image.
        """
        positions, first = [], 0
        for part in parts:
            if isinstance(part, Prompt):
                own = self.family.positions(self.model, part.inputs)
            else:
                own = torch.arange(len(part))
            positions.append((first + own).expand(*axes, -1))
            first += int(own.max()) + 1
        return torch.cat(positions, dim=-1)

    def run_packed(
        self, row: PackedRow, prompts: Sequence[Prompt], features: FeatureSource, plan: AttentionPlan | None = None
    ) -> Tensor:
        """The head's input at every position of the row."""
        inputs = {"input_ids": row.input_ids, "position_ids": row.position_ids, "attention_plan": plan or row}
        inputs |= self._encoder_outputs([media for prompt in prompts for media in prompt.media], features)
        return self.runner.head_inputs(row.input_ids.shape[1], **inputs)[0]

    def plain_inputs(self, prompt: Prompt, tails: Tensor, features: FeatureSource) -> dict[str, Any]:
        """transformers' inputs, with one row per tail: the complete prompt, then that tail."""
        count, added = tails.shape
        inputs: dict[str, Any] = {}
        for name, tensor in prompt.inputs.items():
            if self.shares_media and name.startswith("pixel_"):
                continue
            if not isinstance(tensor, Tensor):
                inputs[name] = tensor * count  # a list, with one entry per image or per row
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
        self, rows: Sequence[Sequence[EpisodePart]], features: FeatureSource, pad_left: bool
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
        outputs = {kind: self.family.encoder_output(found) for kind, found in by_kind.items()}
        return {"mm_encoder_outputs": outputs} if outputs else {}


# The processor's outputs for the parts of several episodes, as one padded batch.


def joined_inputs(
    rows: Sequence[Sequence[EpisodePart]], pad_id: int, pad_left: bool, with_pixels: bool
) -> dict[str, Any]:
    pieces = [part for row in rows for part in row if isinstance(part, Prompt)]
    inputs: dict[str, Any] = {}
    for name in dict.fromkeys(["attention_mask", *(name for piece in pieces for name in piece.inputs)]):
        if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids"):
            lines = [torch.cat([_by_token(part, name) for part in row]) for row in rows]
            # Padding on the right comes after every real token, so it needs no mask.
            value = {"input_ids": pad_id, "attention_mask": int(not pad_left)}.get(name, 0)
            gaps = [max(map(len, lines)) - len(line) for line in lines]
            sides = [(gap, 0) if pad_left else (0, gap) for gap in gaps]
            inputs[name] = torch.stack([pad(*pair, value=value) for pair in zip(lines, sides, strict=True)])
        elif with_pixels or not name.startswith("pixel_"):
            inputs[name] = _by_image([piece.inputs[name] for piece in pieces if name in piece.inputs])
    return inputs


def _by_token(part: EpisodePart, name: str) -> Tensor:
    if isinstance(part, Prompt) and name in part.inputs:
        return part.inputs[name][0].long()
    if name == "input_ids":
        return torch.tensor(part)
    return torch.full((len(part),), int(name == "attention_mask"))


def _by_image(values: Sequence[Any]) -> Any:
    """Concatenates per-image values.

    Unequal numbers of tiles are padded with zeros, as processors do, and the model drops that padding.
    """
    if not isinstance(values[0], Tensor):
        return [entry for value in values for entry in value]
    shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
    padded = []
    for value in values:
        gaps = [full - own for full, own in zip(shape, value.shape[1:], strict=True)]
        padded.append(pad(value, [side for gap in reversed(gaps) for side in (0, gap)]) if any(gaps) else value)
    return torch.cat(padded)
