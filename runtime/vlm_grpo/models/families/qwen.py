"""The Qwen-VL families: images of any size, and positions on three axes (M-RoPE)."""

import itertools
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from vlm_grpo.data.boxes import Frame, Syntax
from vlm_grpo.models.families.base import Features, MediaSize, ModelFamily

_POSITION_INPUTS = ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts")
_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}

STACKED_EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


class GridFamily(ModelFamily):
    """A family whose processor cuts each image into a grid of patches and joins them all in one tensor."""

    tower = ("model.visual",)
    projector: tuple[str, ...] = ("model.visual.merger",)
    turn_end_tokens: ClassVar[tuple[str, ...]] = ("<|im_end|>",)
    media_kinds: ClassVar[tuple[str, ...]] = ("image", "video")
    box_frame: ClassVar[Frame] = "norm1000"
    box_syntax: ClassVar[Syntax] = "json"
    # Whether the video processor's limits are for one frame, rather than for the entire video.
    limits_each_frame: ClassVar[bool] = False

    def prepare_model(self, model: Any) -> None:
        if "video" in self.media_kinds:
            model.base_model.get_rope_index = MethodType(_rope_index, model.base_model)

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> bool:
        _limit(processor.image_processor.size, min_pixels, max_pixels)
        if self.limits_each_frame:
            _limit(processor.video_processor.size, min_pixels, max_pixels)
        elif max_pixels and "video" in self.media_kinds:
            # Frames are shrunk as they are decoded, and must not be enlarged again.
            size = processor.video_processor.size
            size["shortest_edge"] = min(size["shortest_edge"], max_pixels)
        return True

    def split_media(self, kind: str, encoded: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        grids = encoded[f"{kind}_grid_thw"]
        patches = encoded[_PIXELS[kind]].split(grids.prod(-1).tolist())
        return [{_PIXELS[kind]: p, f"{kind}_grid_thw": grid[None]} for p, grid in zip(patches, grids, strict=True)]

    def media_size(self, kind: str, inputs: Mapping[str, Tensor]) -> MediaSize:
        patches = len(inputs[_PIXELS[kind]])
        return MediaSize(patches, patches // self.config.vision_config.spatial_merge_size**2)

    def resized_size(self, processor: Any, inputs: Mapping[str, Tensor]) -> tuple[int, int]:
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        return columns * processor.image_processor.patch_size, rows * processor.image_processor.patch_size

    def positions(self, model: Any, encoded: Mapping[str, Tensor]) -> Tensor:
        inputs = {name: encoded[name] for name in _POSITION_INPUTS if name in encoded}
        return model.base_model.get_rope_index(**inputs)[0][:, 0]


class Qwen2VLFamily(GridFamily):
    model_types = ("qwen2_vl",)
    box_syntax = "corners"
    limits_each_frame = True


class Qwen25VLFamily(GridFamily):
    model_types = ("qwen2_5_vl",)
    box_frame = "resized"
    has_windows = True
    limits_each_frame = True


class Qwen3VLFamily(GridFamily):
    """Deepstack: the tower also adds features to the first layers of the language model."""

    model_types = ("qwen3_vl", "qwen3_vl_moe")
    projector = ("model.visual.merger", "model.visual.deepstack_merger_list")
    video_starts_with_text = True
    transposed_in_files = STACKED_EXPERTS

    def encode_media(self, model: Any, kind: str, inputs: Mapping[str, Tensor]) -> Features:
        output = getattr(model.base_model, f"get_{kind}_features")(**inputs, return_dict=True)
        return tuple(torch.cat(list(parts)) for parts in (output.pooler_output, *output.deepstack_features))

    def encoder_output(self, features: Sequence[Features]) -> Any:
        embeddings, *layers = (list(parts) for parts in zip(*features, strict=True))
        return BaseModelOutputWithDeepstackFeatures(pooler_output=embeddings, deepstack_features=layers)


def _rope_index(base: Any, input_ids: Tensor, mm_token_type_ids: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
    """The model's own positions, corrected so that the tokens after a video start after its largest position.

    The original code and vLLM follow that rule. transformers 5.25 uses only a video's height and width, so the
    question's positions overlap the time axis of a long video. Positions that are already correct do not change.
    """
    positions, offsets = type(base).get_rope_index(base, input_ids, mm_token_type_ids, **inputs)
    if inputs.get("video_grid_thw") is None:
        return positions, offsets
    mask = inputs.get("attention_mask")
    for row, kinds in enumerate(mm_token_type_ids):
        real = (torch.ones_like(kinds) if mask is None else mask[row]).nonzero()[:, 0]
        lengths = [len(list(run)) for _, run in itertools.groupby(kinds[real].tolist())]
        next_position = 0
        for indices in real.split(lengths):
            run = positions[:, row, indices]
            positions[:, row, indices] = run = run - run.min() + next_position
            next_position = int(run.max()) + 1
        offsets[row] = next_position - len(real)
    return positions, offsets


def _limit(size: Any, min_pixels: int | None, max_pixels: int | None) -> None:
    longest = max_pixels or max(size["longest_edge"], min_pixels or 0)
    size["shortest_edge"], size["longest_edge"] = min_pixels or min(size["shortest_edge"], longest), longest
