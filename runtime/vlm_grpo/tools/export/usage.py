"""Usage: how images and questions were prepared in training. It is stored with the weights. No torch."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from vlm_grpo.config.recipes import TEMPLATES
from vlm_grpo.config.yaml_file import read_config
from vlm_grpo.core.files import require_known_version
from vlm_grpo.core.findings import InputError
from vlm_grpo.data.boxes import Frame
from vlm_grpo.tools.export.stored_json import broken_file, optional_object, read_object

USAGE_FILE = "vlm_grpo.json"
FORMAT_PROMPT_FILE = "format_prompt.jinja"


class Usage(BaseModel):
    """None means unknown, or the family's default."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    # These have the names and meanings of the trainer's settings.
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    max_anyres_num: PositiveInt | None = None
    processor_kwargs: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    question_template: str | None = None
    format_prompt: str | None = None
    task_type: str | None = None
    reply_box_frame: Frame | None = None
    max_completion_length: PositiveInt | None = None
    skip_special_tokens: bool | None = None
    # The processor cannot store the pixel limits, so a server's clients must resize the images themselves.
    resize_first: bool | None = None
    # The start of each reply, such as <think>, that the chat template writes and a server does not return.
    reply_prefill: str = ""
    # End tokens that belong to the reply, such as GLM-4.1V's </answer>, by id. A server drops these too.
    reply_endings: dict[int, str] = {}

    def settings(self) -> dict[str, Any]:
        """The known values, under the names of the trainer's settings."""
        values = self.model_dump(exclude={"resize_first", "reply_prefill", "reply_endings"})
        return {name: value for name, value in values.items() if value not in (None, {})}

    def overridden(self, given: Mapping[str, Any]) -> "Usage":
        """A copy with the values of `given` that are not None. Setting one kind of template clears the others."""
        changes = {name: value for name, value in given.items() if value is not None}
        templates = ("question_template", "format_prompt", "task_type")
        cleared = dict.fromkeys(templates) if changes.keys() & templates else {}
        usage = self.model_copy(update=cleared | changes)
        if (usage.min_pixels or 0) > (usage.max_pixels or math.inf):
            message = f"min_pixels, {usage.min_pixels}, is above max_pixels, {usage.max_pixels}."
            raise InputError("settings-conflict", message, "Pass both --min_pixels and --max_pixels.")
        return usage

    def fit(self, image: Image.Image) -> Image.Image:
        """The image to send to a server: resized to the pixel limits if `resize_first` is set."""
        if not self.resize_first:
            return image
        area = image.width * image.height
        scale = math.sqrt(min(max(area, self.min_pixels or 0), self.max_pixels or math.inf) / area)
        return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))


def read_usage(model: str | Path) -> Usage:
    """Read the export's own file if it exists, otherwise the run's settings. A Hub name gives an empty Usage."""
    folder = Path(model).expanduser()
    if not (path := folder / USAGE_FILE).is_file():
        return usage_from(run_settings(folder), folder / "config.yaml")
    stored = read_object(path)
    if not isinstance(version := stored.get("format_version"), int):
        raise broken_file(path, "it has no format_version")
    require_known_version(version, path)
    template = str(folder / FORMAT_PROMPT_FILE) if stored.get("format_prompt") else None
    return usage_from(stored | {"format_prompt": template}, path)


def usage_from(values: Mapping[str, Any], file: Path) -> Usage:
    try:
        return Usage.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise broken_file(file, f"{problem['loc'][0]}: {problem['msg']}") from error


def run_settings(folder: Path) -> dict[str, Any]:
    """The settings of the vlm-grpo run that wrote or contains this folder. Empty for any other folder."""
    if isinstance(settings := optional_object(folder / "checkpoint.json").get("settings"), dict):
        return settings
    in_a_run = folder.resolve().name == "adapter" or folder.resolve().name.startswith("hf-step-")
    run = folder.resolve().parent if in_a_run else folder
    is_ours = (run / "run.json").is_file() and (run / "config.yaml").is_file()
    return read_config(run / "config.yaml").values if is_ours else {}


def format_prompt_path(name: str) -> Path:
    return TEMPLATES.get(name) or Path(name).expanduser()
