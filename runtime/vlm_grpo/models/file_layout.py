"""Converts a model's tensors to the layout of its published files.

Saved models, exports and vLLM all use that layout.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from vlm_grpo.models.families.base import ModelFamily


def in_file_layout(
    model: Any, family: ModelFamily, tensors: Mapping[str, Tensor], for_vllm: bool = False
) -> dict[str, Tensor]:
    """Converts tensors from their names and shapes in memory to their names and shapes in the files."""
    kept = {name: tensor for name, tensor in tensors.items() if name.endswith(family.unconverted_in_files)}
    converted = kept | revert_weight_conversion(
        model, {name: tensors[name] for name in tensors if name not in kept}
    )
    shapes = {tensor.shape for tensor in tensors.values()}
    for name, tensor in converted.items():
        # transformers swaps these axes when it loads, but does not swap them back when it saves. It detects the
        # layout from the shape, so a square matrix must be saved without the swap. vLLM always swaps.
        needs_swap = name.endswith(family.transposed_in_files) and tensor.shape in shapes
        if needs_swap and (for_vllm or tensor.shape[-1] != tensor.shape[-2]):
            converted[name] = tensor.mT
    if prefix := family.tower_prefix_in_files:
        without_prefix = re.compile(rf"(?<=\bvision_tower\.)(?!{prefix}\.)")
        return {without_prefix.sub(f"{prefix}.", name): tensor for name, tensor in converted.items()}
    return converted


class NameReader:
    """Maps a tensor's name in a file to the name of the model's weight, as from_pretrained does."""

    def __init__(self, model: Any) -> None:
        self._state, self._prefix = model.state_dict(), model.base_model_prefix
        self.conversions = get_model_conversion_mapping(model)
        self._renamings = [one for one in self.conversions if isinstance(one, WeightRenaming)]
        self._converters = [one for one in self.conversions if isinstance(one, WeightConverter)]

    def renamed(self, stored: str) -> str:
        """A tensor that is stacked with others on loading, such as one expert's weight, keeps its own name."""
        if stored in self._state:
            return stored
        return rename_source_key(stored, self._renamings, [], self._prefix, self._state)[0]

    def converted(self, stored: str) -> tuple[str, str | None]:
        """The name of the weight that a tensor goes into, and the pattern of its conversion if it has one."""
        name, pattern = rename_source_key(stored, self._renamings, self._converters, self._prefix, self._state)
        return (stored, None) if name not in self._state and stored in self._state else (name, pattern)

    def converter_of(self, pattern: str) -> Any:
        return next(one for one in self._converters if pattern in one.source_patterns)

    def is_used(self, stored: str) -> bool:
        return self.converted(stored)[0] in self._state


def safetensors_files(name: str, hub_kwargs: Mapping[str, Any]) -> list[str]:
    """The safetensors files of a folder or a Hub model. The list is empty if the weights are pickled."""
    options = {key: value for key, value in hub_kwargs.items() if key != "trust_remote_code"}

    def optional(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)

    if single_file := optional(SAFE_WEIGHTS_NAME):
        return [single_file]
    if not (index := optional(SAFE_WEIGHTS_INDEX_NAME)):
        return []
    parts = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()
    return [cached_file(name, part, **options) for part in sorted(set(parts))]


def unused_tensors(model: Any, files: Iterable[str]) -> dict[str, Tensor]:
    """The tensors that transformers does not load, such as Qwen3.5's layers for multi-token prediction."""
    names = NameReader(model)
    unused: dict[str, Tensor] = {}
    for path in files:
        with safe_open(path, "pt", backend="pread") as file:
            unused |= {name: file.get_tensor(name) for name in file.keys() if not names.is_used(name)}  # noqa: SIM118
    return unused
