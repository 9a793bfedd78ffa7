"""What differs between model families. A family is one subclass of Adapter."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_grpo.data.boxes import Frame, Syntax
from vlm_grpo.models.masks import ImageAttention

# What the vision modules make of one image: its embeddings, then any per-layer additions.
Features = tuple[Tensor, ...]
Part = Literal["tower", "projector", "language"]


class Adapter:
    model_types: ClassVar[tuple[str, ...]] = ()
    auto_class: ClassVar[Any] = AutoModelForImageTextToText
    # Module paths. The projector may lie inside the tower.
    tower: tuple[str, ...] = ()
    projector: tuple[str, ...] = ()
    has_tower: ClassVar[bool] = True
    # The processor's outputs that the vision modules take.
    pixel_inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    # The chat template's end-of-turn tokens, which some checkpoints leave out of their generation config.
    turn_end_tokens: ClassVar[tuple[str, ...]] = ()
    # Whether encode_media is right for the family, so that an image can be encoded once.
    shares_media: ClassVar[bool] = True
    # Whether the tower attends within windows, as Qwen2.5-VL's does.
    has_windows: ClassVar[bool] = False
    media_kinds: ClassVar[tuple[str, ...]] = ("image",)
    # How the model writes boxes.
    box_frame: ClassVar[Frame] = "pixels"
    box_syntax: ClassVar[Syntax] = "list"
    # VLM-R1 gives some families its default template whatever the task.
    takes_task_templates: ClassVar[bool] = True
    # The image processor's setting for its most tiles, if max_anyres_num applies.
    tile_limit: ClassVar[str | None] = None
    # Whether the tokenizer must add a start token that the chat template leaves out.
    adds_start_token: ClassVar[bool] = False
    # Whether its sliding-window layers pass `sliding_window` to the attention function, and so can share prompts.
    shares_sliding_windows: ClassVar[bool] = False
    # Whether an image's tokens depend on its being the only image of its prompt.
    tiles_only_single_images: ClassVar[bool] = False
    # Whether a video's frames fill image tokens, and go through the model as images do.
    frames_are_images: ClassVar[bool] = False
    # Whether the processor writes a time as text at the start of a video, where it can merge with earlier text.
    video_starts_with_text: ClassVar[bool] = False
    # The line breaks that the processor puts on both sides of an image. They merge with those next to them.
    image_spacing: ClassVar[str] = ""
    # The two tokens that the model writes around its final answer, if it does.
    answer_markers: ClassVar[tuple[str, ...]] = ()
    # The family's own tokens for <think> and the other tags that rewards read.
    reply_tag_aliases: ClassVar[Mapping[str, str]] = {}
    # Endings of the weights whose last two axes are swapped in published checkpoints.
    transposed_in_files: ClassVar[tuple[str, ...]] = ()
    # Endings of the weights that published checkpoints hold whole, though transformers would split them.
    unconverted_in_files: ClassVar[tuple[str, ...]] = ()
    # The module that published checkpoints have inside `vision_tower`, and today's transformers leaves out.
    tower_prefix_in_files: ClassVar[str | None] = None
    # Modules without which transformers runs the family much more slowly on a GPU, with their packages.
    gpu_kernel_packages: ClassVar[Mapping[str, str]] = {}

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def prompt_sharing_obstacle(self) -> str | None:
        """Why completions cannot attend to one copy of their prompt, or None when they can."""
        text = self.config.get_text_config()
        kinds = set(getattr(text, "layer_types", None) or ())
        if not kinds and getattr(text, "sliding_window", None):
            kinds = {"sliding_attention"}
        shared = {"full_attention", "sliding_attention"} if self.shares_sliding_windows else {"full_attention"}
        others = sorted(kinds - shared)
        return f"it has {' and '.join(others)} layers" if others else None

    def prepare_model(self, model: Any) -> None:
        """Called once on each loaded model, for corrections to that one object."""

    def image_attention(self, is_sliding: bool) -> ImageAttention:
        """What an image's tokens see of each other, in a layer with or without a sliding window."""
        return "causal"

    def part_of(self, name: str) -> Part:
        """The part that a module or parameter belongs to."""

        def within(paths: Sequence[str]) -> bool:
            return any(name == path or name.startswith(f"{path}.") for path in paths)

        return "projector" if within(self.projector) else "tower" if within(self.tower) else "language"

    def placeholder_ids(self) -> set[int]:
        """Tokens that stand for pixels, and so must never be sampled."""
        ids = (getattr(self.config, name, None) for name in ("image_token_id", "video_token_id"))
        return {token for token in ids if token is not None}

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> bool:
        """Store the limits in the processor. False has the encoder resize each image beforehand instead."""
        return False

    def split_media(self, kind: str, encoded: Mapping[str, Tensor]) -> list[dict[str, Tensor]] | None:
        """The pixel inputs of each image or video of a prompt. None has the encoder process each alone."""
        return None

    def resized_size(self, processor: Any, inputs: Mapping[str, Tensor]) -> tuple[int, int] | None:
        """The width and height at which the model sees one image, if it sees it whole."""
        return None

    def encode_media(self, model: Any, kind: str, inputs: Mapping[str, Tensor]) -> Features:
        output = getattr(model.base_model, f"get_{kind}_features")(**inputs, return_dict=True)
        return (torch.cat([part.flatten(0, -2) for part in output.pooler_output]),)

    def encoder_output(self, features: Sequence[Features]) -> Any:
        """The value of `mm_encoder_outputs` for these images, in the order of their tokens."""
        return BaseModelOutputWithPooling(pooler_output=[one[0] for one in features])

    def positions(self, model: Any, encoded: Mapping[str, Tensor]) -> Tensor:
        """The prompt's positions, [length] or [axes, length]. Text after it continues from their maximum."""
        return torch.arange(encoded["input_ids"].shape[1])

    def head_inputs(self, model: Any, last: int, **inputs: Any) -> Tensor:
        """What `head` turns into logits, at the last `last` positions of each row."""
        return model.base_model(**inputs, use_cache=False).last_hidden_state[:, -last:]

    def head(self, model: Any) -> nn.Module:
        return model.get_output_embeddings()
