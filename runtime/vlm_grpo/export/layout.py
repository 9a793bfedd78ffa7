"""A model's weight names. transformers has one set in memory and another in files, and both have changed.

Inside an export, weights go by today's names in memory. They are written as the published checkpoint has them,
which is what vLLM reads.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange

from vlm_grpo.export.tensors import Weight, Weights
from vlm_grpo.export.weight_files import foreign, refusal
from vlm_grpo.models.file_layout import NameReader, in_file_layout
from vlm_grpo.models.original_internvl import converted_names
from vlm_grpo.models.source import ModelSource, reading_model


class Layout:
    def __init__(self, source: ModelSource) -> None:
        with reading_model(source.weights), torch.device("meta"):
            self.model: Any = source.adapter.auto_class.from_config(
                source.adapter.config,
                attn_implementation="eager",
                trust_remote_code=source.hub_kwargs["trust_remote_code"],
            )
        self._adapter, self._state, self._names = source.adapter, self.model.state_dict(), NameReader(self.model)
        self._default_conversions = get_model_conversion_mapping(self.model, add_legacy=False)
        self._is_internvl = source.adapter.config.model_type == "internvl"
        self.tied: dict[str, str] = dict(self.model.all_tied_weights_keys)  # the copy's name, and the original's

    def name_of(self, stored: str) -> str:
        names = converted_names(stored) if self._is_internvl else [stored]
        return self._names.renamed(names[0] if len(names) == 1 else stored)

    def renamed(self, weights: Weights) -> Weights:
        result: Weights = {}
        for weight in (part for whole in weights.values() for part in self._parts(whole)):
            if (name := self.name_of(weight.name)) in result:
                raise refusal(foreign(weight.file, f"{result[name].name} and {weight.name} are the same weight"))
            result[name] = weight
        return result

    def fits(self, weights: Weights) -> bool:
        """Whether they are of a model of this size, as far as their shapes tell."""
        shared = [name for name in weights if name in self._state]
        return bool(shared) and all(
            sorted(weights[name].shape) == sorted(self._state[name].shape) for name in shared
        )

    def unused(self, weights: Weights) -> Weights:
        """Those that the model does not load, such as Qwen3.5's layers for multi-token prediction."""
        return {name: weight for name, weight in weights.items() if not self._names.is_used(weight.name)}

    def with_tied(self, weights: Weights) -> Weights:
        """Files leave out one of two tied weights."""
        pairs = [*self.tied.items(), *((original, copy) for copy, original in self.tied.items())]
        return {name: replace(weights[twin], name=name) for name, twin in pairs if twin in weights} | weights

    def for_files(self, weights: Weights, names: Collection[str]) -> dict[str, Tensor]:
        """Those that are still as a file had them, such as one tensor an expert, stay so."""
        live = {name for name in names if name in self._state and self._state[name].shape == weights[name].shape}
        # A prefix that today's model lacks, such as a tower's `vision_model`, goes back if the files had it.
        had = [one for one in self._names.conversions if isinstance(one, PrefixChange) and one.was_used()]
        self.model._weight_conversions = [
            one for one in self._default_conversions if not isinstance(one, PrefixChange) or _is_among(one, had)
        ]
        converted = in_file_layout(self.model, self._adapter, {name: weights[name].stored() for name in live})
        return converted | {weights[name].name: weights[name].stored() for name in names if name not in live}

    def _parts(self, weight: Weight) -> Iterator[Weight]:
        """An original InternVL's tensor under its -hf names. Any other stays as it is."""
        names = converted_names(weight.name) if self._is_internvl else [weight.name]
        for index, name in enumerate(names):
            if len(names) == 1:
                yield replace(weight, name=name)
            else:
                shape = (weight.shape[0] // len(names), *weight.shape[1:])
                yield replace(weight, name=name, shape=shape, read=partial(_part, weight, index, len(names)))


def _part(weight: Weight, index: int, count: int) -> Tensor:
    return weight.read().chunk(count)[index]


def _is_among(change: Any, others: list[Any]) -> bool:
    return any(
        (one.source_patterns, one.scope_prefix) == (change.source_patterns, change.scope_prefix) for one in others
    )
