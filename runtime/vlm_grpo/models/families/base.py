"""What differs between model families. A family is one subclass of ModelFamily."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_grpo.data.boxes import Frame, Syntax
from vlm_grpo.models.masks import ImageAttention

# The vision modules' output for one image: its embeddings, then any features that are added at later layers.
Features = tuple[Tensor, ...]
Part = Literal["tower", "projector", "language"]


class MediaSize(NamedTuple):
    patches: int  # the positions that the tower processes, including any padding
    tokens: int  # the length of each tensor in the image's features


class ModelFamily:
    model_types: ClassVar[tuple[str, ...]] = ()
    auto_class: ClassVar[Any] = AutoModelForImageTextToText
    # Module paths. The projector may lie inside the tower.
    tower: tuple[str, ...] = ()
    projector: tuple[str, ...] = ()
    has_tower: ClassVar[bool] = True
    # The processor's outputs that the vision modules take.
    pixel_inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    # The axis on which the pixel inputs of several images are concatenated. See `media_size`.
    media_axis: ClassVar[int] = 0
    # The chat template's end-of-turn tokens, which some checkpoints leave out of their generation config.
    turn_end_tokens: ClassVar[tuple[str, ...]] = ()
    # Whether encode_media is correct for this family. If so, each image is encoded only once.
    shares_media: ClassVar[bool] = True
    # Whether the tower attends within windows, as Qwen2.5-VL's does.
    has_windows: ClassVar[bool] = False
    media_kinds: ClassVar[tuple[str, ...]] = ("image",)
    # How the model writes boxes.
    box_frame: ClassVar[Frame] = "pixels"
    box_syntax: ClassVar[Syntax] = "list"
    # False for the families for which VLM-R1 uses its default question template on every task.
    takes_task_templates: ClassVar[bool] = True
    # The name of the image processor's setting for the maximum number of tiles, if max_anyres_num applies.
    tile_limit: ClassVar[str | None] = None
    # Whether the tokenizer must add a start token that the chat template leaves out.
    adds_start_token: ClassVar[bool] = False
    # Whether the sliding-window layers pass `sliding_window` to the attention function. Prompt sharing needs that.
    shares_sliding_windows: ClassVar[bool] = False
    # Whether an image's tokens depend on whether the prompt has other images.
    tiles_only_single_images: ClassVar[bool] = False
    # Whether a video's frames use image tokens, and go through the model as images.
    frames_are_images: ClassVar[bool] = False
    # Whether the processor writes a timestamp as text at the start of a video. The tokenizer can merge that
    # timestamp with the preceding text.
    video_starts_with_text: ClassVar[bool] = False
    # The line breaks that the processor puts on both sides of an image. The tokenizer merges them with adjacent
    # line breaks.
    image_spacing: ClassVar[str] = ""
    # The two tokens that the model writes around its final answer, if it does.
    answer_markers: ClassVar[tuple[str, ...]] = ()
    # The family's own tokens for <think> and the other tags that rewards read.
    reply_tag_aliases: ClassVar[Mapping[str, str]] = {}
    # Name suffixes of the weights whose last two axes are swapped in published checkpoints.
    transposed_in_files: ClassVar[tuple[str, ...]] = ()
    # Name suffixes of the weights that published checkpoints store as one tensor, but transformers would split.
    unconverted_in_files: ClassVar[tuple[str, ...]] = ()
    # The extra module level inside `vision_tower` that published checkpoints have and current transformers omits.
    tower_prefix_in_files: ClassVar[str | None] = None
    # Maps Python modules to their packages. Without these modules, transformers runs the family much more slowly
    # on a GPU.
    gpu_kernel_packages: ClassVar[Mapping[str, str]] = {}

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def prompt_sharing_obstacle(self) -> str | None:
        """Why a group's replies cannot attend to one shared copy of their prompt, or None if they can."""
        text = self.config.get_text_config()
        kinds = set(getattr(text, "layer_types", None) or ())
        if not kinds and getattr(text, "sliding_window", None):
            kinds = {"sliding_attention"}
        shared = {"full_attention", "sliding_attention"} if self.shares_sliding_windows else {"full_attention"}
        others = sorted(kinds - shared)
        return f"it has {' and '.join(others)} layers" if others else None

    def prepare_model(self, model: Any) -> None:
        """Called once on each loaded model. Override it to patch that model instance."""

    def image_attention(self, is_sliding: bool) -> ImageAttention:
        """How an image's tokens attend to each other, in a layer with or without a sliding window."""
        return "causal"

    def part_of(self, name: str) -> Part:
        """The part that a module or parameter belongs to."""

        def within(paths: Sequence[str]) -> bool:
            return any(name == path or name.startswith(f"{path}.") for path in paths)

        return "projector" if within(self.projector) else "tower" if within(self.tower) else "language"

    def placeholder_ids(self) -> set[int]:
        """The placeholder tokens for images and videos. They must never be sampled."""
        ids = (getattr(self.config, name, None) for name in ("image_token_id", "video_token_id"))
        return {token for token in ids if token is not None}

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> bool:
        """Store the limits in the processor.

        If this returns False, the encoder resizes each image before it calls the processor.
        """
        return False

    def split_media(self, kind: str, encoded: Mapping[str, Tensor]) -> list[dict[str, Tensor]] | None:
        """The pixel inputs of each image or video of a prompt.

        If this returns None, the encoder processes each image separately.
        """
        return None

    def resized_size(self, processor: Any, inputs: Mapping[str, Tensor]) -> tuple[int, int] | None:
        """The width and height at which the model sees one image, or None if it is not seen in one piece."""
        return None

    def media_size(self, kind: str, inputs: Mapping[str, Tensor]) -> MediaSize | None:
        """The size of one image or video, or None if it needs a vision pass of its own.

        Images that have a size may share a pass. `encode_media` then gets their concatenated inputs, and must
        return their concatenated features.
        """
        return None

    def encode_media(self, model: Any, kind: str, inputs: Mapping[str, Tensor]) -> Features:
        output = getattr(model.base_model, f"get_{kind}_features")(**inputs, return_dict=True)
        return (torch.cat([part.flatten(0, -2) for part in output.pooler_output]),)

    def encoder_output(self, features: Sequence[Features]) -> Any:
        """The value of `mm_encoder_outputs` for these images, in the order of their tokens."""
        return BaseModelOutputWithPooling(pooler_output=[one[0] for one in features])

    def positions(self, model: Any, encoded: Mapping[str, Tensor]) -> Tensor:
        """The prompt's positions, [length] or [axes, length].

        The text after the prompt continues from the largest position.
        """
        return torch.arange(encoded["input_ids"].shape[1])

    def head_inputs(self, model: Any, last: int, **inputs: Any) -> Tensor:
        """The input of `head`, at the last `last` positions of each row."""
        return model.base_model(**inputs, use_cache=False).last_hidden_state[:, -last:]

    def head(self, model: Any) -> nn.Module:
        return model.get_output_embeddings()
