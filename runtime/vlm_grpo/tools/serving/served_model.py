"""Checks that a model folder has what a server needs, before the server spends minutes starting. No torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_grpo.core.findings import Finding, InputError, raise_errors
from vlm_grpo.models.names import require_model_folder
from vlm_grpo.tools.export.inspection import inspect_checkpoint
from vlm_grpo.tools.export.stored_json import optional_object, read_object
from vlm_grpo.tools.export.usage import Usage

_CHAT_TEMPLATE_FILES = ("chat_template.json", "tokenizer_config.json", "processor_config.json")


@dataclass(frozen=True)
class ServedModel:
    name: str  # an absolute path, or a Hub name
    folder: Path | None = None
    config: dict[str, Any] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)

    def text_setting(self, key: str) -> int | None:
        value = (self.config.get("text_config") or {}).get(key) or self.config.get(key)
        return value if isinstance(value, int) else None

    @property
    def takes_images(self) -> bool:
        return not self.config or "vision_config" in self.config


def checked_model(name: str, report: Callable[[Finding], None]) -> ServedModel:
    require_model_folder(name)
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        if name.count("/") != 1 or name.startswith("-"):
            fix = "Name a model's folder, or owner/name on the Hub."
            raise InputError("model-unreadable", "There is no such model folder.", fix, name)
        message = f"{name} is not a local folder, so it is treated as a Hub name. Its files were not checked."
        report(Finding("note", "model-unchecked", message, "None needed if you meant a Hub model."))
        return ServedModel(name)
    found = inspect_checkpoint(folder)
    raise_errors(found.findings)
    if found.path != folder or found.kind == "easyr1" or found.adapter_config or not found.weights.is_complete:
        raise _needs_export(folder, "complete weights of its own, only an adapter, shards or checkpoints")
    if not (folder / "config.json").exists():
        raise _needs_export(folder, "config.json")
    model = ServedModel(str(folder), folder, read_object(folder / "config.json"), found.usage)
    if model.config.get("model_type") == "glm4v" and "text_config" not in model.config:
        raise _needs_export(folder, "text_config in its config.json, without which vLLM loses the rotary settings")
    if not (folder / "tokenizer_config.json").exists():
        raise _needs_export(folder, "tokenizer")
    if model.takes_images and not any(folder.glob("*processor_config.json")):
        raise _needs_export(folder, "image processor")
    has_template = any("chat_template" in optional_object(folder / file) for file in _CHAT_TEMPLATE_FILES)
    if not has_template and not (folder / "chat_template.jinja").exists():
        raise _needs_export(folder, "chat template")
    if model.usage.resize_first:
        message = (
            "This model family's processor cannot store the pixel limits of training, so the server ignores them."
        )
        fix = "Resize images in the client. `ask` and `eval` resize them if you pass --model_name_or_path."
        report(Finding("warning", "pixels-not-served", message, fix))
    return model


def _needs_export(folder: Path, lacking: str) -> InputError:
    fix = "Run `vlm-grpo checkpoint export DIR --output_dir OUT`, and serve OUT."
    return InputError("export-needed", f"The folder has no {lacking}.", fix, str(folder))
