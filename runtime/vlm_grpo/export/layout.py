"""A model's weight names. transformers has one set in memory and another in files, and both have changed.

Inside an export, weights go by today's names in memory. They are written under those that save_pretrained gives
them, which are the ones that vLLM reads.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key, revert_weight_conversion

from vlm_grpo.export.tensors import Weights
from vlm_grpo.export.weight_files import foreign, refusal
from vlm_grpo.models.source import ModelSource, reading_model


class Layout:
    def __init__(self, source: ModelSource) -> None:
        with reading_model(source.weights), torch.device("meta"):
            self.model: Any = source.adapter.auto_class.from_config(
                source.adapter.config,
                attn_implementation="eager",
                trust_remote_code=source.hub_kwargs["trust_remote_code"],
            )
        self._state = self.model.state_dict()
        self._renamings = [t for t in get_model_conversion_mapping(self.model) if isinstance(t, WeightRenaming)]
        self.tied: dict[str, str] = dict(self.model.all_tied_weights_keys)  # the copy's name, and the original's

    def name_of(self, stored: str) -> str:
        if stored in self._state:
            return stored
        return rename_source_key(stored, self._renamings, [], self.model.base_model_prefix, self._state)[0]

    def renamed(self, weights: Weights) -> Weights:
        result: Weights = {}
        for weight in weights.values():
            if (name := self.name_of(weight.name)) in result:
                raise refusal(foreign(weight.file, f"{result[name].name} and {weight.name} are the same weight"))
            result[name] = weight
        return result

    def with_tied(self, weights: Weights) -> Weights:
        """Files leave out one of two tied weights."""
        pairs = [*self.tied.items(), *((original, copy) for copy, original in self.tied.items())]
        return {name: replace(weights[twin], name=name) for name, twin in pairs if twin in weights} | weights

    def for_files(self, weights: Weights, names: Collection[str]) -> dict[str, Tensor]:
        """Those that are still as a file had them, such as one tensor an expert, stay so."""
        live = {name for name in names if name in self._state and self._state[name].shape == weights[name].shape}
        converted = revert_weight_conversion(self.model, {name: weights[name].stored() for name in live})
        return converted | {weights[name].name: weights[name].stored() for name in names if name not in live}
