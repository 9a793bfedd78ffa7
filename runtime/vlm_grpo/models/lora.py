"""Choosing the layers that get a LoRA adapter, and loading an adapter that was trained earlier."""

import re
from collections.abc import Collection
from typing import Any

from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.utils.other import get_pattern_key
from torch import nn

from vlm_grpo.config.components import AdapterConfig
from vlm_grpo.core.findings import InputError, describe, did_you_mean
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.families.original_internvl import converted_names
from vlm_grpo.models.file_layout import NameReader
from vlm_grpo.models.lora_layers import compute_in_model_precision
from vlm_grpo.models.quantization import quantize, rounded_to_4_bits
from vlm_grpo.models.quantization_record import read_record

_PREFIX = "base_model.model."
_ADAPTED = re.compile(r"(.+?)(\.(?:lora_|base_layer\.).*)")


def add_lora(model: Any, family: ModelFamily, config: AdapterConfig) -> Any:
    lora_config = LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        use_rslora=config.use_rslora,
        lora_dropout=0.0,
        target_modules=lora_targets(model, family, config),
        task_type="CAUSAL_LM",
    )
    wrapper = get_peft_model(model, lora_config)
    wrapper.peft_config["default"].base_model_name_or_path = config.model_name_or_path
    compute_in_model_precision(model)
    return wrapper


def load_lora(model: Any, folder: str, keep_4bit: bool = False) -> Any:
    """Merges an adapter, even if it was trained under other module names.

    On its own, peft would skip the layers that it does not find. A QLoRA adapter is merged into the rounded
    weights that it was trained on. With `keep_4bit`, those weights stay in 4 bits, and that adapter is not merged.
    """
    lora_config, names = LoraConfig.from_pretrained(folder), NameReader(model)

    def current_name(stored: str) -> str:
        return names.renamed(converted_names(stored)[0] if model.config.model_type == "internvl" else stored)

    weights, modules = {}, {}
    for key, weight in load_peft_weights(folder, "cpu").items():
        if adapted := _ADAPTED.fullmatch(key := key.removeprefix(_PREFIX)):
            modules[adapted[1]] = current_name(f"{adapted[1]}.weight").removesuffix(".weight")
        weights[_PREFIX + (modules[adapted[1]] + adapted[2] if adapted else current_name(key))] = weight
    quantized = record.renamed(current_name).layers if (record := read_record(folder)) else ()
    if unknown := sorted({*modules.values(), *quantized} - dict(model.named_modules()).keys()):
        message = f"{len(unknown)} layers of this LoRA adapter are not in its base model, such as {unknown[0]}."
        raise InputError(
            "weights-missing", message, "Set --base_model to the model that the adapter was trained on.", folder
        )
    if not any(weight.any() for key, weight in weights.items() if ".lora_B" in key):
        message = "This LoRA adapter is untrained, so it has no effect."
        raise InputError(
            "weights-missing", message, "Start from its base model, or from a later checkpoint.", folder
        )
    if not lora_config.target_parameters:
        lora_config.target_modules, lora_config.exclude_modules = sorted(modules.values()), None
        lora_config.layers_to_transform = lora_config.layers_pattern = None
    for pattern in (lora_config.rank_pattern, lora_config.alpha_pattern):
        keys = {new: get_pattern_key(pattern, old) for old, new in modules.items()}
        values = {new: pattern[key] for new, key in keys.items() if key in pattern}
        pattern.clear()
        pattern.update(values)
    lora_config.base_model_name_or_path = None  # otherwise peft warns that the base model was renamed
    wrapper = get_peft_model(model, lora_config)
    try:
        set_peft_model_state_dict(wrapper, weights)
    except RuntimeError as error:
        message = f"This LoRA adapter does not fit its base model ({describe(error, 200)})."
        raise InputError(
            "weights-missing", message, "Set --base_model to the model that the adapter was trained on.", folder
        ) from error
    if quantized and keep_4bit:
        compute_in_model_precision(model)
        quantize(model, quantized)
        return model
    for name in quantized:
        weight = model.get_submodule(name).weight
        weight.data = rounded_to_4_bits(weight)
    head = getattr(model.get_output_embeddings(), "base_layer", None)
    if head is not None and head.weight is model.get_input_embeddings().weight:
        # VLM-R1 puts LoRA on the head. Merging that into a tied weight would change the embeddings too.
        head.weight = nn.Parameter(head.weight.detach().clone())
    merged = wrapper.merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged


def lora_targets(model: Any, family: ModelFamily, config: AdapterConfig) -> list[str]:
    named = _named_layers(model, family, config.lora_target_modules, config.frozen_parts)
    targets = [name for name in named if not re.fullmatch(config.lora_exclude_modules or "", name)]
    if not targets:
        raise InputError(
            "bad-value",
            "No layer is left for LoRA.",
            "Exclude fewer layers in lora_exclude_modules, or remove a freeze_* setting.",
        )
    return targets


def _named_layers(
    model: Any, family: ModelFamily, suffixes: list[str], frozen_parts: Collection[str]
) -> list[str]:
    # Skip the output head. It is often tied to the embeddings, so merging its adapter would change them too.
    head = model.get_output_embeddings()
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head and family.part_of(name) not in frozen_parts
    ]
    if not suffixes and "language" not in frozen_parts:
        return [name for name in layers if family.part_of(name) == "language"]
    if suffixes in ([], ["all-linear"]):
        return layers
    targets: set[str] = set()
    for suffix in ",".join(suffixes).split(","):
        if not (matches := [name for name in layers if f".{name}".endswith(f".{suffix}")]):
            known = sorted({name.rpartition(".")[2] for name in layers})
            message = f"lora_target_modules {suffix!r} matches no trainable linear layer."
            raise InputError(
                "bad-value", message, f"{did_you_mean(suffix, known)}The layers are: {', '.join(known)}."
            )
        targets.update(matches)
    return sorted(targets)
