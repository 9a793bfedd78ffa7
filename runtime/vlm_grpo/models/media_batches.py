"""Decides which images share one pass through the vision modules."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from vlm_grpo.models.encoding import EncodedMedia
from vlm_grpo.models.families.base import ModelFamily

# The limit of one pass on an accelerator: 16 images of 512 x 512 pixels for Qwen3-VL.
_PATCHES = 16_384
# If a user's class overrides one of these members, it may rely on getting one image at a time.
_PER_IMAGE_MEMBERS = {"encode_media", "split_media", "pixel_inputs", "prepare_model"}


def patches_per_pass(device: torch.device) -> int:
    """0 stands for one image per pass.

    On the CPU, a larger pass needs more memory, and there are no kernel launches to save. Also, an image's
    features are then rounded in the same way in every batch, so that a resumed run is exactly reproducible.
    """
    return 0 if device.type == "cpu" else _PATCHES


def patches_like_tokens(family: ModelFamily, tokens: int) -> int:
    """How many patches keep at most the activations that `tokens` tokens keep in the language model."""
    language = _layers_times_width(family.config.get_text_config())
    tower = _layers_times_width(getattr(family.config, "vision_config", None))
    return tokens * language // tower if language and tower else tokens


def plan_passes(family: ModelFamily, media: Sequence[EncodedMedia], max_patches: int) -> list[list[EncodedMedia]]:
    """Divides the images among passes of at most `max_patches`. A larger image gets a pass of its own."""
    if not _inherits_media_size(family):
        return [[one] for one in media]
    passes: list[list[EncodedMedia]] = []
    filling: dict[Hashable, tuple[list[EncodedMedia], int]] = {}  # the last pass of each layout, and its patches
    for one in media:
        size = family.media_size(one.kind, one.inputs)
        if size is None or size.patches > max_patches:
            passes.append([one])
            continue
        layout = _layout(family, one)
        if layout not in filling or filling[layout][1] + size.patches > max_patches:
            passes.append([])
            filling[layout] = (passes[-1], 0)
        members, patches = filling[layout]
        members.append(one)
        filling[layout] = (members, patches + size.patches)
    return passes


def _inherits_media_size(family: ModelFamily) -> bool:
    """False if a user's class changes how images are encoded, and does not define `media_size` for that."""
    for kind in type(family).__mro__:
        if "media_size" in vars(kind):
            break
        if not kind.__module__.startswith("vlm_grpo.models.") and _PER_IMAGE_MEMBERS & vars(kind).keys():
            return False
    return True


def _layout(family: ModelFamily, media: EncodedMedia) -> Hashable:
    """The inputs of images with equal layouts can be concatenated."""
    axis = family.media_axis
    return media.kind, frozenset(
        (name, tensor.dtype, tensor.shape[:axis], tensor.shape[axis + 1 :])
        for name, tensor in media.inputs.items()
    )


def _layers_times_width(config: Any) -> int:
    def first(*names: str) -> int:
        return next(filter(None, (getattr(config, name, None) for name in names)), 0)

    return first("depth", "num_hidden_layers") * first("embed_dim", "hidden_size")
