"""The file that marks a QLoRA adapter or a model merged from one, and the models that QLoRA cannot start from.

A QLoRA adapter belongs to the rounded base model. On the original weights it gives another model.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import cached_file

from vlm_grpo.core.files import require_known_version
from vlm_grpo.core.findings import InputError, describe
from vlm_grpo.models.quantization import BLOCK_SIZE, QUANT_TYPE, bitsandbytes, quantized_layers
from vlm_grpo.models.source import ModelSource

RECORD_FILE = "base_quantization.json"
_FORMAT = {"format_version": 1, "quant_type": QUANT_TYPE, "block_size": BLOCK_SIZE}
_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class QuantizedBase:
    layers: tuple[str, ...]  # the layers that were in 4 bits during training
    dtype: torch.dtype  # the precision in which they computed

    @classmethod
    def of(cls, model: nn.Module) -> "QuantizedBase | None":
        layers = quantized_layers(model)
        return cls(tuple(layers), next(iter(layers.values())).dtype) if layers else None

    def renamed(self, weight_name: Callable[[str], str]) -> "QuantizedBase":
        layers = (weight_name(f"{layer}.weight").removesuffix(".weight") for layer in self.layers)
        return replace(self, layers=tuple(layers))


def write_record(folder: Path, base: QuantizedBase | None) -> None:
    if base:
        stored = _FORMAT | {"dtype": str(base.dtype).removeprefix("torch."), "layers": base.layers}
        (folder / RECORD_FILE).write_text(f"{json.dumps(stored, indent=1)}\n", encoding="utf-8")


def read_record(name: str | Path, **hub_kwargs: Any) -> QuantizedBase | None:
    """The record of a folder or a Hub model, or None if QLoRA did not train it."""
    options = {key: value for key, value in hub_kwargs.items() if key != "trust_remote_code"}
    if not (found := cached_file(name, RECORD_FILE, _raise_exceptions_for_missing_entries=False, **options)):
        return None
    try:
        stored = json.loads(Path(found).read_text(encoding="utf-8"))
        require_known_version(stored["format_version"], Path(found))
        if any(stored[key] != value for key, value in _FORMAT.items()):
            raise ValueError("it names another 4-bit format")
        return QuantizedBase(tuple(map(str, stored["layers"])), _DTYPES[stored["dtype"]])
    except (OSError, ValueError, KeyError, TypeError) as error:
        message = f"The list of the base model's 4-bit layers cannot be read ({describe(error, 120)})."
        fix = "Copy this file from another checkpoint of the same run."
        raise InputError("model-unreadable", message, fix, found) from error


def require_quantizable(source: ModelSource) -> None:
    """Refuses load_in_4bit before any weight is loaded."""
    config = source.family.config
    if getattr(config, "quantization_config", None):
        problem = "the model's files are already quantized"
        fix = "Pass the original 16-bit model in --model_name_or_path. It is quantized while it loads."
    elif any(getattr(config.get_text_config(), name, None) for name in _EXPERT_COUNTS):
        problem = "most weights of an MoE model are in its fused experts, which bitsandbytes cannot quantize"
        fix = "Remove --load_in_4bit. To save memory, use --engine fsdp on several devices."
    elif read_record(source.weights, **source.hub_kwargs) or any(map(read_record, source.loras)):
        problem = "the model was trained with QLoRA, and rounding it to 4 bits again would undo much of that"
        fix = "Remove --load_in_4bit, or resume the earlier run with a higher --max_steps."
    elif source.loras:
        problem = "the model is a LoRA adapter"
        fix = "Merge it with `vlm-grpo checkpoint export`, and pass the export in --model_name_or_path."
    else:
        bitsandbytes()
        return
    raise InputError("setting-unsupported", f"load_in_4bit cannot be used: {problem}.", fix, source.weights)
