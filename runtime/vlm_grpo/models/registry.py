"""The adapter for a model, chosen by its model_type and never by its path."""

import inspect
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from vlm_grpo.findings import InputError
from vlm_grpo.models.adapter import Adapter
from vlm_grpo.models.gemma import Gemma3Adapter, Gemma4Adapter, Gemma4UnifiedAdapter
from vlm_grpo.models.generic import GenericAdapter, GenericTextAdapter
from vlm_grpo.models.glm import Glm4vAdapter, Glm4vMoeAdapter
from vlm_grpo.models.idefics3 import Idefics3Adapter, SmolVLM2Adapter
from vlm_grpo.models.internvl import InternVLAdapter
from vlm_grpo.models.llava import LlavaOnevisionAdapter
from vlm_grpo.models.qwen import Qwen2VLAdapter, Qwen3VLAdapter, Qwen25VLAdapter, Qwen35Adapter
from vlm_grpo.models.text import TextAdapter
from vlm_grpo.user_code import import_file, user_code

ENTRY_POINT_GROUP = "vlm_grpo.adapters"
_BUILT_IN = (
    Idefics3Adapter,
    SmolVLM2Adapter,
    Qwen2VLAdapter,
    Qwen25VLAdapter,
    Qwen3VLAdapter,
    Qwen35Adapter,
    InternVLAdapter,
    Glm4vAdapter,
    Glm4vMoeAdapter,
    Gemma3Adapter,
    Gemma4Adapter,
    Gemma4UnifiedAdapter,
    LlavaOnevisionAdapter,
    TextAdapter,
)
ADAPTERS: dict[str, type[Adapter]] = {name: adapter for adapter in _BUILT_IN for name in adapter.model_types}


def adapter_for(config: Any, file: str | None = None) -> Adapter:
    """The user's file first, then an installed entry point, then ours, then the plain path."""
    if file:
        return _from_file(file, config.model_type)(config)
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=config.model_type):
        with user_code(Path(entry.value), "Loading the adapter's entry point", "adapter-broken"):
            return entry.load()(config)
    if config.model_type in ADAPTERS:
        return ADAPTERS[config.model_type](config)
    if not getattr(config, "is_encoder_decoder", False):
        remote = getattr(config, "auto_map", None) or {}
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in remote:
            return GenericAdapter(config)
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote:
            return GenericTextAdapter(config)
    message = f"A model of type {config.model_type!r} is not a decoder that writes text."
    raise InputError("model-unsupported", message, "Use an image-text-to-text or causal language model.")


def _from_file(name: str, model_type: str) -> type[Adapter]:
    path, _, wanted = (f"{name}:" if name.endswith(".py") else name).rpartition(":")
    module = import_file(Path(path or name).expanduser(), "adapter file", "adapter-broken")
    found = [
        value
        for key, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, Adapter) and value.__module__ == module.__name__
        if model_type in value.model_types and wanted in ("", key)
    ]
    if len(found) != 1:
        message = f"The file has {len(found)} matching subclasses of Adapter for model_type {model_type!r}."
        raise InputError(
            "adapter-broken", message, "List the type in one class's model_types, or write FILE.py:Class.", path
        )
    return found[0]
