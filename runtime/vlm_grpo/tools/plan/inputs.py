"""What `plan` uses in place of the model's files and the data: the model's config and an assumed row."""

import copy
import math
from pathlib import Path

from transformers import AutoConfig

from vlm_grpo.config.components import SourceConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.families.registry import family_for
from vlm_grpo.models.source import locate_model
from vlm_grpo.tools.plan.published import PUBLISHED
from vlm_grpo.training.memory.shapes import RowShape, patch_area

ASSUMED_PIXELS = 1024 * 1024
# The most tiles that the published processors cut one image into, including the thumbnail.
_TILES = {"idefics3": 17, "smolvlm": 17, "internvl": 13, "llava_onevision": 10}
_TOKENS_PER_TILE = ("mm_tokens_per_image", "vision_soft_tokens_per_image", "image_seq_length")


def model_family(settings: Settings) -> ModelFamily:
    """From the table of published models if possible, and otherwise from the model's config.json."""
    name = str(settings.model_name_or_path)
    values = {known.lower(): values for known, values in PUBLISHED.items()}.get(name.lower())
    if values is None or Path(name).is_dir() or settings.model_revision or settings.model_init_kwargs:
        return locate_model(SourceConfig.of(settings), name).family
    return family_for(AutoConfig.for_model(**copy.deepcopy(values)), settings.model_adapter)


def assumed_row(family: ModelFamily, settings: Settings, images: int, text_tokens: int) -> RowShape:
    """A row with this many images of the largest size. If max_prompt_length is set, the prompt has that length."""
    images = images if family.media_kinds else 0
    tokens, patches = _image_size(family, settings) if images else (0, 0)
    length = settings.max_prompt_length or images * tokens + text_tokens
    kept = min(1.0, length / max(1, images * tokens))  # a row with more image tokens would be refused
    patches = int(kept * images * patches)
    pixel_bytes = patches and 4 * patches * patch_area(family.config.vision_config)
    return RowShape(length, int(kept * images * tokens), patches, pixel_bytes, bool(settings.env_of_all_rows))


def _image_size(family: ModelFamily, settings: Settings) -> tuple[int, int]:
    """One image's tokens in the language model, and its patches in the vision tower."""
    config, vision = family.config, getattr(family.config, "vision_config", None)
    if vision is None:
        return 0, 0
    pixels = settings.max_pixels or max(ASSUMED_PIXELS, settings.min_pixels or 0)
    patch = _area(getattr(vision, "patch_size", 14))
    if merged := getattr(vision, "spatial_merge_size", 0) ** 2:
        tokens = max(1, pixels // (patch * merged))
        return tokens, tokens * merged
    pooled = (getattr(config, "scale_factor", None) or getattr(vision, "pooling_kernel_size", 1)) ** 2
    stated = next(filter(None, (getattr(config, name, None) for name in _TOKENS_PER_TILE)), 0)
    side = getattr(vision, "image_size", None)
    patches = _area(side) // patch if side else stated * pooled or pixels // patch
    tiles = _TILES.get(config.model_type, 1)
    if family.tile_limit and settings.max_anyres_num:
        tiles = settings.max_anyres_num + (settings.max_anyres_num > 1)
    if settings.processor_kwargs.get("do_image_splitting") is False:
        tiles = 1
    return tiles * (stated or patches // pooled), tiles * patches


def _area(side: int | list[int] | tuple[int, ...]) -> int:
    return side**2 if isinstance(side, int) else math.prod(side)
