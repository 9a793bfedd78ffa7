"""Finds the coordinate frame in which a run's model wrote its boxes.

The frame is read from the model's JSON files, because the model's code needs torch.
"""

import math
from pathlib import Path
from typing import Any, cast

from vlm_grpo.core.findings import InputError
from vlm_grpo.data.boxes import Frame, View
from vlm_grpo.tools.export.stored_json import read_object
from vlm_grpo.training.checkpoints.run_folder import RunFolder

# Each model family's `box_frame`, unless it is pixels. A test compares this table with the families.
FAMILY_FRAMES: dict[str, Frame] = {
    "qwen2_5_vl": "resized",
    **dict.fromkeys(("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "norm1000"),
    **dict.fromkeys(("glm4v", "glm4v_moe", "internvl"), "norm1000"),
}


class Frames:
    def __init__(self, run: Path, settings: dict[str, Any], base: Path) -> None:
        self._settings = settings
        self._name = str(settings.get("model_name_or_path") or "")
        self._folders = [run, *RunFolder(run).checkpoints()[::-1], base / Path(self._name).expanduser()]
        model_type = self._json("config.json").get("model_type", "")
        # A model family from a --model_adapter file may use any frame.
        known = model_type and not settings.get("model_adapter")
        self._reply_frame = settings.get("reply_box_frame") or (known and FAMILY_FRAMES.get(model_type, "pixels"))
        processor = self._json("processor_config.json").get("image_processor")
        self._processor = processor or self._json("preprocessor_config.json")

    @property
    def knows_reply_frame(self) -> bool:
        return bool(self._reply_frame) and (self._reply_frame != "resized" or "patch_size" in self._processor)

    def view(self, size: tuple[int, int]) -> View:
        label_frame: Frame = self._settings.get("box_frame") or "pixels"
        if not self.knows_reply_frame:
            return View(size, label_frame=label_frame)
        resized = self._resized(*size) if self._reply_frame == "resized" else None
        return View(size, resized, label_frame, cast(Frame, self._reply_frame))

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """Qwen's rule: whole merged patches, with an area between the limits."""
        unit = self._processor["patch_size"] * self._processor.get("merge_size", 2)
        least, most = self._limit("min_pixels", "shortest_edge"), self._limit("max_pixels", "longest_edge")
        across, down = round(width / unit), round(height / unit)
        if most and across * down * unit**2 > most:
            shrink = math.sqrt(width * height / most)
            across, down = (max(1, math.floor(side / shrink / unit)) for side in (width, height))
        elif least and across * down * unit**2 < least:
            grow = math.sqrt(least / (width * height))
            across, down = (math.ceil(side * grow / unit) for side in (width, height))
        return max(1, across) * unit, max(1, down) * unit

    def _limit(self, name: str, edge: str) -> int | None:
        sources = (self._settings, self._settings.get("processor_kwargs") or {}, self._processor)
        limits = (source.get(name) or (source.get("size") or {}).get(edge) for source in sources)
        return next(filter(None, limits), None)

    def _json(self, name: str) -> dict[str, Any]:
        """Reads the file from the run or, failing that, from the run's base model. Nothing is downloaded."""
        path = next((folder / name for folder in self._folders if (folder / name).is_file()), None)
        try:
            if path is None:
                from huggingface_hub import try_to_load_from_cache

                cached = try_to_load_from_cache(self._name, name, revision=self._settings.get("model_revision"))
                path = Path(cached) if isinstance(cached, str) else None
            return read_object(path) if path else {}
        except (InputError, ValueError):  # the page then says that the frame is unknown
            return {}
