"""Which layers get a LoRA adapter, and merging one that was trained before."""

import re
from collections.abc import Collection
from typing import Any

from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.utils.other import get_pattern_key
from torch import nn

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import InputError, describe, did_you_mean
from vlm_grpo.models.adapter import Adapter
from vlm_grpo.models.file_layout import NameReader
from vlm_grpo.models.original_internvl import converted_names

_PREFIX = "base_model.model."
_ADAPTED = re.compile(r"(.+?)(\.(?:lora_|base_layer\.).*)")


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


def merge_lora(model: Any, folder: str) -> Any:
    """Under whichever names it was trained. peft alone would leave out the layers that it does not find."""
    config, names = LoraConfig.from_pretrained(folder), NameReader(model)

    def today(stored: str) -> str:
        return names.renamed(converted_names(stored)[0] if model.config.model_type == "internvl" else stored)

    weights, modules = {}, {}
    for key, weight in load_peft_weights(folder, "cpu").items():
        if adapted := _ADAPTED.fullmatch(key := key.removeprefix(_PREFIX)):
            modules[adapted[1]] = today(f"{adapted[1]}.weight").removesuffix(".weight")
        weights[_PREFIX + (modules[adapted[1]] + adapted[2] if adapted else today(key))] = weight
    if unknown := sorted(set(modules.values()) - dict(model.named_modules()).keys()):
        message = f"{len(unknown)} layers of this LoRA adapter are not in its base model, such as {unknown[0]}."
        raise InputError(
            "weights-missing", message, "Name the model that it was trained on in --base_model.", folder
        )
    if not any(weight.any() for key, weight in weights.items() if ".lora_B" in key):
        message = "This LoRA adapter changes nothing: it is untrained."
        raise InputError(
            "weights-missing", message, "Start from its base model, or from a later checkpoint.", folder
        )
    if not config.target_parameters:
        config.target_modules, config.exclude_modules = sorted(modules.values()), None
        config.layers_to_transform = config.layers_pattern = None
    for pattern in (config.rank_pattern, config.alpha_pattern):
        keys = {new: get_pattern_key(pattern, old) for old, new in modules.items()}
        values = {new: pattern[key] for new, key in keys.items() if key in pattern}
        pattern.clear()
        pattern.update(values)
    config.base_model_name_or_path = None  # or peft warns that it has been renamed
    wrapper = get_peft_model(model, config)
    try:
        set_peft_model_state_dict(wrapper, weights)
    except RuntimeError as error:
        message = f"This LoRA adapter does not fit its base model ({describe(error, 200)})."
        raise InputError("weights-missing", message, "Name the right one in --base_model.", folder) from error
    head = getattr(model.get_output_embeddings(), "base_layer", None)
    if head is not None and head.weight is model.get_input_embeddings().weight:
        # VLM-R1 adapts the head. Merged into a tied weight, that would change the embeddings too.
        head.weight = nn.Parameter(head.weight.detach().clone())
    merged = wrapper.merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged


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
