"""How the model of the settings sees an image and writes boxes, for the commands that load no model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding
from vlm_grpo.data.boxes import Frame, Syntax, View
from vlm_grpo.tools.report.frames import Frames

# Each model family's `box_syntax`, unless it is `list`. A test compares this table with the families.
FAMILY_SYNTAXES: dict[str, Syntax] = {
    "qwen2_vl": "corners",
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), "json"),
    **dict.fromkeys(("glm4v", "glm4v_moe"), "box_tokens"),
}


class ModelViews(Frames):
    """Reads the model's JSON files, if they are on this machine."""

    def __init__(self, settings: Settings) -> None:
        self._model = settings.model_name_or_path
        names = {"model_name_or_path", "model_revision", "model_adapter", "processor_kwargs"}
        values = settings.model_dump(include=names | {"min_pixels", "max_pixels", "box_frame", "reply_box_frame"})
        super().__init__(Path(self._model or "").expanduser(), values, Path())
        self.reply_frame: Frame = self._reply_frame or "pixels"
        model_type = self._json("config.json").get("model_type")
        self.box_syntax: Syntax = FAMILY_SYNTAXES.get(model_type, "list") if model_type else "json"

    def view_of(self, size: tuple[int, int], resized: tuple[int, int] | None = None) -> View:
        """`resized` overrides the size that the model's processor would choose."""
        view = self.view(size)
        return replace(view, resized=resized or view.resized, reply_frame=self.reply_frame)

    def doubt_about(self, view: View) -> Finding | None:
        """A warning if training might convert a reply's coordinates differently."""
        if self._model and not self._reply_frame:
            message = f"Replies are read as pixels, because the box frame of {self._model} is not known here."
            return Finding("warning", "box-frame", message, "Pass --reply_box_frame, or the model's folder.")
        if view.reply_frame == "resized" and not view.resized:
            message = "Replies are read as pixels, because the size of the resized image is not known."
            return Finding("warning", "box-frame", message, "Pass the model's folder in --model_name_or_path.")
        return None

    def _json(self, name: str) -> dict[str, Any]:
        return super()._json(name) if self._model else {}
