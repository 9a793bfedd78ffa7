"""Merges a LoRA adapter one weight at a time, whichever names its modules had when it was trained."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from torch import Tensor

from vlm_grpo.core.findings import InputError
from vlm_grpo.models.quantization import rounded_to_4_bits
from vlm_grpo.models.quantization_record import QuantizedBase, read_record
from vlm_grpo.tools.export.layout import Layout
from vlm_grpo.tools.export.stored_json import broken_file, read_object
from vlm_grpo.tools.export.tensors import Weight, Weights
from vlm_grpo.tools.export.weight_files import missing, refusal

PEFT_PREFIX = "base_model.model."
# The adapter's name, `default`, appears in a training state but not in a saved adapter.
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save\.default)(?=\.)")
# With any of these options, the update is not scale x B x A, or does not apply to the base model's weights.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "target_parameters"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Update:
    down: Weight
    up: Weight
    alpha: float
    is_embedding: bool

    @property
    def rank(self) -> int:
        return self.down.shape[0]


@dataclass(frozen=True)
class Lora:
    config: dict[str, Any]
    updates: dict[str, Update]  # by the module's name in the installed transformers
    others: Weights  # full weights saved with the adapter: a few, or all weights of the base model
    quantized: QuantizedBase | None = None  # set for a QLoRA adapter

    def base_in_training(self, base: Weights) -> Weights:
        """The base model with the values that training used."""
        if not self.quantized:
            return base
        names, dtype = [f"{layer}.weight" for layer in self.quantized.layers], self.quantized.dtype
        if absent := [name for name in names if name not in base]:
            message = f"The adapter was trained on a 4-bit {absent[0]}, which the base model does not have."
            raise InputError("base-mismatch", message, "Name the adapter's base model in --base_model.")
        adapted = {f"{module}.weight" for module in self.updates} & base.keys()
        return base | {
            name: replace(base[name], read=partial(_as_trained, base[name], dtype, name in names))
            for name in adapted.union(names)
        }

    def merged_into(self, base: Weights) -> Weights:
        weights = base | self.others
        for module, update in self.updates.items():
            weight = weights.get(f"{module}.weight")
            sides = (update.up.shape[0], math.prod(update.down.shape[1:]))[:: -1 if update.is_embedding else 1]
            if not weight or (weight.shape[0], math.prod(weight.shape[1:])) != sides:
                message = f"The adapter's {update.down.name} fits no weight of the base model."
                fix = "Name the model that the adapter was trained on in --base_model."
                raise InputError("base-mismatch", message, fix, str(update.down.file))
            scale = update.alpha / (math.sqrt(update.rank) if self.config.get("use_rslora") else update.rank)
            weights[f"{module}.weight"] = replace(weight, read=partial(_merged, weight, update, scale))
        return weights

    def as_adapter(self) -> tuple[dict[str, Any], Weights]:
        """The config and weights under current module names. With older names, peft would match no module."""
        weights = {}
        for module, update in self.updates.items():
            for side, factor in (("A", update.down), ("B", update.up)):
                ending = f"lora_embedding_{side}" if update.is_embedding else f"lora_{side}.weight"
                weights[f"{PEFT_PREFIX}{module}.{ending}"] = factor
        saved = self.config.get("modules_to_save") or []
        trained_biases = self.config.get("bias", "none") != "none"
        for name, weight in self.others.items():
            module, _, leaf = name.rpartition(".")
            if any(f".{ending}." in f".{name}" for ending in saved) or (trained_biases and leaf == "bias"):
                weights[f"{PEFT_PREFIX}{module}{'.base_layer' * (module in self.updates)}.{leaf}"] = weight
        defaults, updates = self.config, self.updates.items()
        config = defaults | {
            "target_modules": sorted(self.updates),
            "rank_pattern": {name: one.rank for name, one in updates if one.rank != defaults["r"]},
            "alpha_pattern": {name: one.alpha for name, one in updates if one.alpha != defaults["lora_alpha"]},
        }
        return config | dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")), weights


def is_lora(weights: Weights) -> bool:
    return any(map(_FACTOR.fullmatch, weights))


def read_lora(weights: Weights, config_file: Path, layout: Layout) -> Lora:
    config = _read_config(config_file)
    factors: dict[tuple[str, bool], dict[str, Weight]] = {}
    others = {}
    for name, weight in weights.items():
        name = name.removeprefix(PEFT_PREFIX)
        if match := _FACTOR.fullmatch(name):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = weight
        elif ".original_module." not in name:
            others[name] = replace(weight, name=_WRAPPER.sub("", name))
    updates, alphas = {}, config.get("alpha_pattern") or {}
    for (module, is_embedding), pair in factors.items():
        if len(pair) != 2 or pair["A"].shape[:1] != pair["B"].shape[1:2]:
            raise broken_file(next(iter(pair.values())).file, f"{module} has no matching lora_A and lora_B")
        alpha = alphas.get(get_pattern_key(alphas, module), config["lora_alpha"])
        current_name = layout.name_of(f"{module}.weight").removesuffix(".weight")
        updates[current_name] = Update(pair["A"], pair["B"], alpha, is_embedding)
    if not updates:
        raise broken_file(config_file, "the weights beside it contain no LoRA matrices")
    record = read_record(config_file.parent)
    return Lora(config, updates, layout.renamed(others), record and record.renamed(layout.name_of))


def _read_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise refusal(missing(path))
    config = read_object(path)
    variants = [name for name in _VARIANTS if config.get(name)]
    variants += ["peft_type"] * (config.get("peft_type", "LORA") != "LORA")
    variants += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS)
    if variants:
        message = f"This is not a plain LoRA adapter: {variants[0]} is {config[variants[0]]!r:.60}."
        fix = "Merge it with peft's merge_and_unload, and export the result."
        raise InputError("checkpoint-unsupported", message, fix, str(path))
    for name in ("r", "lora_alpha"):
        if not isinstance(config.get(name), (int, float)) or not config[name] > 0:
            message = f"The adapter's {name} is {config.get(name)!r:.60}, so merging it would lose the training."
            fix = f"Set {name} in this file to the value that training used."
            raise InputError("adapter-inert", message, fix, str(path))
    return config


def _as_trained(weight: Weight, dtype: torch.dtype, in_4_bits: bool) -> Tensor:
    values = weight.read().to(dtype)
    return rounded_to_4_bits(values) if in_4_bits else values


def _merged(weight: Weight, update: Update, scale: float) -> Tensor:
    change = update.up.read().float().flatten(1) @ update.down.read().float().flatten(1)
    return (change.T if update.is_embedding else change).reshape(weight.shape).mul_(scale).add_(weight.read())
