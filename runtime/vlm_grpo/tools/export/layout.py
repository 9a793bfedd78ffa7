"""A model's weight names. In transformers, the names in memory and in files differ, and vary by version.

During an export, weights use the in-memory names of the installed transformers. They are written under the names
of the published checkpoint, which vLLM reads.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange

from vlm_grpo.models.families.original_internvl import converted_names
from vlm_grpo.models.file_layout import NameReader, in_file_layout
from vlm_grpo.models.source import ModelSource, reading_model
from vlm_grpo.tools.export.tensors import Weight, Weights
from vlm_grpo.tools.export.weight_files import foreign, refusal


class Layout:
    def __init__(self, source: ModelSource) -> None:
        with reading_model(source.weights), torch.device("meta"):
            self.model: Any = source.family.auto_class.from_config(
                source.family.config,
                attn_implementation="eager",
                trust_remote_code=source.hub_kwargs["trust_remote_code"],
            )
        self._family, self._state, self._names = source.family, self.model.state_dict(), NameReader(self.model)
        self._default_conversions = get_model_conversion_mapping(self.model, add_legacy=False)
        self._is_internvl = source.family.config.model_type == "internvl"
        self.tied: dict[str, str] = dict(self.model.all_tied_weights_keys)  # copy's name -> original's name

    def name_of(self, stored: str) -> str:
        names = converted_names(stored) if self._is_internvl else [stored]
        return self._names.renamed(names[0] if len(names) == 1 else stored)

    def renamed(self, weights: Weights) -> Weights:
        result: Weights = {}
        for weight in (part for unsplit in weights.values() for part in self._parts(unsplit)):
            if (name := self.name_of(weight.name)) in result:
                raise refusal(foreign(weight.file, f"{result[name].name} and {weight.name} are the same weight"))
            result[name] = weight
        return result

    def fits(self, weights: Weights) -> bool:
        """Whether the shapes of the weights fit a model of this size."""
        shared = [name for name in weights if name in self._state]
        return bool(shared) and all(
            sorted(weights[name].shape) == sorted(self._state[name].shape) for name in shared
        )

    def unused(self, weights: Weights) -> Weights:
        """The weights that the model does not load, such as Qwen3.5's layers for multi-token prediction."""
        return {name: weight for name, weight in weights.items() if not self._names.is_used(weight.name)}

    def with_tied(self, weights: Weights) -> Weights:
        """Add the missing weight of each tied pair. Files store only one of the two."""
        pairs = [*self.tied.items(), *((original, copy) for copy, original in self.tied.items())]
        return {
            name: replace(weights[tied_name], name=name) for name, tied_name in pairs if tied_name in weights
        } | weights

    def for_files(self, weights: Weights, names: Collection[str]) -> dict[str, Tensor]:
        """Convert weights to the file layout. Weights already in it, such as one tensor per expert, are kept."""
        in_memory = {
            name for name in names if name in self._state and self._state[name].shape == weights[name].shape
        }
        # If the files had a prefix that the in-memory model lacks, such as a tower's `vision_model`, restore it.
        used_prefixes = [
            one for one in self._names.conversions if isinstance(one, PrefixChange) and one.was_used()
        ]
        self.model._weight_conversions = [
            one
            for one in self._default_conversions
            if not isinstance(one, PrefixChange) or _is_among(one, used_prefixes)
        ]
        converted = in_file_layout(self.model, self._family, {name: weights[name].stored() for name in in_memory})
        return converted | {weights[name].name: weights[name].stored() for name in names if name not in in_memory}

    def _parts(self, weight: Weight) -> Iterator[Weight]:
        """Split and rename an original InternVL tensor to its -hf names. Any other tensor is unchanged."""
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
