from collections.abc import Mapping

from torch import Tensor

from vlm_grpo.models.families.base import ModelFamily


class LlavaOnevisionFamily(ModelFamily):
    """If a prompt has one image, that image is cut into tiles. If it has several, each image is one tile."""

    model_types = ("llava_onevision",)
    tower = ("model.vision_tower",)
    projector = ("model.multi_modal_projector", "model.image_newline")
    tower_prefix_in_files = "vision_model"
    turn_end_tokens = ("<|im_end|>",)
    tiles_only_single_images = True

    def split_media(self, kind: str, encoded: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        pairs = zip(encoded["pixel_values"].split(1), encoded["image_sizes"].split(1), strict=True)
        count = {"batch_num_images": encoded["batch_num_images"]}
        return [{"pixel_values": pixels, "image_sizes": size, **count} for pixels, size in pairs]
