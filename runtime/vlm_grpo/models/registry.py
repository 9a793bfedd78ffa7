"""The adapter for a model, chosen by its model_type and never by its path."""

from typing import Any

from vlm_grpo.findings import InputError
from vlm_grpo.models.adapter import Adapter
from vlm_grpo.models.idefics3 import Idefics3Adapter
from vlm_grpo.models.qwen import Qwen25VLAdapter

ADAPTERS: dict[str, type[Adapter]] = {
    model_type: adapter for adapter in (Idefics3Adapter, Qwen25VLAdapter) for model_type in adapter.model_types
}


def adapter_for(config: Any) -> Adapter:
    if config.model_type not in ADAPTERS:
        message = f"There is no adapter for model_type {config.model_type!r}."
        raise InputError("model-unsupported", message, f"Use a model of type {', '.join(ADAPTERS)}.")
    return ADAPTERS[config.model_type](config)
