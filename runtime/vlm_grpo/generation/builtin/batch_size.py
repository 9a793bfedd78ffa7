"""How many sequences the built-in sampler decodes together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.config.fields import CPU_SAMPLING_BATCH_SIZE
from vlm_grpo.generation.builtin.decode_cache import key_dtype
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.recurrent import recurrent_state_bytes

MAX_EPISODES = 128  # lower, because the length of an episode can only be guessed
MAX_ROWS = 512  # with more rows, a step's time grows in proportion, so nothing is gained
# A prompt stays in the cache until its last reply ends. So a batch can hold this many times more prompts than it
# holds when all its groups are complete.
_PROMPT_ALLOWANCE = 3
_SHARE_OF_FREE_MEMORY = 0.6  # the rest is for prefill, vision features and copies of the cache
_LOGITS_COPIES = 10  # fp32 tensors of the vocabulary's size that a row needs while a token is chosen


@dataclass(frozen=True)
class BatchSize:
    rows: int
    prompts: int


def batch_size(
    policy: Policy, config: SamplingConfig, counts: Sequence[int], prompt: int, reply: int
) -> BatchSize:
    """For groups of `counts` replies. `prompt` and `reply` are the largest numbers of tokens."""
    group = sum(counts) / len(counts)
    rows = config.sampling_batch_size
    if rows is None and policy.device.type == "cpu":
        rows = CPU_SAMPLING_BATCH_SIZE
    elif rows is None:
        prompts_per_row = min(1.0, _PROMPT_ALLOWANCE / group) if policy.shares_prompt else 1.0
        fitting = (
            _SHARE_OF_FREE_MEMORY
            * _free_bytes(policy.device)
            / _row_bytes(policy, reply + prompts_per_row * prompt)
        )
        # A power of two, so that small changes in free memory do not change the batch, and with it the rounding.
        rows = min(MAX_ROWS, 2 ** int(math.log2(max(1.0, fitting))))
    return BatchSize(rows, _PROMPT_ALLOWANCE * math.ceil(rows / group))


def _free_bytes(device: torch.device) -> int:
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)


def _row_bytes(policy: Policy, tokens: float) -> float:
    text, dtype = policy.model.config.get_text_config(), policy.model.get_input_embeddings().weight.dtype
    layers = list(text.per_layer_config)  # Gemma 4's layers differ
    kinds = getattr(text, "layer_types", None) or [None] * len(layers)
    attending = [layer for layer, kind in zip(layers, kinds, strict=False) if kind != "linear_attention"]
    cache = sum(map(_key_width, attending)) * (key_dtype(dtype, policy.device).itemsize + dtype.itemsize)
    scores = (
        3 * 4 * max((layer.num_attention_heads for layer in attending), default=0)
    )  # three copies in one layer
    return tokens * (cache + scores) + recurrent_state_bytes(text) + _LOGITS_COPIES * 4 * text.vocab_size


def _key_width(layer: Any) -> int:
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    return heads * (getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)
