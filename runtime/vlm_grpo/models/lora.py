"""Which layers get a LoRA adapter."""

import re
from collections.abc import Collection
from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import InputError, did_you_mean
from vlm_grpo.models.adapter import Adapter


def add_lora(model: Any, adapter: Adapter, settings: Settings) -> Any:
    config = LoraConfig(
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        use_rslora=settings.use_rslora,
        lora_dropout=0.0,
        target_modules=lora_targets(model, adapter, settings),
        task_type="CAUSAL_LM",
    )
    wrapper = get_peft_model(model, config)
    wrapper.peft_config["default"].base_model_name_or_path = settings.model_name_or_path
    return wrapper


def lora_targets(model: Any, adapter: Adapter, settings: Settings) -> list[str]:
    named = _named_layers(model, adapter, settings.lora_target_modules, settings.frozen_parts)
    targets = [name for name in named if not re.fullmatch(settings.lora_exclude_modules or "", name)]
    if not targets:
        raise InputError(
            "bad-value", "No layer is left for LoRA.", "Loosen lora_exclude_modules or the freeze_* settings."
        )
    return targets


def _named_layers(model: Any, adapter: Adapter, endings: list[str], frozen_parts: Collection[str]) -> list[str]:
    # The output head is often tied to the embeddings, which merging its adapter would change too.
    head = model.get_output_embeddings()
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head and adapter.part_of(name) not in frozen_parts
    ]
    if not endings and "language" not in frozen_parts:
        return [name for name in layers if adapter.part_of(name) == "language"]
    if endings in ([], ["all-linear"]):
        return layers
    targets: set[str] = set()
    for ending in ",".join(endings).split(","):
        if not (matches := [name for name in layers if f".{name}".endswith(f".{ending}")]):
            known = sorted({name.rpartition(".")[2] for name in layers})
            message = f"lora_target_modules {ending!r} names no linear layer that may train."
            raise InputError("bad-value", message, f"{did_you_mean(ending, known)}There are: {', '.join(known)}.")
        targets.update(matches)
    return sorted(targets)
