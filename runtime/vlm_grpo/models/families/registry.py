"""Chooses a model's family by its model_type, never by its path."""

import inspect
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from vlm_grpo.core.findings import InputError
from vlm_grpo.core.user_code import import_file, user_code
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.families.gemma import Gemma3Family, Gemma4Family, Gemma4UnifiedFamily
from vlm_grpo.models.families.generic import GenericFamily, GenericTextFamily
from vlm_grpo.models.families.glm import Glm4vFamily, Glm4vMoeFamily
from vlm_grpo.models.families.idefics3 import Idefics3Family, SmolVLM2Family
from vlm_grpo.models.families.internvl import InternVLFamily
from vlm_grpo.models.families.llava import LlavaOnevisionFamily
from vlm_grpo.models.families.qwen import Qwen2VLFamily, Qwen3VLFamily, Qwen25VLFamily
from vlm_grpo.models.families.qwen35 import Qwen35Family
from vlm_grpo.models.families.text import TextFamily

ENTRY_POINT_GROUP = "vlm_grpo.adapters"
_BUILT_IN = (
    Idefics3Family,
    SmolVLM2Family,
    Qwen2VLFamily,
    Qwen25VLFamily,
    Qwen3VLFamily,
    Qwen35Family,
    InternVLFamily,
    Glm4vFamily,
    Glm4vMoeFamily,
    Gemma3Family,
    Gemma4Family,
    Gemma4UnifiedFamily,
    LlavaOnevisionFamily,
    TextFamily,
)
FAMILIES: dict[str, type[ModelFamily]] = {name: family for family in _BUILT_IN for name in family.model_types}


def family_for(config: Any, file: str | None = None) -> ModelFamily:
    """Tries the user's file, then an installed entry point, then the built-in families, then a generic family."""
    if file:
        return _from_file(file, config.model_type)(config)
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=config.model_type):
        with user_code(Path(entry.value), "Loading the model family's entry point", "adapter-broken"):
            return entry.load()(config)
    if config.model_type in FAMILIES:
        return FAMILIES[config.model_type](config)
    if not getattr(config, "is_encoder_decoder", False):
        remote = getattr(config, "auto_map", None) or {}
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in remote:
            return GenericFamily(config)
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote:
            return GenericTextFamily(config)
    message = f"A model of type {config.model_type!r} is not a decoder that generates text."
    raise InputError("model-unsupported", message, "Use an image-text-to-text or causal language model.")


def _from_file(name: str, model_type: str) -> type[ModelFamily]:
    path, _, wanted = (f"{name}:" if name.endswith(".py") else name).rpartition(":")
    module = import_file(Path(path or name).expanduser(), "model family file", "adapter-broken")
    found = [
        value
        for key, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, ModelFamily) and value.__module__ == module.__name__
        if model_type in value.model_types and wanted in ("", key)
    ]
    if len(found) != 1:
        message = f"The file has {len(found)} matching subclasses of ModelFamily for model_type {model_type!r}."
        raise InputError(
            "adapter-broken",
            message,
            "List the type in one class's model_types, or pass --model_adapter FILE.py:Class.",
            path,
        )
    return found[0]
