"""The sizes that decide memory use: those of the model, and those of the longest row."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from vlm_grpo.config.components import AdapterConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import InputError
from vlm_grpo.distributed.fsdp import layers_of
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.experts import expert_blocks
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.quantization import quantizable_layers


@dataclass(frozen=True)
class RowShape:
    tokens: int  # of the prompt, including `image_tokens`
    image_tokens: int = 0
    patches: int = 0  # the tokens of the vision tower
    pixel_bytes: int = 0
    is_episode: bool = False

    @classmethod
    def of(cls, prompt: Prompt, family: ModelFamily) -> Self:
        pixels = {name: one for name, one in prompt.inputs.items() if "pixel" in name and isinstance(one, Tensor)}
        values = sum(one.numel() for name, one in pixels.items() if name.startswith("pixel_values"))
        vision = getattr(family.config, "vision_config", None)
        return cls(
            len(prompt),
            sum(int((prompt.token_ids == token).sum()) for token in family.placeholder_ids()),
            values // patch_area(vision) if vision else 0,
            sum(one.nbytes for one in pixels.values()),
            bool(prompt.example.env),
        )


def patch_area(vision: Any) -> int:
    """The number of pixel values in one patch."""
    side = getattr(vision, "patch_size", 14)
    area = math.prod(side) if isinstance(side, (list, tuple)) else side**2
    return 3 * area * getattr(vision, "temporal_patch_size", 1)


@dataclass(frozen=True)
class LayerShape:
    """The widths of one layer's tensors, in values per token."""

    hidden: int
    mlp: int  # summed over the experts that a token uses
    experts: int  # how many experts a token uses; 0 in a dense layer
    heads: int
    queries: int
    keys: int  # the values have the same width
    has_head_norms: bool = False
    # A linear-attention layer caches no keys. Each sequence holds a recurrent state of this many values instead.
    state: int = 0

    @classmethod
    def of(cls, config: Any, kind: str | None = None, has_head_norms: bool = False) -> Self:
        hidden = getattr(config, "embed_dim", None) or getattr(config, "hidden_size", 1024)
        chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
        mlp = (getattr(config, "moe_intermediate_size", None) or 0) * chosen
        mlp += getattr(config, "shared_expert_intermediate_size", 0) if mlp else 0
        mlp = mlp or getattr(config, "intermediate_size", None) or 4 * hidden
        mlp = max(mlp) if isinstance(mlp, (list, tuple)) else mlp
        if kind == "linear_attention" and (heads := getattr(config, "linear_num_value_heads", 0)):
            values, width = heads * config.linear_value_head_dim, config.linear_key_head_dim
            keys = config.linear_num_key_heads * width
            return cls(hidden, mlp, chosen, heads, values, keys, state=values * width)
        heads = getattr(config, "num_attention_heads", None) or getattr(config, "num_heads", 16)
        width = getattr(config, "head_dim", None) or hidden // heads
        keys = (getattr(config, "num_key_value_heads", None) or heads) * width
        return cls(hidden, mlp, chosen, heads, heads * width, keys, has_head_norms)


class ModelShape:
    """Builds the model on the meta device, where tensors have shapes but take no memory."""

    def __init__(self, family: ModelFamily, trust_remote_code: bool = False) -> None:
        with torch.device("meta"):  # from_config writes to the config that it gets
            model = family.auto_class.from_config(
                copy.deepcopy(family.config), trust_remote_code=trust_remote_code, attn_implementation="eager"
            )
        self.family, self._model = family, model
        self.parts: Counter[str] = Counter()  # parameters in the tower, the projector and the language model
        in_experts = 0
        for name, weight in model.named_parameters():
            self.parts[family.part_of(name)] += weight.numel()
            in_experts += weight.numel() * (".experts." in name)
        self.largest_weight = max(weight.numel() for weight in model.parameters())
        self.layer_sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in layers_of(model)]
        in_blocks = {weight for block in expert_blocks(model).values() for weight in block.parameters()}
        self._experts_by_layer = [
            sum(weight.numel() for weight in layer.parameters() if weight in in_blocks)
            for layer in layers_of(model)
        ]
        head = model.get_output_embeddings()
        self.is_tied = head is not None and head.weight is model.get_input_embeddings().weight
        text = family.config.get_text_config()
        self.vocabulary: int = text.vocab_size
        self.context: float = getattr(text, "max_position_embeddings", None) or math.inf
        has_head_norms = any(
            name.endswith(".q_norm") and family.part_of(name) == "language" for name, _ in model.named_modules()
        )
        configs = list(text.per_layer_config)  # Gemma 4's layers differ
        kinds = getattr(text, "layer_types", None) or [None] * len(configs)
        self.layers = [LayerShape.of(*pair, has_head_norms) for pair in zip(configs, kinds, strict=False)]
        self.hidden = self.layers[0].hidden
        self.in_experts = in_experts
        experts = getattr(text, "num_experts", None) or getattr(text, "n_routed_experts", None) or 1
        self.expert_share = min(1.0, self.layers[0].experts / experts)  # the share of experts that a token uses
        vision = getattr(family.config, "vision_config", None)
        depth = getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", 24)
        self.tower_layers = [LayerShape.of(vision)] * depth if vision else []
        # Qwen3-VL's tower also returns features for the first layers of the language model.
        self.features_per_token = self.hidden * (1 + len(getattr(vision, "deepstack_visual_indexes", ())))
        self._adapters: dict[str, Counter[str]] = {}

    def largest_gathered(self, expert_parallel_size: int) -> int:
        """The most parameters that FSDP gathers for one layer."""
        pairs = zip(self.layer_sizes, self._experts_by_layer, strict=True)
        return max((size - experts + experts // expert_parallel_size for size, experts in pairs), default=0)

    @cached_property
    def quantizable(self) -> list[int]:
        """The sizes of the layers that load_in_4bit stores in 4 bits. Empty if the model refuses that setting."""
        if self.in_experts or getattr(self.family.config, "quantization_config", None):
            return []
        try:
            names = quantizable_layers(self._model, self.family)
        except InputError:
            return []
        return [self._model.get_submodule(name).weight.numel() for name in names]

    def trained(self, settings: Settings) -> Counter[str]:
        """The number of trained parameters in each part."""
        if not settings.use_peft:
            return Counter({part: size for part, size in self.parts.items() if part not in settings.frozen_parts})
        from vlm_grpo.models.lora import lora_targets

        config = AdapterConfig.of(settings)
        if repr(config) not in self._adapters:
            sizes: Counter[str] = Counter()
            for name in lora_targets(self._model, self.family, config):
                sizes[self.family.part_of(name)] += config.lora_r * sum(
                    self._model.get_submodule(name).weight.shape
                )
            self._adapters[repr(config)] = sizes
        return self._adapters[repr(config)]
