"""`peft_config`: a LoraConfig of peft, as an object, a mapping, JSON text or an adapter_config.json file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlm_grpo.config.fields import parse_json
from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import InputError, excerpt
from vlm_grpo.resolver.dialects.keys import typed
from vlm_grpo.resolver.layers import Layers, Place

_NAME = "peft_config"
# field: (our setting, peft's default)
_SETTINGS = {
    "r": ("lora_r", 8),
    "lora_alpha": ("lora_alpha", 8),
    "use_rslora": ("use_rslora", False),
    "lora_dropout": ("lora_dropout", 0.0),
}
# These fields only describe the adapter, or matter only with another field that is refused.
_DESCRIPTIVE = {
    *("auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
}
# Every other field must be off or empty, or have one of these values.
_ACCEPTED = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "init_lora_weights": True}
_FLAGS = "LoRA is also set by --use_peft, --lora_r and the other lora_ settings"


def translate_peft_config(layers: Layers) -> None:
    value, place = layers.values.pop(_NAME, None), layers.place(_NAME)
    if not value or str(value).lower() in ("none", "null", "false"):
        return
    fields = _fields(value, place)
    layers.derive("use_peft", True, _NAME)
    for name, (setting, default) in _SETTINGS.items():
        layers.derive(
            setting,
            typed(fields.pop(name, default), type(default), Place(f"{_NAME}.{name}"), "Correct it."),
            _NAME,
        )
    targets, excluded = (
        typed(fields.pop(name, None), str | set[str] | None, Place(f"{_NAME}.{name}"), "List the layers' names.")
        for name in ("target_modules", "exclude_modules")
    )
    if isinstance(targets, str) and targets != "all-linear":
        fix = "List the ends of the layers' names, and leave layers out with exclude_modules."
        raise _refusal("target_modules", targets, fix, place)
    if targets:
        layers.derive("lora_target_modules", sorted(targets) if isinstance(targets, set) else targets, _NAME)
    if excluded and isinstance(excluded, set):  # peft matches a list by the ends of the names
        excluded = rf"(.*\.)?({'|'.join(re.escape(str(name)) for name in sorted(excluded))})"
    if excluded:
        layers.derive("lora_exclude_modules", excluded, _NAME)
    for name, value in fields.items():
        is_off = value is None or (name not in _ACCEPTED and (value is False or value in ({}, [], set())))
        if not (name in _DESCRIPTIVE or is_off or value == _ACCEPTED.get(name)):
            raise _refusal(name, value, "Remove it. Only plain LoRA and rsLoRA are trained.", place)


def _fields(value: Any, place: Place) -> dict[str, Any]:
    if hasattr(value, "to_dict"):
        return dict(value.to_dict())
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        path = Path(os.path.expanduser(value))
        if not (path := path / "adapter_config.json" if path.is_dir() else path).is_file():
            message = f"{_NAME} {excerpt(str(path))} is not a file. {_FLAGS}."
            raise InputError("file-missing", message, "Correct the path.", place.file, place.line)
        value, place = read_text(path, _NAME), Place(_NAME, str(path))
    fix = "Pass a LoraConfig, its adapter_config.json, or its fields as a JSON object."
    try:
        fields = parse_json(value)
    except ValueError as error:
        raise InputError("bad-value", f"{_NAME} cannot be read: {error}.", fix, place.file, place.line) from error
    if not isinstance(fields, Mapping):
        raise InputError("bad-value", f"{_NAME} cannot be {excerpt(fields)}.", fix, place.file, place.line)
    return dict(fields)


def _refusal(name: str, value: Any, fix: str, place: Place) -> InputError:
    message = f"{_NAME}.{name} {excerpt(value)} is not supported."
    return InputError("setting-unsupported", message, fix, place.file, place.line)
